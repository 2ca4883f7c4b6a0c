"""Finds config files, the user's own and the shipped ones, and makes the one that a run keeps."""

import re
import shutil
from argparse import ArgumentError
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from crt_lightning.base.arguments import with_strings
from crt_lightning.base.errors import CRTError, nearest, require
from crt_lightning.base.files import atomic_file, is_scratch, write_text
from crt_lightning.data.readers.shards import absolute_entry, is_glob, is_table
from crt_lightning.data.readers.versions import FIRST_READING
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.moving import relocated
from crt_lightning.run.trust import mark_as_own

SHIPPED = Path(str(files("crt_lightning"))) / "configs"
# Lightning's arguments that have another name here.
MOVED_TRAINER_KEYS = {
    "precision": "model.compute_dtype",
    "gradient_clip_val": "model.optimizer.max_grad_norm",
    "accumulate_grad_batches": "model.update.token_budget",
}
_PATH_KEYS = {"model": ("name", "warm_start"), "data": ("root", "train_files", "val_files")}
NOT_IN_CONFIG = {"seed", "config"}  # the Trainer's arguments that only Python gives


@dataclass(frozen=True)
class RunConfig:
    """Every setting as plain data, in the form of a config file that continues or repeats the run from any folder.

    `copies` maps the temporary files of rows and functions that came from Python to their places in the run's folder.
    """

    settings: dict[str, Any]
    folder: RunFolder
    copies: dict[str, Path]

    @classmethod
    def of(cls, given: dict[str, Any], folder: RunFolder) -> "RunConfig":
        copies: dict[str, Path] = {}

        def kept(text: str) -> str:
            file, colon, function = text.partition(":")
            if not is_scratch(file):
                return text
            return f"{copies.setdefault(file, folder.from_python / Path(file).name)}{colon}{function}"

        settings = with_strings(given, kept)
        settings["trainer"]["default_root_dir"] = str(folder.path)
        for group, keys in _PATH_KEYS.items():
            settings[group] |= {key: with_strings(settings[group][key], _absolute) for key in keys}
        for group, key in (("model", "grader"), ("trainer", "callbacks")):
            settings[group][key] = with_strings(settings[group][key], _with_absolute_file)
        return cls(settings, folder, copies)

    def write(self) -> None:
        for file, copy in self.copies.items():
            with Path(file).open("rb") as contents, atomic_file(copy) as target:
                shutil.copyfileobj(contents, target)
        write_text(self.folder.config, yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))
        mark_as_own(self.folder.path)  # whoever began the run, the config now names only what this user has run


def read_config(run: RunFolder) -> dict[str, Any]:
    try:
        config = yaml.safe_load(run.config.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise CRTError(f"cannot read {run.config}: {' '.join(str(error).split())}") from error
    groups = [config.get(key) for key in ("model", "data", "trainer")] if isinstance(config, dict) else [None]
    require(all(isinstance(group, dict) for group in groups), f"{run.config} is not the config of a run")
    config["data"].setdefault("reading_version", FIRST_READING)
    config["data"].setdefault("adapt_prompts", False)
    return relocated(config, run.path)


def built_from(entry: dict[str, Any], kind: Any, name: str) -> Any:
    """The object that a run's config describes under this name."""
    from jsonargparse import ArgumentParser  # only this needs it, and --help does not

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument(f"--{name}", type=kind)
    try:
        return parser.instantiate(parser.parse_object({name: entry}))[name]
    except (ArgumentError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise CRTError(f"cannot build the run's {name}, {entry['class_path']}; give one. {cause:.300}") from error


def shipped_configs() -> dict[str, Path]:
    return {str(path.relative_to(SHIPPED).with_suffix("")): path for path in sorted(SHIPPED.rglob("*.yaml"))}


def with_shipped_configs(args: list[str], *flags: str) -> list[str]:
    """Replace the names after these flags, such as `demo` and `methods/crt`, with paths."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.partition("=")[0] in flags else [arg])]
    return [str(find_config(arg)) if index and args[index - 1] in flags else arg for index, arg in enumerate(args)]


def find_config(name: str) -> Path:
    if Path(name).exists() and not Path(name).is_dir():
        return _checked(Path(name))
    shipped = shipped_configs()
    if found := shipped.get(key := name.removeprefix("configs/").removesuffix(".yaml")):
        return found
    siblings = [Path(other).name for other in shipped if Path(other).parent == Path(key).parent]
    hint = f". The shipped configs are {', '.join(siblings)}" if siblings else ""
    if near := nearest(key, shipped, "/"):
        hint = f". Did you mean {near}?"
    raise CRTError(f"there is no file {name}{hint}")


def _checked(path: Path) -> Path:
    """jsonargparse would report a broken file without naming it."""
    if path.is_file():  # a pipe can be read only once
        try:
            with path.open(encoding="utf-8-sig") as file:
                contents = yaml.safe_load(file)
        except UnicodeDecodeError as error:
            raise CRTError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise CRTError(" ".join(str(error).split())) from error
        require(isinstance(contents, dict), f"{path} holds no settings: expected keys such as model, data and trainer")
    return path


def _absolute(name: str) -> str:
    if name and (is_glob(name) or (is_table(Path(name)) and Path(name).exists())):
        return absolute_entry(name)
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _with_absolute_file(text: str) -> str:
    found = re.fullmatch(r"(.+\.py)(:\w+)", text)
    return _absolute(found[1]) + found[2] if found else text
