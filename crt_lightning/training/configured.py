"""Reads config files and flags into a run's settings, and builds the trainer, the module and the data of those."""

import os
import pkgutil
import re
from argparse import ArgumentError
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader
from lightning import Callback
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync, Precision
from lightning.pytorch.profilers import Profiler

from crt_lightning.base.arguments import class_path
from crt_lightning.base.console import quieten_libraries
from crt_lightning.base.errors import CRTError, require
from crt_lightning.callbacks.default import missing_from_method
from crt_lightning.data import ProblemDataModule
from crt_lightning.grading import Grader, MathGrader
from crt_lightning.module import GRPOModule
from crt_lightning.run.checkpoint import Damaged, read_metadata
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.launch import seeded
from crt_lightning.run.moving import relocated
from crt_lightning.run.parsing import from_parsed, parsable
from crt_lightning.run.shipped import with_shipped_configs
from crt_lightning.run.trust import require_trusted
from crt_lightning.sampling import Sampler, TorchSampler
from crt_lightning.settings.fields import Location, as_list, declarations, is_group, updated
from crt_lightning.settings.mistakes import explain
from crt_lightning.settings.run import FitOptions, RunSettings
from crt_lightning.training.trainer import UPKEEP, Trainer

CONFIG_FLAGS = ("-c", *("--config"[:end] for end in range(4, 9)))  # the parser takes abbreviations
_LightningPlugin = Precision | ClusterEnvironment | CheckpointIO | LayerSync
_PLUGINS = {
    "sampler": Sampler | None,
    "reference_sampler": Sampler | None,
    "grader": Grader | None,
    "accelerator": str | Accelerator,
    "logger": Logger | Iterable[Logger] | bool | None,
    "callbacks": list[Callback] | Callback | None,
    "profiler": Profiler | str | None,
    "plugins": _LightningPlugin | list[_LightningPlugin] | None,
}


class Parts(NamedTuple):
    trainer: Trainer
    model: GRPOModule
    data: ProblemDataModule

    @classmethod
    def of(cls, settings: RunSettings) -> "Parts":
        model, data = GRPOModule(**vars(settings.model)), ProblemDataModule(**vars(settings.data))
        upkeep = [kind(**vars(getattr(settings, key))) for key, kind in UPKEEP.items()]
        trainer = replace(settings.trainer, callbacks=[*as_list(settings.trainer.callbacks), *upkeep])
        return cls(Trainer(**vars(trainer), seed=settings.seed_everything), model, data)


def from_config(*configs: Location, trust_run: bool = False, **changes: Any) -> Parts:
    """The trainer, the module and the data that these configs describe. Each is a file or a shipped config's name.

    `changes` are by a config's keys, as in `model={"name": "my-model"}`. Give graders and callbacks as objects.
    """
    flags = [f"--config={os.fspath(config)}" for config in configs] + ["--trust_run"] * trust_run
    if "name" in changes.get("model", {}):
        flags.append(f"--model.name={os.fspath(changes['model']['name'])}")
    return Parts.of(updated(parse(flags)[0], changes))


def parse(args: list[str], command: str = "fit") -> tuple[RunSettings, FitOptions]:
    quieten_libraries()
    args = with_shipped_configs(args, *CONFIG_FLAGS)
    _require_trusted_runs(args)
    args, callback_flags = _split_callback_flags(_with_moved_runs(args))
    parser = _parser(command)
    try:
        config = _with_whole_method(parser, parser.parse_args(args, _default_plugins()), callback_flags)
        entries = yaml.safe_load(parser.dump(config, skip_unset=False))
        with seeded(config.seed_everything):  # a plug-in may draw random numbers as it is built
            built = parser.instantiate(config)
    except (ArgumentError, ValueError) as error:  # ValueError wraps whatever a plug-in's constructor raises
        known = [each.name for group in (FitOptions, RunSettings) for each in declarations(group)]
        raise CRTError(explain(str(error), known)) from error
    return from_parsed(RunSettings, built, entries), FitOptions(built.ckpt_path, built.regrade, built.trust_run)


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(prog=f"crt-lightning {command}", exit_on_error=False)
    parser.add_argument("-c", "--config", action="config")
    for each in fields(RunSettings):
        if is_group(each.type):
            parser.add_class_arguments(parsable(each.type, _PLUGINS), each.name, sub_configs=each.name == "trainer")
        else:
            parser.add_argument(f"--{each.name}", type=each.type, default=each.default)
    parser.add_argument("--ckpt_path", type=str | None)
    for flag in ("--regrade", "--trust_run"):
        parser.add_argument(flag, type=bool, nargs="?", const=True, default=False)
    return parser


def _default_plugins() -> Namespace:
    """Only their classes. As the parser's defaults they would have arguments, which another class would inherit."""
    named = {"sampler": TorchSampler, "grader": MathGrader}
    return Namespace(model=Namespace(**{key: Namespace(class_path=class_path(kind)) for key, kind in named.items()}))


def _with_whole_method(parser: ArgumentParser, config: Namespace, flags: list[tuple[str, str, str, str]]) -> Namespace:
    """The default method's callbacks are added here, and not by the Trainer, so that `flags` can reach them."""
    given = as_list(config["trainer.callbacks"])
    kinds = [pkgutil.resolve_name(entry.class_path) for entry in given]
    if missing := missing_from_method(kinds, [name for _, name, _, _ in flags]):
        config["trainer.callbacks"] = [*(Namespace(class_path=class_path(kind)) for kind in missing), *given]
    by_name = {entry.class_path.rpartition(".")[2]: entry for entry in as_list(config["trainer.callbacks"])}
    for flag, name, argument, value in flags:
        require(name in by_name, f"{flag}: the method has no {name}. It has {', '.join(by_name)}")
        by_name[name][f"init_args.{argument}"] = get_loader("yaml")(value)
    return parser.parse_object(config) if missing or flags else config


def _require_trusted_runs(args: list[str]) -> None:
    """Parsing a config imports its classes, so this comes first. Only the command line can give the trust."""
    following = pairwise([*args, ""])
    if any(arg == "--trust_run=true" or (arg == "--trust_run" and after != "false") for arg, after in following):
        return
    for file in (Path(arg).absolute() for before, arg in pairwise(args) if before in CONFIG_FLAGS):
        run = RunFolder(file.parent)
        # Its maker could have spoilt the config's usual form, so what lies beside it counts too.
        if file == run.config and (run.is_a_run or run.saved("checkpoints") or run.saved("exports")):
            require_trusted(run.path, yaml.safe_load(file.read_bytes()))


def _with_moved_runs(args: list[str]) -> list[str]:
    """The config.yaml of a run that was moved or copied stands for the run that it lies in."""
    resumes = any(arg.rpartition("=")[2] == "last" for arg in args)
    names_folder = any(arg.startswith("--trainer.default_root_dir") for arg in args)

    def contents(file: Path) -> str:
        if file.name != "config.yaml" or not (run := RunFolder(file.absolute().parent)).is_a_run:
            return str(file)
        written = yaml.safe_load(file.read_bytes())
        named, moved = written["trainer"]["default_root_dir"], relocated(written, run.path)
        if moved == written or not named:
            return str(file)
        if not _has_lain_in(run, named):  # the user may have edited the config, to begin another run there
            require(
                names_folder or not RunFolder(Path(named)).is_a_run,
                f"{file} lies in one run and names another, {named}. Say which with --trainer.default_root_dir",
            )
            if not (resumes or names_folder):
                return str(file)
        return yaml.safe_dump(moved)

    return [contents(Path(arg)) if before in CONFIG_FLAGS else arg for before, arg in pairwise(["", *args])]


def _has_lain_in(run: RunFolder, folder: str) -> bool:
    for checkpoint in reversed(run.saved("checkpoints").values()):
        with suppress(Damaged):
            if read_metadata(checkpoint)["config"]["trainer"]["default_root_dir"] == folder:
                return True
    return False


def _split_callback_flags(args: list[str]) -> tuple[list[str], list[tuple[str, str, str, str]]]:
    """Take out flags that name a callback by its class, which jsonargparse cannot reach."""
    others, flags, remaining = [], [], iter(args)
    for arg in remaining:
        if found := re.fullmatch(r"(--trainer\.callbacks\.([A-Z]\w*)\.([\w.]+))(?:=(.*))?", arg, re.DOTALL):
            flags.append((found[1], found[2], found[3], next(remaining, "") if found[4] is None else found[4]))
        else:
            others.append(arg)
    return others, flags
