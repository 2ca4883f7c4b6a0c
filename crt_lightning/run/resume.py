"""Finds the checkpoint to resume from, and checks that today's settings can continue it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.grading.fingerprint import without_folders
from crt_lightning.run.checkpoint import newest_sound, read_metadata, verify
from crt_lightning.run.config import Config
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.fields import declarations
from crt_lightning.settings.run import RunSettings

# These take effect on resuming, or make no difference to it. The model's and the data's contents are compared
# once they are read.
_CHANGEABLE = (
    *(each.name for each in declarations(RunSettings) if each.rules.changeable),
    "trainer.callbacks.StageSwitch.at_latest",
    "trainer.callbacks.StageSwitch.wait_for_accuracy",
)
# So do these arguments of the grader, or of any grader inside it.
_CHANGEABLE_IN_GRADERS = (
    "timeout", "max_error_share", "workers", "concurrency", "url", "retries", "key_env", "cache", "max_reply_tokens",
)  # fmt: skip

_PRESENT = "present"


@dataclass(frozen=True)
class Resumption:
    """`in_place` means that the checkpoint belongs to the folder that the run writes to."""

    checkpoint: Path
    step: int
    in_place: bool
    changes: list[str]


def find_resumption(
    checkpoint: Path, is_newest: bool, folder: RunFolder, settings: Config, defaults: Config, regrade: bool
) -> Resumption:
    """`is_newest` says that any later checkpoint is damaged."""
    metadata = read_metadata(checkpoint)
    step = metadata["global_step"]
    in_place = checkpoint.resolve() == folder.checkpoint(step).resolve()
    if in_place and not is_newest:
        require(
            folder.last_checkpoint() == folder.checkpoint(step) or newest_sound(folder) == folder.checkpoint(step),
            f"resuming from {checkpoint} would overwrite that run's later steps. Name a new trainer.default_root_dir",
        )
    max_steps = settings["trainer"]["max_steps"]
    require(not 0 <= max_steps < step, f"trainer.max_steps is {max_steps}, but the checkpoint is from step {step}")
    changes = allowed_changes(metadata["config"], settings, defaults, regrade)
    return Resumption(checkpoint, step, in_place, changes)


def find_checkpoint(ckpt_path: str, folder: RunFolder | None, reads_all: bool) -> Path | None:
    """None for a run that ended before it saved. One rank `reads_all` of the files, and the others follow it."""
    check = verify if reads_all else read_metadata
    if ckpt_path != "last":
        check(path := Path(ckpt_path).expanduser())
        return path
    if folder is None:
        raise CRTError("--ckpt_path last needs the run's folder: give --config RUN/config.yaml")
    found = newest_sound(folder, check)
    require(found or folder.ended_before_saving, f"--ckpt_path last: there is no checkpoint in {folder.path}")
    return found


def allowed_changes(saved: Config, current: Config, defaults: Config, regrade: bool) -> list[str]:
    """`defaults` is `current` with each plug-in's arguments at their defaults, for those that the checkpoint lacks."""
    saved_values, new, at_default = (dict(_flatten(without_folders(each))) for each in (saved, current, defaults))
    of_plugins = (key for key in at_default if key.startswith("trainer.callbacks.") or ".init_args." in key)
    assumed = {key: at_default[key] for key in of_plugins if key in new and at_default[key] != _PRESENT}
    old = assumed | saved_values
    old["data.date"] = old["data.date"] or new["data.date"]  # the first release kept none
    changes = {
        key: f"{key}: {old.get(key, 'absent')} -> {new.get(key, 'absent')}"
        for key in old | new
        if key not in old or key not in new or old[key] != new[key]
    }
    also = ["model.grader"] * regrade
    if old.get("model.warm_start") and new.get("model.warm_start"):  # it is no longer read, wherever it now is
        also.append("model.warm_start")
    refused = [text for key, text in changes.items() if not _may_change(key, *also)]
    if any(text.startswith("model.grader.") for text in refused):
        refused.append("To change the grader on purpose, give --regrade")
    require(not refused, "\n  ".join(["these settings differ from the checkpoint's and cannot change:", *refused]))
    return list(changes.values())


def lasting_part(config: Config) -> dict[str, Any]:
    """By their flags, the settings that a resume cannot change."""
    return {key: value for key, value in _flatten(without_folders(config)) if not _may_change(key)}


def _may_change(key: str, *also: str) -> bool:
    endings = tuple(f".init_args.{name}" for name in _CHANGEABLE_IN_GRADERS)
    is_plumbing = key.startswith("model.grader.") and key.endswith(endings)
    return is_plumbing or f"{key}.".startswith(tuple(f"{name}." for name in (*_CHANGEABLE, *also)))


def _class_of(entry: Any) -> str:
    return str(entry.get("class_path", "")).rpartition(".")[2] if isinstance(entry, dict) else ""


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key == "trainer.callbacks":
        # By class, because their order does not matter.
        for callback in value if isinstance(value, list) else [value]:
            name = f"{key}.{_class_of(callback)}"
            yield name, _PRESENT
            yield from _flatten(callback.get("init_args", {}), name)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}.{name}" if key else name)
    else:
        yield key, value
