"""What the user asked of `shorten`, as the settings of a run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import yaml

from crt_lightning.base.devices import chosen_accelerator
from crt_lightning.base.errors import require
from crt_lightning.callbacks.default import missing_from_method
from crt_lightning.collect.models import with_plugins
from crt_lightning.data.sources import entries_of
from crt_lightning.models.source import ModelSource
from crt_lightning.run.job import source_of
from crt_lightning.run.shipped import with_shipped_configs
from crt_lightning.settings.fields import as_list, updated
from crt_lightning.settings.production import QUESTION
from crt_lightning.settings.run import RunSettings
from crt_lightning.settings.shortening import ShortenSettings
from crt_lightning.training.configured import CONFIG_FLAGS, parse
from crt_lightning.training.planning import guard_in

# Questions are sent as they are written, and the verdict takes the place of the run's own held-out scores.
_DEFAULTS = ("--data.system_prompt=null", f"--data.user_prompt={QUESTION}", "--data.val_size=0")
_OUR_OWN = ("--model.name", "--data.train_files", "--trainer.default_root_dir", "--ckpt_path", "--regrade")


@dataclass(frozen=True)
class Request:
    """`settings` have the user's choices and their whole method. `named` are those of `model` that they chose."""

    options: ShortenSettings
    settings: RunSettings
    named: frozenset[str]

    @classmethod
    def of(cls, options: ShortenSettings, flags: Sequence[str], changes: Mapping[str, Any]) -> "Request":
        """`flags` are those of `fit`, and `changes` are by a config's keys."""
        flags = with_shipped_configs(list(flags), *CONFIG_FLAGS)
        for flag in flags:
            own = flag.partition("=")[0]
            require(own not in _OUR_OWN, f"shorten takes no {own}. It has MODEL, DATA and --out, and resumes by itself")
        ours = [f"--model.name={os.fspath(options.model)}"]
        if options.epsilon is not None:
            require(
                "callbacks" not in changes.get("trainer", {}),
                "give epsilon to your own AccuracyGuard, since you give the callbacks",
            )
            ours.append(f"--trainer.callbacks.AccuracyGuard.epsilon={options.epsilon:.12f}")
        given = updated(parse([*_DEFAULTS, *flags, *ours], "shorten")[0], changes)
        method = as_list(given.trainer.callbacks)
        method = [*(kind() for kind in missing_from_method(map(type, method))), *method]
        sources = {"train_files": options.data, "val_files": given.data.val_files}
        files = {key: entries_of(rows, key) or None for key, rows in sources.items()}
        require(files["train_files"], "DATA: give a file, or some rows")
        given = updated(given, {"data": files, "trainer": {"callbacks": method, "default_root_dir": None}})
        named = _named_in(flags) | {key for key, value in changes.get("model", {}).items() if value is not None}
        return cls(options, replace(given, model=with_plugins(given.model)), frozenset(named))

    @cached_property
    def source(self) -> ModelSource:
        return source_of(self.settings)

    @cached_property
    def device(self) -> torch.device:
        return torch.device("cpu" if chosen_accelerator(self.settings.trainer.accelerator) == "cpu" else "cuda")

    @property
    def ranks(self) -> int:
        devices = self.settings.trainer.devices
        if devices in ("auto", -1, "-1"):
            return torch.cuda.device_count() if self.device.type == "cuda" else 1
        if isinstance(devices, str):
            return len(devices.strip(",").split(",")) if "," in devices else int(devices)
        return len(devices) if isinstance(devices, list) else devices

    @property
    def max_loss(self) -> float:
        guard = guard_in(self.settings.trainer.callbacks)
        return guard.epsilon if guard else 0.0


def _named_in(flags: Sequence[str]) -> set[str]:
    """The parser gives a grader and a sampler whether or not they were asked for, so this looks at what it read."""
    named = {flag.partition("=")[0].split(".")[1] for flag in flags if flag.startswith("--model.")}
    for file in (arg for before, arg in pairwise(flags) if before in CONFIG_FLAGS):
        config = yaml.safe_load(Path(file).read_bytes()) or {}
        named |= {key for key, value in (config.get("model") or {}).items() if value is not None}
        named |= {key.split(".")[1] for key in config if key.startswith("model.")}
    return named
