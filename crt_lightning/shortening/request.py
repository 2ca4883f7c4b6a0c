"""What the user asked of `shorten`, as the settings of a run."""

import importlib.util
import math
import os
import re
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
from crt_lightning.core.usage import Cost
from crt_lightning.data.sources import GENERATED_DATASETS, HUB_DATASETS, entries_of
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.models.source import ModelSource
from crt_lightning.run.job import source_of
from crt_lightning.run.shipped import with_shipped_configs
from crt_lightning.sampling import VLLMSampler
from crt_lightning.sampling.memory_budget import ModelSize
from crt_lightning.settings.fields import as_list, updated
from crt_lightning.settings.production import QUESTION
from crt_lightning.settings.run import RunSettings
from crt_lightning.settings.shortening import ShortenSettings
from crt_lightning.training.configured import CONFIG_FLAGS, parse
from crt_lightning.training.planning import guard_in

# Questions are sent as they are written, and the verdict takes the place of the run's own held-out scores.
_DEFAULTS = ("--data.system_prompt=null", f"--data.user_prompt={QUESTION}", "--data.val_size=0")
_FEWEST_WEIGHTS_FOR_BFLOAT16 = 10**7  # on a CPU, smaller products are slower in it
_OF_A_METHOD = ("trainer.callbacks", "trainer.max_steps", "trainer.max_epochs", "model.group_size", "model.optimizer")
_OUR_OWN = (
    "--model.name",
    "--data.train_files",
    "--data.datasets",
    "--trainer.default_root_dir",
    "--ckpt_path",
    "--regrade",
)


@dataclass(frozen=True)
class Request:
    """`settings` have the user's choices and their whole method. `named` are the keys that they set, to two levels."""

    options: ShortenSettings
    settings: RunSettings
    named: frozenset[str]
    source: ModelSource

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
        prices = {name: getattr(options, name) for name in ("price_in", "price_out", "price_call")}
        given = updated(given, {"model": {"tools": options.tools or given.model.tools}})
        if given.model.has_tools and options.price_out:
            given = updated(given, {"model": {"episodes": prices}})
        method = as_list(given.trainer.callbacks)
        method = [*(kind() for kind in missing_from_method(map(type, method))), *method]
        sources = {"train_files": options.data, "val_files": given.data.val_files}
        files = {key: entries_of(rows, key) or None for key, rows in sources.items()}
        require(entries := files["train_files"], "DATA: give a file, or some rows")
        if all(each in (*HUB_DATASETS, *GENERATED_DATASETS) and not Path(each).exists() for each in entries or ()):
            files |= {"datasets": entries, "train_files": None}
        given = updated(given, {"data": files, "trainer": {"callbacks": method, "default_root_dir": None}})
        named = _named_in(flags) | _keys_of(changes)
        require(
            int(os.environ.get("WORLD_SIZE", 1)) == given.trainer.num_nodes == 1
            and re.fullmatch(r"auto|-1|[1-9]\d*", str(given.trainer.devices)),
            "start shorten as one process on one machine, with a number as --trainer.devices. CUDA_VISIBLE_DEVICES "
            "chooses the cards. For several machines, give the plan.yaml of --dry_run to fit",
        )
        source = source_of(given)
        model = with_plugins(replace(given.model, **_suited_to_hardware(given, source, named)))
        return cls(options, replace(given, model=model), frozenset(named), source)

    @property
    def leaves_method_open(self) -> bool:
        return self.named.isdisjoint(_OF_A_METHOD)

    @cached_property
    def tools(self) -> ToolSet:
        return ToolSet.of(self.settings.model.tools, self.settings.model.environment_factory)

    @property
    def cost(self) -> Cost:
        """What training lowers."""
        return self.settings.model.episodes.cost if self.tools else Cost()

    @cached_property
    def device(self) -> torch.device:
        return _device_of(self.settings)

    @property
    def ranks(self) -> int:
        if (devices := self.settings.trainer.devices) in ("auto", -1, "-1"):
            return torch.cuda.device_count() if self.device.type == "cuda" else 1
        return int(str(devices))

    @property
    def seconds(self) -> float:
        return self.options.seconds or math.inf

    @property
    def max_loss(self) -> float:
        guard = guard_in(self.settings.trainer.callbacks)
        return guard.epsilon if guard else 0.0


def _device_of(settings: RunSettings) -> torch.device:
    return torch.device("cpu" if chosen_accelerator(settings.trainer.accelerator) == "cpu" else "cuda")


def _suited_to_hardware(settings: RunSettings, source: ModelSource, named: set[str]) -> dict[str, Any]:
    """The sampler or the precision, where the user has named none."""
    if _device_of(settings).type == "cuda":
        return {"sampler": VLLMSampler()} if "model.sampler" not in named and importlib.util.find_spec("vllm") else {}
    is_tiny = ModelSize.of(source, torch.float32).weights < _FEWEST_WEIGHTS_FOR_BFLOAT16
    return {"compute_dtype": "float32"} if is_tiny and settings.model.compute_dtype == "auto" else {}


def _named_in(flags: Sequence[str]) -> set[str]:
    """The parser gives a grader and a sampler whether or not they were asked for, so this looks at what it read."""
    # A flag that only sets the guard's promise suits any method.
    keys = (flag[2:].partition("=")[0] for flag in flags if flag.startswith("--") and ".AccuracyGuard." not in flag)
    named = _keys_of(dict.fromkeys((key.removesuffix("+") for key in keys), True))
    for file in (arg for before, arg in pairwise(flags) if before in CONFIG_FLAGS):
        named |= _keys_of(yaml.safe_load(Path(file).read_bytes()) or {})
    return named


def _keys_of(config: Mapping[str, Any]) -> set[str]:
    groups = {key: value for key, value in config.items() if isinstance(value, Mapping)}
    inner = [f"{group}.{key}" for group, values in groups.items() for key in values if values[key] is not None]
    return {".".join(key.split(".")[:2]) for key in (*config, *inner)}
