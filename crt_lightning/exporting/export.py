"""Turns a checkpoint into a folder for Hugging Face's `from_pretrained` and for vLLM."""

from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from crt_lightning.base.console import quieten_libraries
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
from crt_lightning.run import production as stored
from crt_lightning.run.checkpoint import read_metadata, read_policy, settings_in, sound_checkpoint
from crt_lightning.run.config import read_settings
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.trust import is_own
from crt_lightning.settings.exporting import ExportRequest
from crt_lightning.settings.fields import taking
from crt_lightning.settings.production import PRODUCTION_FILE
from crt_lightning.settings.run import ModelSettings


@dataclass(frozen=True)
class Exported:
    """The model's folder, and the training step that it holds."""

    path: Path
    step: int


@taking(ExportRequest)
def export(request: ExportRequest) -> Exported:
    """Write a model and its card, in one process. Shards are joined, and adapters merged into their base model."""
    quieten_libraries()
    try:
        return on_first_rank(lambda: _write(request))
    except OSError as error:
        raise CRTError(f"--out: cannot write {request.out}: {error.strerror}") from error


def _write(request: ExportRequest) -> Exported:
    given, target = Path(request.checkpoint).expanduser(), Path(request.out).expanduser().resolve()
    is_free = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(is_free, f"--out: {request.out} is not empty")
    verdict = Verdict.of_report(Path(request.report).expanduser()) if request.report else None
    is_chosen = verdict is not None and RunFolder(given).is_a_run
    folder = _chosen(RunFolder(given), verdict) if verdict and is_chosen else given
    with atomic_folder(target) as partial:
        if run := RunFolder.of_export(str(folder)):
            advice = "checkpoints.keep keeps more"
            require(not request.adapter, f"--adapter needs a checkpoint, and {folder} is merged. {advice}")
            source = ModelSource(str(folder), request.trust_remote_code)
            source.save(partial, source.exact_weights().items(), getattr(torch, request.dtype))
            step = int(folder.resolve().name.removeprefix("step-"))
            settings, production = read_settings(run), stored.of_run(run)
        else:
            folder = sound_checkpoint(folder)
            step, run = read_metadata(folder)["global_step"], RunFolder(folder.absolute().parent.parent)
            settings, production = settings_in(folder), stored.of_checkpoint(folder)
            (_write_adapter if request.adapter else _write_merged)(partial, folder, settings.model, request)
        # Someone else's checkpoint may have been put into the user's own run.
        naming_code = attrgetter(*stored.NAMING_CODE)
        is_own_code = is_own(run.path) and naming_code(production) == naming_code(read_settings(run).model)
        (partial / PRODUCTION_FILE).write_bytes(stored.as_file(production, is_own_code))
        evaluated = None
        if verdict:
            saved = run.export(step) if run.export(step).is_dir() else partial
            evaluated = verdict, _own_result(verdict, ModelSource(str(saved), request.trust_remote_code), step)
            require(
                not is_chosen or evaluated[1]["label"] == verdict.subject,
                f"the report chose {verdict.subject}, of another run",
            )
        form = f"{'a LoRA adapter' if request.adapter else 'weights'} in {request.dtype}"
        write_card(partial, settings, step, form, evaluated)
    return Exported(target, step)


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


def _write_merged(out: Path, folder: Path, model: ModelSettings, request: ExportRequest) -> None:
    source, state = _policy_in(folder, request)
    dtype = getattr(torch, request.dtype)
    source.save(out, for_export(state, model.lora, dtype, lambda weight: weight), dtype)


def _policy_in(folder: Path, request: ExportRequest) -> tuple[ModelSource, dict[str, torch.Tensor]]:
    return read_policy(folder, request.trust_remote_code, str(request.base_model) if request.base_model else None)


def _write_adapter(out: Path, folder: Path, model: ModelSettings, request: ExportRequest) -> None:
    original = ModelSource(str(request.base_model or model.name), request.trust_remote_code)
    require(model.lora.rank, "--adapter: the run trained the whole model. model.lora.rank trains an adapter")
    advice = "Leave out --adapter, which merges it"
    require(not model.warm_start, f"--adapter: it fits the warm start's weights, and not the base's. {advice}")
    source, state = _policy_in(folder, request)
    require(not original.has_file(ADAPTER_CONFIG), f"--adapter: the base model is an adapter itself. {advice}")
    require(
        not wraps_text_model(source.config),
        f"--adapter: a multimodal model's layers have other names in vLLM. {advice}",
    )
    if source.has_file(TRAINED_FILE):
        write_side_files(out, {TRAINED_FILE: source.export_side_files[TRAINED_FILE]})
    if source.has_file(LEVELS_FILE):  # the base model's own template cannot read a level
        write_side_files(out, {name: source.export_side_files[name] for name in (LEVELS_FILE, "chat_template.jinja")})
    if model.has_tools and (template := source.export_side_files.get("chat_template.jinja")):  # it may keep calls
        write_side_files(out, {"chat_template.jinja": template})
    save_adapter(out, state, model.lora, "", getattr(torch, request.dtype))
    name_base(out, original.location)
