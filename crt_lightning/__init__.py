"""Make a reasoning model answer in fewer tokens without losing accuracy, by Constraint-Rectified Training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from crt_lightning.base.errors import CRTError
from crt_lightning.results.measures import aes

if TYPE_CHECKING:
    from crt_lightning.compare.selection import Choice, select
    from crt_lightning.data.datamodule import ProblemDataModule
    from crt_lightning.evaluation.evaluate import Evaluation, evaluate
    from crt_lightning.exporting.export import Exported, export
    from crt_lightning.module import GRPOModule
    from crt_lightning.reporting.build import Report, report
    from crt_lightning.shortening.job import Shortened, shorten
    from crt_lightning.training.check import CheckResult
    from crt_lightning.training.configured import from_config
    from crt_lightning.training.trainer import Trainer

__all__ = [
    "CRTError",
    "CheckResult",
    "Choice",
    "Evaluation",
    "Exported",
    "GRPOModule",
    "ProblemDataModule",
    "Report",
    "Shortened",
    "Trainer",
    "aes",
    "evaluate",
    "export",
    "from_config",
    "report",
    "select",
    "shorten",
]

# These are imported when they are first used, so that importing the package loads no torch.
_HOMES = {
    "data.datamodule": ["ProblemDataModule"],
    "evaluation.evaluate": ["Evaluation", "evaluate"],
    "reporting.build": ["Report", "report"],
    "compare.selection": ["Choice", "select"],
    "shortening.job": ["Shortened", "shorten"],
    "module": ["GRPOModule"],
    "training.check": ["CheckResult"],
    "exporting.export": ["Exported", "export"],
    "training.configured": ["from_config"],
    "training.trainer": ["Trainer"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
