"""Parses config files and flags with LightningCLI, and builds the module, the data and the callbacks."""

import inspect
from argparse import ArgumentError
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import lazy_instance
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from crt_lightning._errors import CRTError, require
from crt_lightning._run_folder import RunFolder
from crt_lightning.callbacks._upkeep.checkpoints import Checkpoints
from crt_lightning.callbacks._upkeep.export import Export
from crt_lightning.callbacks._upkeep.progress import Progress
from crt_lightning.callbacks._upkeep.samples import Samples
from crt_lightning.cli._parser_errors import explain
from crt_lightning.data import ProblemDataModule
from crt_lightning.grading import MathGrader
from crt_lightning.module import GRPOModule
from crt_lightning.sampling import TorchSampler

_SHIPPED = Path(str(files("crt_lightning"))) / "configs"
_UPKEEP = {"checkpoints": Checkpoints, "export": Export, "samples": Samples, "progress": Progress}
_PATH_KEYS = [("model", "name"), ("data", "root"), ("data", "train_files"), ("data", "val_files")]
# Lightning's other arguments are fixed by this way of training, and are refused rather than ignored.
_TRAINER_KEYS = {
    "accelerator", "devices", "num_nodes", "logger", "callbacks", "max_steps", "max_epochs", "max_time",
    "default_root_dir", "deterministic", "detect_anomaly", "profiler", "plugins", "val_check_interval",
}  # fmt: skip


class Settings(LightningCLI):
    def __init__(self, args: list[str], command: str = "fit", description: str | None = "Train a model.") -> None:
        try:
            super().__init__(
                GRPOModule,
                ProblemDataModule,
                args=_with_shipped_configs(args),
                run=False,
                seed_everything_default=0,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
                parser_kwargs={"prog": f"crt-lightning {command}", "description": description, "exit_on_error": False},
            )
        except (ArgumentError, ValueError) as error:  # ValueError wraps whatever a callback's constructor raises
            raise CRTError(explain(str(error))) from error

    def record(self, folder: RunFolder) -> dict[str, Any]:
        """Every setting as plain data, in the form of a config file that continues or repeats this run."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        settings["trainer"]["default_root_dir"] = str(folder.path)
        del settings["ckpt_path"]
        for group, key in _PATH_KEYS:
            settings[group][key] = _absolute(settings[group][key])
        return settings

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(GRPOModule, "model")
        parser.add_class_arguments(ProblemDataModule, "data")
        fixed = set(inspect.signature(Trainer).parameters) - _TRAINER_KEYS
        parser.add_class_arguments(Trainer, "trainer", skip={*fixed}, instantiate=False, sub_configs=True)
        parser.set_defaults(
            {
                "trainer.devices": 1,
                "model.sampler": lazy_instance(TorchSampler),
                "model.grader": lazy_instance(MathGrader),
            }
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, callback in _UPKEEP.items():
            parser.add_class_arguments(callback, key)
        parser.add_argument(
            "--ckpt_path", type=str | None, help="Resume from this checkpoint, or from the run's `last`."
        )

    def before_instantiate_classes(self) -> None:
        if not self.config.trainer.callbacks:
            crt = self.parser.parse_path(_SHIPPED / "methods" / "crt.yaml", defaults=False, _skip_validation=True)
            self.config.trainer.callbacks = crt.trainer.callbacks

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """The trainer waits until the run's folder and checkpoint are known."""


def _absolute(name: Any) -> Any:
    """So that the run can be resumed and evaluated from any folder."""
    if isinstance(name, list):
        return [_absolute(each) for each in name]
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _with_shipped_configs(args: list[str]) -> list[str]:
    """Let `--config demo` and `--config methods/crt` name the shipped files from any folder."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    return [
        _find_config(arg) if index and args[index - 1] in ("--config", "-c") else arg for index, arg in enumerate(args)
    ]


def _find_config(name: str) -> str:
    if Path(name).exists() and not Path(name).is_dir():
        return _checked(Path(name))
    shipped = {str(path.relative_to(_SHIPPED).with_suffix("")): path for path in sorted(_SHIPPED.rglob("*.yaml"))}
    if found := shipped.get(name.removeprefix("configs/").removesuffix(".yaml")):
        return str(found)
    raise CRTError(f"--config: there is no file {name}. The shipped configs are {', '.join(shipped)}")


def _checked(path: Path) -> str:
    """jsonargparse would report a broken file without naming it."""
    if path.is_file():  # a pipe can be read only once
        try:
            with path.open(encoding="utf-8-sig") as file:
                contents = yaml.safe_load(file)
        except UnicodeDecodeError as error:
            raise CRTError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except (OSError, yaml.YAMLError) as error:
            raise CRTError(f"--config: {explain(str(error))}") from error
        require(isinstance(contents, dict), f"{path} holds no settings: expected keys such as model, data and trainer")
    return str(path)
