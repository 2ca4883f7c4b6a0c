"""A run's settings as they are stored, in its config.yaml and its checkpoints."""

import re
import shutil
from copy import deepcopy
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from crt_lightning.base.arguments import plain, with_strings
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import atomic_file, is_scratch, write_text
from crt_lightning.data.readers.shards import absolute_entry, is_glob, is_table
from crt_lightning.data.readers.versions import FIRST_READING
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.moving import relocated
from crt_lightning.run.trust import mark_as_own
from crt_lightning.settings.decoding import ServingSettings
from crt_lightning.settings.fields import declarations, from_plain, is_group
from crt_lightning.settings.run import RunSettings

Config = dict[str, Any]  # settings as a config file holds them, with an entry in the place of each plug-in


@dataclass(frozen=True)
class RunConfig:
    """Every setting as plain data, in the form of a config file that continues or repeats the run from any folder.

    `copies` maps the temporary files of rows and functions that came from Python to their places in the run's folder.
    """

    settings: Config
    folder: RunFolder
    copies: dict[str, Path]

    @classmethod
    def of(cls, given: Config, folder: RunFolder) -> "RunConfig":
        copies: dict[str, Path] = {}

        def kept(text: str) -> str:
            file, colon, function = text.partition(":")
            if not is_scratch(file):
                return text
            return f"{copies.setdefault(file, folder.from_python / Path(file).name)}{colon}{function}"

        settings = with_strings(given, kept)
        settings["trainer"]["default_root_dir"] = str(folder.path)
        for group, key in (each.name.split(".") for each in declarations(RunSettings) if each.rules.is_path):
            settings[group][key] = with_strings(settings[group][key], _absolute)
        for group, key in (
            ("model", "grader"),
            ("model", "tools"),
            ("model", "environment_factory"),
            ("trainer", "callbacks"),
        ):
            settings[group][key] = with_strings(settings[group][key], _with_absolute_file)
        return cls(settings, folder, copies)

    def write_copies(self) -> None:
        for file, copy in self.copies.items():
            with Path(file).open("rb") as contents, atomic_file(copy) as target:
                shutil.copyfileobj(contents, target)

    def write(self) -> None:
        self.write_copies()
        write_text(self.folder.config, yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))
        mark_as_own(self.folder.path)  # whoever began the run, the config now names only what this user has run


def as_config(settings: Any, plugins_at_defaults: bool = False) -> Config:
    values = ((each, getattr(settings, each.name)) for each in fields(settings))
    return {
        each.name: (as_config if is_group(each.type) else plain)(value, plugins_at_defaults) for each, value in values
    }


def read_settings(run: RunFolder) -> RunSettings:
    """Nothing is imported or built: each plug-in stays an entry."""
    try:
        config = yaml.safe_load(run.config.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise CRTError(f"cannot read {run.config}: {' '.join(str(error).split())}") from error
    groups = [config.get(key) for key in ("model", "data", "trainer")] if isinstance(config, dict) else [None]
    require(all(isinstance(group, dict) for group in groups), f"{run.config} is not the config of a run")
    try:
        return settings_of(migrated(config), run.path)
    except (LookupError, TypeError, AttributeError) as error:
        raise CRTError(f"{run.config} is not the config of a run: {error!r:.200}") from error


def settings_of(config: Config, run_folder: Path) -> RunSettings:
    """`run_folder` is where the run lies now."""
    return from_plain(RunSettings, relocated(config, run_folder))


def migrated(stored: Config) -> Config:
    """A run of an earlier release gets, for each setting that it lacks, the value that gives what it did."""
    config = deepcopy(stored)
    model = config["model"]
    config["data"] = {"reading_version": FIRST_READING, "adapt_prompts": False} | config["data"]
    if "top_k" not in (serving := model.get("serving", {})):  # the model's generation config had no say
        decoding = {name: serving.get(name) or model["sampling"][name] for name in ("temperature", "top_p")}
        model["serving"] = vars(ServingSettings.of_generation_config(decoding)).copy()
    before_planning = {
        "model.reference_samples": None,
        "model.reference_steps": 1,
        "model.lora.rank": None,
        "model.optimizer.schedule": "constant",
        "data.max_rows": None,
        "data.guard_fraction": 0,
    }
    for setting in (each for each in declarations(RunSettings) if each.default is not MISSING):
        *groups, name = setting.name.split(".")
        holder = config
        for group in groups:
            holder = holder.setdefault(group, {})
        holder.setdefault(name, before_planning.get(setting.name, plain(setting.default)))
    return config


def _absolute(name: str) -> str:
    if name and (is_glob(name) or (is_table(Path(name)) and Path(name).exists())):
        return absolute_entry(name)
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _with_absolute_file(text: str) -> str:
    found = re.fullmatch(r"(.+\.py)(:\w+)", text)
    return _absolute(found[1]) + found[2] if found else text
