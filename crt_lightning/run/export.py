"""Turns a checkpoint into a folder for Hugging Face's `from_pretrained`."""

from dataclasses import dataclass
from pathlib import Path

import torch

from crt_lightning.base.console import quieten_libraries
from crt_lightning.base.devices import DtypeName
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import atomic_folder
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.models.lora import LoraSettings, for_export
from crt_lightning.run.checkpoint import read_metadata, read_policy, sound_checkpoint


@dataclass(frozen=True)
class Exported:
    """The model's folder, and the training step that it holds."""

    path: Path
    step: int


def export(
    checkpoint: str | Path,
    out: str | Path,
    *,
    dtype: DtypeName = "bfloat16",
    trust_remote_code: bool = False,
    base_model: str | Path | None = None,
) -> Exported:
    """Join a checkpoint's shards and merge its adapters, in one process. Only adapters need the base model.

    Args:
        checkpoint: A checkpoint's folder, or a run's for its last checkpoint.
        out: A new or empty folder.
        dtype: The precision of the exported weights.
        trust_remote_code: Run the Python that comes with the model, if it needs any.
        base_model: Where the model under the adapters is, if it has moved.
    """
    require(dtype in ("bfloat16", "float32"), f"dtype must be bfloat16 or float32, not {dtype!r}")
    quieten_libraries()
    given, target = Path(checkpoint).expanduser(), Path(out).expanduser().resolve()

    def write() -> Exported:
        require(not target.exists() or (target.is_dir() and not any(target.iterdir())), f"--out: {out} is not empty")
        folder, kind = sound_checkpoint(given), getattr(torch, dtype)
        metadata = read_metadata(folder)
        source, state = read_policy(folder, trust_remote_code, str(base_model) if base_model else None)
        weights = for_export(state, LoraSettings(**metadata["config"]["model"]["lora"]), kind, lambda weight: weight)
        with atomic_folder(target) as partial:
            source.save(partial, dict(weights), kind)
        return Exported(target, metadata["global_step"])

    try:
        return on_first_rank(write)
    except OSError as error:
        raise CRTError(f"--out: cannot write {out}: {error.strerror}") from error
