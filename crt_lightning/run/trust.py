"""Keeps someone else's run from running code, or reaching a server, until the user says to trust it.

A folder is the user's own if it has a stamp that fits its anchor:

    .crt-own/anchor   an empty file that belongs to this user
    .crt-own/stamp    a hash of the anchor's inode number and of the time at which that inode last changed

The file system sets both, and a copy, an archive or a download gets new ones. Renaming the folder keeps them. The
device is left out, since its number differs between the machines that share a disk.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import atomic_folder
from crt_lightning.base.seeds import digest
from crt_lightning.settings.fields import AUTO, declarations
from crt_lightning.settings.run import RunSettings

OWN_MARK = ".crt-own"
_MOST_SHOWN = 8
# These load none of the user's code and ask no server, whatever numbers they are given.
_HARMLESS_CLASS = re.compile(
    r"crt_lightning\.grading\.(MathGrader|ExactGrader|JsonGrader|EnvironmentGrader|ChoiceGrader|BySource|ReferenceVote)"
    r"|crt_lightning\.sampling\.(TorchSampler|VLLMSampler|LocalVLLMServers)"
    r"|crt_lightning\.callbacks\.(baselines\.)?(?!Constraints$)[A-Z]\w*"
    r"|lightning\.pytorch\.callbacks\.EarlyStopping"
)
# The parser may read any other text as a class, a function, an address or a further config file.
_HARMLESS_TEXT = re.compile(
    r"model\.(name|warm_start|compute_dtype|reference_cache|optimizer\.schedule|lora\.target_modules)"
    r"|data\.(?!chat_template_kwargs$)\w+|trainer\.(default_root_dir|max_time|devices|deterministic)|export\.dtype"
    r"|.*\.init_args\.(answer_format|reasoning_tags|guard_by|marker|levels\.name|levels\.marker|monitor|mode)"
)
_HARMLESS_WORDS = {
    "trainer.accelerator": ("cpu", "cuda", "gpu"),
    "trainer.profiler": ("simple", "advanced", "pytorch"),
}
_MAY_BE_AUTO = {each.name for each in declarations(RunSettings) if each.default == AUTO}
_HARMFUL_IF_SET = ("trust_remote_code", "trust_run", "engine_args", "dict_kwargs")
_TEMPLATE_ARGUMENTS = "data.chat_template_kwargs"


def mark_as_own(folder: Path) -> None:
    if not is_own(folder):
        with atomic_folder(folder / OWN_MARK) as partial:
            (partial / "anchor").touch()
            (partial / "stamp").write_text(_stamp((partial / "anchor").lstat()))


def is_own(folder: Path) -> bool:
    try:
        anchor, stamp = (folder / OWN_MARK / "anchor").lstat(), (folder / OWN_MARK / "stamp").read_bytes()
    except OSError:
        return False
    # A link could borrow the mark of a run that is the user's own.
    return anchor.st_uid == os.geteuid() and stamp == _stamp(anchor).encode() and not (folder / OWN_MARK).is_symlink()


def _stamp(anchor: os.stat_result) -> str:
    return digest(anchor.st_ino, anchor.st_ctime_ns)


def needing_trust(folder: Path | None, settings: Any) -> list[str]:
    """Those of these settings that may run code or reach a server. The user's own run, in `folder`, has none."""
    try:
        return [] if folder and is_own(folder) else list(dict.fromkeys(_not_harmless(settings, "")))
    except RecursionError as error:
        raise CRTError(
            f"the settings of the run in {folder} are nested too deeply"
            if folder
            else "the settings are nested too deeply"
        ) from error


def require_trusted(folder: Path, settings: Any) -> None:
    found = needing_trust(folder, settings)
    problem = (
        f"the run in {folder} may be someone else's, since it is a copy or has no mark of being yours. These of its "
        "settings could run code, or send your data and keys to a server. Read its config.yaml, and if you trust it, "
        "give --trust_run"
    )
    require(not found, "\n  ".join([problem, *found[:_MOST_SHOWN], *["and more"] * (len(found) > _MOST_SHOWN)]))


def _not_harmless(value: Any, key: str) -> Iterator[str]:
    """It lists what is known to be harmless, so that a new kind of setting needs trust until it is added."""
    described = f"{key}: {value!s:.200}" if not isinstance(value, dict | list) else key
    if key.startswith(f"{_TEMPLATE_ARGUMENTS}."):
        yield from [key] * _names_a_class(value)
    elif value and key.rpartition(".")[2] in _HARMFUL_IF_SET:
        yield described
    elif isinstance(value, dict):
        for name, inner in value.items():
            inside = f"{key}.{name}".removeprefix(".")
            if name == "class_path":
                is_harmless = _HARMLESS_CLASS.fullmatch(str(inner)) and not key.startswith("data")
                yield from [f"{key}: {inner!s:.200}"] * (not is_harmless)
            elif key.endswith(".graders"):  # its names are sources, and may look like settings
                yield from _not_harmless(inner, f"{key}.*")
            elif re.fullmatch(r"[a-z]\w*", str(name)):
                yield from _not_harmless(inner, inside)
            else:
                yield inside
    elif isinstance(value, list):
        for inner in value:
            yield from _not_harmless(inner, key)
    elif not (value is None or isinstance(value, int | float)):
        is_harmless_word = value in _HARMLESS_WORDS.get(key, ()) or (value == AUTO and key in _MAY_BE_AUTO)
        yield from [described] * (not _HARMLESS_TEXT.fullmatch(key) and not is_harmless_word)


def _names_a_class(value: Any) -> bool:
    """Where a setting takes any value, the parser reads text as YAML, and builds any class that it finds there."""
    if isinstance(value, dict):
        return "class_path" in value or any(map(_names_a_class, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_names_a_class, value))
    try:
        parsed = yaml.safe_load(value) if isinstance(value, str) else value
    except (yaml.YAMLError, ValueError):
        return "class_path" in value
    return isinstance(value, str) and parsed != value and _names_a_class(parsed)
