"""Parses config files and flags with LightningCLI, and builds the module, the data and the callbacks."""

import pkgutil
import re
from argparse import ArgumentError
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace, get_loader, lazy_instance
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from crt_lightning.base.arguments import class_path
from crt_lightning.base.console import quieten_libraries
from crt_lightning.base.errors import CRTError, require
from crt_lightning.callbacks.crt import missing_from_method
from crt_lightning.cli.errors import explain
from crt_lightning.cli.help import training_flags
from crt_lightning.data import ProblemDataModule
from crt_lightning.grading import MathGrader
from crt_lightning.module import GRPOModule
from crt_lightning.run.checkpoint import Damaged, read_metadata
from crt_lightning.run.config import NOT_IN_CONFIG, with_shipped_configs
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.moving import relocated
from crt_lightning.run.trust import require_trusted
from crt_lightning.sampling import TorchSampler
from crt_lightning.training.trainer import UPKEEP, Trainer, as_list

_CONFIG_FLAGS = ("-c", *("--config"[:end] for end in range(4, 9)))  # the parser takes abbreviations


class Settings(LightningCLI):
    trainer: Trainer

    def __init__(self, args: list[str], command: str = "fit") -> None:
        quieten_libraries()
        args = with_shipped_configs(args, *_CONFIG_FLAGS)
        _require_trusted_runs(args)
        args, self._callback_flags = _split_callback_flags(_with_moved_runs(args))
        try:
            super().__init__(
                GRPOModule,
                ProblemDataModule,
                args=args,
                run=False,
                seed_everything_default=0,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs={"prog": f"crt-lightning {command}", "exit_on_error": False},
            )
        except (ArgumentError, ValueError) as error:  # ValueError wraps whatever a callback's constructor raises
            raise CRTError(explain(str(error), [flag.name for flag in training_flags()])) from error

    @property
    def resuming(self) -> dict[str, Any]:
        """These are for one command, and stay out of the run's config."""
        return {"ckpt_path": self.config.ckpt_path, "regrade": self.config.regrade}

    def plain(self) -> dict[str, Any]:
        """Every setting as a config file would give it."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        del settings["ckpt_path"], settings["regrade"], settings["trust_run"]
        return settings

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = dict(vars(self.config_init.trainer))
        callbacks = [*as_list(given.pop("callbacks")), *(self.config_init[key] for key in UPKEEP)]
        return Trainer(**given, callbacks=callbacks, config=self.plain())

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(GRPOModule, "model")
        parser.add_class_arguments(ProblemDataModule, "data")
        parser.add_class_arguments(Trainer, "trainer", skip={*NOT_IN_CONFIG}, instantiate=False, sub_configs=True)
        parser.set_defaults({"model.sampler": lazy_instance(TorchSampler), "model.grader": lazy_instance(MathGrader)})

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, callback in UPKEEP.items():
            parser.add_class_arguments(callback, key)
        parser.add_argument("--ckpt_path", type=str | None)
        for flag in ("--regrade", "--trust_run"):
            parser.add_argument(flag, type=bool, nargs="?", const=True, default=False)

    def before_instantiate_classes(self) -> None:
        given = as_list(self.config.trainer.callbacks)
        missing = missing_from_method(pkgutil.resolve_name(entry.class_path) for entry in given)
        if missing:  # they are added here, and not by the Trainer, so that flags can reach them
            self.config.trainer.callbacks = [*(Namespace(class_path=class_path(kind)) for kind in missing), *given]
        for flag, name, argument, value in self._callback_flags:
            callbacks = self.config.trainer.callbacks
            by_name = {entry.class_path.rpartition(".")[2]: entry for entry in as_list(callbacks)}
            require(name in by_name, f"{flag}: the method has no {name}. It has {', '.join(by_name)}")
            by_name[name][f"init_args.{argument}"] = get_loader("yaml")(value)
        if missing or self._callback_flags:
            self.config = self.parser.parse_object(self.config)


def _require_trusted_runs(args: list[str]) -> None:
    """Parsing a config imports its classes, so this comes first. Only the command line can give the trust."""
    following = pairwise([*args, ""])
    if any(arg == "--trust_run=true" or (arg == "--trust_run" and after != "false") for arg, after in following):
        return
    for file in (Path(arg).absolute() for before, arg in pairwise(args) if before in _CONFIG_FLAGS):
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

    return [contents(Path(arg)) if before in _CONFIG_FLAGS else arg for before, arg in pairwise(["", *args])]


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
