"""Turns a checkpoint into a folder for Hugging Face's `from_pretrained` and for vLLM."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from crt_lightning.base.console import quieten_libraries
from crt_lightning.base.devices import DtypeName
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import atomic_folder
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.core.effort import LEVELS_FILE
from crt_lightning.data.trained import TRAINED_FILE
from crt_lightning.exporting.card import write_card
from crt_lightning.models.architecture import fingerprint, wraps_text_model
from crt_lightning.models.files import write_side_files
from crt_lightning.models.lora import ADAPTER_CONFIG, for_export, save_adapter
from crt_lightning.models.provenance import name_base
from crt_lightning.models.source import ModelSource
from crt_lightning.results.verdict import Verdict
from crt_lightning.run.checkpoint import read_metadata, read_policy, sound_checkpoint
from crt_lightning.run.config import read_config
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.moving import relocated
from crt_lightning.settings.update import LoraSettings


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
    report: str | Path | None = None,
    adapter: bool = False,
) -> Exported:
    """Write a model and its card, in one process. Shards are joined, and adapters merged into their base model.

    Args:
        checkpoint: A checkpoint's folder, one of a run's exports, or a run's folder. That stands for the step that
            `report` says to ship, or else for its last checkpoint.
        out: A new or empty folder.
        dtype: The precision of the exported weights.
        trust_remote_code: Run the Python that comes with the model, if it needs any.
        base_model: Where the model under the adapters is, if it has moved.
        report: A page that `report` wrote. Its verdict and table go into the card, if its results are unchanged.
        adapter: Write a LoRA run's adapter alone, for PEFT and vLLM.
    """
    require(dtype in ("bfloat16", "float32"), f"dtype must be bfloat16 or float32, not {dtype!r}")
    quieten_libraries()
    given, target = Path(checkpoint).expanduser(), Path(out).expanduser().resolve()
    kind, base = getattr(torch, dtype), str(base_model) if base_model else None

    def write() -> Exported:
        require(not target.exists() or (target.is_dir() and not any(target.iterdir())), f"--out: {out} is not empty")
        verdict = Verdict.of_report(Path(report).expanduser()) if report else None
        is_chosen = verdict is not None and RunFolder(given).is_a_run
        folder = _chosen(RunFolder(given), verdict) if verdict and is_chosen else given
        with atomic_folder(target) as partial:
            if run := RunFolder.of_export(str(folder)):
                require(
                    not adapter, f"--adapter needs a checkpoint, and {folder} is merged. checkpoints.keep keeps more"
                )
                source = ModelSource(str(folder), trust_remote_code)
                source.save(partial, source.exact_weights().items(), kind)
                step, config = int(folder.resolve().name.removeprefix("step-")), read_config(run)
            else:
                metadata = read_metadata(folder := sound_checkpoint(folder))
                (_write_adapter if adapter else _write_merged)(partial, folder, metadata, kind, trust_remote_code, base)
                step, config = metadata["global_step"], metadata["config"]
                run = RunFolder(folder.absolute().parent.parent)
            evaluated = None
            if verdict:
                saved = run.export(step) if run.export(step).is_dir() else partial
                evaluated = verdict, _own_result(verdict, ModelSource(str(saved), trust_remote_code), step)
                require(
                    not is_chosen or evaluated[1]["label"] == verdict.subject,
                    f"the report chose {verdict.subject}, of another run",
                )
            write_card(partial, config, step, f"{'a LoRA adapter' if adapter else 'weights'} in {dtype}", evaluated)
        return Exported(target, step)

    try:
        return on_first_rank(write)
    except OSError as error:
        raise CRTError(f"--out: cannot write {out}: {error.strerror}") from error


def _chosen(run: RunFolder, verdict: Verdict) -> Path:
    """A checkpoint has more precision than its export, and may have been removed."""
    step, advice = verdict.step, "To export one all the same, name its folder in place of the run's"
    require(
        verdict.decision == "ship this" and step is not None,
        f"the report chose none of the run's steps. {advice}.\n{verdict.paragraphs[0]}",
    )
    assert step is not None
    folder = run.checkpoint(step) if run.checkpoint(step).is_dir() else run.export(step)
    require(folder.is_dir(), f"the report chose step {step}, which {run.path} does not have")
    return folder


def _own_result(verdict: Verdict, model: ModelSource, step: int) -> dict[str, Any]:
    """A card must not claim what was measured on other weights. The same ones may have been tried in several ways."""
    possible = [each for each in verdict.candidates if each["dtype"] and each["step"] in (step, None)]
    held = {
        name: fingerprint(model.load_compact(getattr(torch, name))) for name in {each["dtype"] for each in possible}
    }
    own = [each for each in possible if each["weights"] == held[each["dtype"]]]
    require(
        own,
        f"--report: none of the report's candidates has the weights of this step {step}. If the run's own export of "
        "that step is gone, give the --dtype in which it was written",
    )
    return max(own, key=lambda each: each["label"] == verdict.subject)


def _write_merged(
    out: Path, folder: Path, metadata: dict[str, Any], dtype: torch.dtype, trust_remote_code: bool, base: str | None
) -> None:
    source, state = read_policy(folder, trust_remote_code, base)
    weights = for_export(state, LoraSettings(**metadata["config"]["model"]["lora"]), dtype, lambda weight: weight)
    source.save(out, weights, dtype)


def _write_adapter(
    out: Path, folder: Path, metadata: dict[str, Any], dtype: torch.dtype, trust_remote_code: bool, base: str | None
) -> None:
    model = relocated(metadata["config"], folder.absolute().parent.parent)["model"]
    settings, original = LoraSettings(**model["lora"]), ModelSource(base or model["name"], trust_remote_code)
    require(settings.rank, "--adapter: the run trained the whole model. model.lora.rank trains an adapter")
    advice = "Leave out --adapter, which merges it"
    require(not model.get("warm_start"), f"--adapter: it fits the warm start's weights, and not the base's. {advice}")
    source, state = read_policy(folder, trust_remote_code, base)
    require(not original.has_file(ADAPTER_CONFIG), f"--adapter: the base model is an adapter itself. {advice}")
    require(
        not wraps_text_model(source.config),
        f"--adapter: a multimodal model's layers have other names in vLLM. {advice}",
    )
    if source.has_file(TRAINED_FILE):
        write_side_files(out, {TRAINED_FILE: source.export_side_files[TRAINED_FILE]})
    if source.has_file(LEVELS_FILE):  # the base model's own template cannot read a level
        write_side_files(out, {name: source.export_side_files[name] for name in (LEVELS_FILE, "chat_template.jinja")})
    save_adapter(out, state, settings, "", dtype)
    name_base(out, original.location)
