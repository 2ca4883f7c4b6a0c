"""Finds the checkpoint to resume from, and checks that today's settings can continue it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crt_lightning._checkpoint import read_metadata
from crt_lightning._errors import CRTError, require
from crt_lightning._run_folder import RunFolder

# These take effect on resuming, or make no difference to it. The data's contents are compared once it is read.
_CHANGEABLE = (
    "checkpoints", "export", "samples", "progress",
    "model.optimizer", "model.update", "model.sampler", "model.reference_sampler", "model.reference_cache",
    "model.grader.init_args.timeout", "model.grader.init_args.max_error_share", "model.trust_remote_code",
    "model.grader.init_args.workers", "data.root", "data.train_files", "data.val_files",
    "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.logger", "trainer.max_steps",
    "trainer.max_epochs", "trainer.max_time", "trainer.deterministic", "trainer.detect_anomaly", "trainer.profiler",
    "trainer.plugins", "trainer.val_check_interval", "trainer.default_root_dir",
    "trainer.callbacks.StageSwitch.at_latest",
)  # fmt: skip


@dataclass(frozen=True)
class Resumption:
    """`in_place` means that the checkpoint belongs to the folder that the run writes to."""

    checkpoint: Path
    step: int
    in_place: bool
    changes: list[str]


def find_resumption(ckpt_path: str | None, folder: RunFolder | None, settings: dict[str, Any]) -> Resumption | None:
    if ckpt_path is None:
        return None
    checkpoint = find_checkpoint(ckpt_path, folder)
    metadata = read_metadata(checkpoint)
    step = metadata["global_step"]
    in_place = folder is not None and checkpoint.resolve() == folder.checkpoint(step).resolve()
    require(
        not in_place or checkpoint.resolve() == _last_checkpoint(folder).resolve(),
        f"resuming from {checkpoint} would overwrite that run's later steps. Name a new trainer.default_root_dir",
    )
    max_steps = settings["trainer"]["max_steps"]
    require(not 0 <= max_steps < step, f"trainer.max_steps is {max_steps}, but the checkpoint is from step {step}")
    return Resumption(checkpoint, step, in_place, allowed_changes(metadata["config"], settings))


def find_checkpoint(ckpt_path: str, folder: RunFolder | None) -> Path:
    return _last_checkpoint(folder) if ckpt_path == "last" else Path(ckpt_path).expanduser()


def _last_checkpoint(folder: RunFolder | None) -> Path:
    if folder is None:
        raise CRTError("--ckpt_path last needs the run's folder: give --config RUN/config.yaml")
    if checkpoint := folder.last_checkpoint():
        return checkpoint
    raise CRTError(f"--ckpt_path last: there is no checkpoint in {folder.path}")


def allowed_changes(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    old, new = dict(_flatten(saved)), dict(_flatten(current))
    changes = {
        key: f"{key}: {old.get(key, 'absent')} -> {new.get(key, 'absent')}"
        for key in old | new
        if key not in old or key not in new or old[key] != new[key]
    }
    refused = [text for key, text in changes.items() if not f"{key}.".startswith(tuple(f"{k}." for k in _CHANGEABLE))]
    require(not refused, "\n  ".join(["these settings differ from the checkpoint's and cannot change:", *refused]))
    return list(changes.values())


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key == "trainer.callbacks":
        # By class, because their order does not matter.
        for callback in value if isinstance(value, list) else [value]:
            name = f"{key}.{callback['class_path'].rpartition('.')[2]}"
            yield name, "present"
            yield from _flatten(callback.get("init_args", {}), name)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}" if key else name)
    else:
        yield key, value
