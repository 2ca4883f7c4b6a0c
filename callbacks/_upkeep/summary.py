"""Scores the held-out problems before and after training."""

import json
from statistics import fmean
from typing import Any

from lightning import LightningModule, Trainer

from crt_lightning._console import say
from crt_lightning._files import write_text
from crt_lightning._ranks import on_first_rank
from crt_lightning.callbacks._lookup import attached
from crt_lightning.callbacks._stage_switch import StageSwitch
from crt_lightning.callbacks._upkeep._base import Upkeep
from crt_lightning.evaluation._comparison import Scores, compare, per_problem
from crt_lightning.rollouts import Problem

_FORMAT_VERSION = 1


class Summary(Upkeep):
    """The closing before-and-after, and summary.json."""

    def __init__(self) -> None:
        self.before: Scores | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and _held_out(trainer):
            self.before = self._score(trainer)
            accuracy, length = fmean(self.before["accuracy"]), fmean(self.before["length"])
            say(f"Held out, before training: accuracy {accuracy:.1%}, length {length:.1f}")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        switch = next(iter(attached(trainer, StageSwitch)), None)
        summary = {
            "format_version": _FORMAT_VERSION,
            "steps": trainer.global_step,
            "switched_after": switch and switch.switched_after,
            "switch_forced": bool(switch and switch.forced),
            "export": str(self.run.export(trainer.global_step).relative_to(self.run.path)),
            "problems": len(_held_out(trainer)),
            "samples": self.module._val_samples,
        }
        if self.before is None:
            summary |= {"before": None, "after": None, "change": None}
        else:
            summary |= compare(self.before, self._score(trainer))
            say(_table(summary))
        on_first_rank(lambda: write_text(self.run.summary, json.dumps(summary, indent=2) + "\n"))
        say(f"The trained model is in {self.run.export(trainer.global_step)}")

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before = state_dict["before"]

    def _score(self, trainer: Trainer) -> Scores:
        rollouts = self.module.roll_out(_held_out(trainer))
        return per_problem(rollouts.correct.numpy(), rollouts.lengths.numpy(), rollouts.truncated.numpy())


def _held_out(trainer: Any) -> list[Problem]:
    return trainer.datamodule.held_out


def _table(summary: dict[str, Any]) -> str:
    def cell(row: dict[str, Any], name: str, form: str, unit: str, scale: int) -> str:
        if row[f"{name}_interval"] is None:
            return f"{scale * row[name]:{form}}{unit}".ljust(30)
        value, low, high = (scale * number for number in (row[name], *row[f"{name}_interval"]))
        return f"{value:{form}}{unit} [{low:{form}}, {high:{form}}]".ljust(30)

    lines = [
        f"\nHeld out: {summary['problems']} problems, {summary['samples']} responses each, with 95% intervals",
        f"{'':8}{'accuracy':30}{'length in tokens':30}cut off",
    ]
    for name in ("before", "after"):
        row = summary[name]
        cells = cell(row, "accuracy", ".1f", "%", 100) + cell(row, "length", ".1f", "", 1)
        lines.append(f"{name:8}{cells}{row['truncated']:.0%}")
    change = summary["change"]
    cells = cell(change, "accuracy", "+.1f", " points", 100) + cell(change, "length", "+.1f", "%", 100)
    return "\n".join([*lines, f"{'change':8}{cells}".rstrip(), ""])
