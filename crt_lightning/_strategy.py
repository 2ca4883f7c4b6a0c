"""The checkpoint format: Lightning's sharded folder, written atomically, with a version and the frozen reference."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import CheckpointException

from crt_lightning._errors import CRTError, require
from crt_lightning._files import atomic_folder

_FORMAT_VERSION = 1
_METADATA = "meta.pt"
_REFERENCE = "reference.safetensors"


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 on one device too, so that there is one checkpoint format."""

    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        try:
            with atomic_folder(Path(filepath)) as folder:
                if reference := checkpoint.pop("reference_weights", None):
                    save_file(reference, folder / _REFERENCE)
                super().save_checkpoint(checkpoint | {"format_version": _FORMAT_VERSION}, folder, storage_options)
        except (OSError, SafetensorError, CheckpointException) as error:
            raise CRTError(f"cannot write {filepath}; earlier checkpoints are intact. {_cause(error)}") from error

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        folder = Path(checkpoint_path)
        try:
            checkpoint = super().load_checkpoint(folder, weights_only=True)
            if checkpoint["reference_step"]:
                checkpoint["reference_weights"] = load_file(folder / _REFERENCE)
        except (OSError, SafetensorError, CheckpointException) as error:
            raise CRTError(f"the checkpoint {folder} is damaged. {_cause(error)}") from error
        return checkpoint


def read_metadata(folder: Path) -> dict[str, Any]:
    """Everything in a checkpoint but the tensors."""
    require((folder / _METADATA).is_file(), f"{folder} is not a checkpoint: expected a folder that holds {_METADATA}")
    try:
        metadata = torch.load(folder / _METADATA, weights_only=True)
    except (OSError, EOFError, RuntimeError, UnpicklingError) as error:
        raise CRTError(f"the checkpoint {folder} is damaged: {_METADATA} cannot be read") from error
    version = metadata.get("format_version")
    require(version == _FORMAT_VERSION, f"{folder} has checkpoint format {version}; this release reads only 1")
    return metadata


def _cause(error: BaseException) -> str:
    """The last line: a CheckpointException's text is a whole traceback."""
    return str(error).strip().rpartition("\n")[2]
