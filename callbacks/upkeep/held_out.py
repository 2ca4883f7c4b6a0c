"""Scores the held-out problems before training, whenever Lightning validates, and at the end."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from crt_lightning.base.console import say
from crt_lightning.base.files import write_text
from crt_lightning.base.ranks import on_first_rank, rank, world_size
from crt_lightning.callbacks.crt import StageSwitch
from crt_lightning.callbacks.crt_effort import EffortLevels
from crt_lightning.callbacks.crt_steady import AccuracyGuard
from crt_lightning.callbacks.reward import allowed_loss, attached, needed_by
from crt_lightning.callbacks.upkeep import Upkeep, is_due
from crt_lightning.callbacks.upkeep.collapse import CollapseWatch
from crt_lightning.callbacks.upkeep.logs import MetricsLog
from crt_lightning.compare.promise import (
    allowing_for_the_cap,
    harm_in_words,
    harmed_slices,
    judge_level,
    judge_promise,
    level_evidence,
    promise_in_words,
    verdict_in_words,
    worst_of,
)
from crt_lightning.core.effort import Level
from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.core.problem import Problem
from crt_lightning.data.labels import labels_of
from crt_lightning.data.units import Outline, Units
from crt_lightning.evaluation.metrics import AES, Accuracy, GzipRatio, Length, Stability, Truncated
from crt_lightning.results.measures import GAMMAS
from crt_lightning.results.statistics import Scores, compare, in_brackets, per_problem
from crt_lightning.rollouts import Rollouts
from crt_lightning.settings.decoding import decoding_in_words

_FORMAT_VERSION = 1
_SHOWN = {"accuracy": ".1%", "length": ".1f", "aes1": ".2f", "aes2": ".2f"}


class Summary(Upkeep):
    """The closing before-and-after, whether the promise was kept, and summary.json."""

    def __init__(self) -> None:
        self.before: Scores | None = None
        self.needs_regrading = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and _held_out(trainer):
            self._set_before(self.module.roll_out(_held_out(trainer)), pl_module)
        self.regrade_if_needed(trainer, pl_module)

    def regrade_if_needed(self, trainer: Trainer, module: Any) -> None:
        """Only the scores from before training are stored, so the original model draws those responses again."""
        if self.needs_regrading and self.before:
            say("Scoring the original model again, with today's grader")
            self._set_before(module.roll_out_original(_held_out(trainer)), module)
        self.needs_regrading = False

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.regrade_if_needed(trainer, pl_module)  # a run that resumes with no step left gets no on_train_start
        switch = next(iter(attached(trainer, StageSwitch)), None)
        summary: dict[str, Any] = {
            "format_version": _FORMAT_VERSION,
            "steps": trainer.global_step,
            "switched_after": switch and switch.switched_after,
            "switch_forced": bool(switch and switch.forced),
            "export": str(self.run.export(trainer.global_step).relative_to(self.run.path)),
            "problems": len(_held_out(trainer)),
            "samples": self.module.val_samples,
            "decoding": asdict(self.module.held_out_sampling),
        }
        after = self._scores_at(self.module.variants.default) if self.before else None
        if self.before and after:
            summary |= compare(self.before, after)
            summary["promise"] = allowing_for_the_cap(
                lambda before: _promise(trainer, before["accuracy"], after["accuracy"], after["units"]), self.before
            )
        else:
            summary |= {"before": None, "after": None, "change": None, "promise": _promise(trainer, [], [], [])}
        measure = self.module.measure
        if (method := next(iter(attached(trainer, EffortLevels)), None)) and self.before and after:
            summary["levels"] = {level.name: self._level(level, self.before, after) for level in method.levels}
            verdicts = {each["promise"]["verdict"] for each in summary["levels"].values()}
            summary["promise"]["verdict"] = worst_of(verdicts)
            say(_table(summary, summary["levels"], measure))
            say(measure.worded(_levels_in_words(method.levels, summary["levels"], _decoding(pl_module))))
        else:
            if after:
                say(_table(summary, {"after": summary}, measure))
            say(measure.worded(promise_in_words(summary["promise"], _decoding(pl_module))))
        if self.before and after:
            labels, epsilon = [*map(labels_of, _held_out(trainer))], allowed_loss(trainer)
            summary["harmed_slices"] = harmed_slices(self.before, after, labels, epsilon)
            if summary["harmed_slices"]:
                say(measure.worded(harm_in_words(summary["harmed_slices"], epsilon)))
        if (watch := needed_by(self, trainer, CollapseWatch)).record.collapsed_at:
            summary["collapse"] = {"step": watch.record.collapsed_at, "last_held": watch.record.last_held}
            watch.warn()
        if measure != ACCURACY:
            summary = measure.keyed(summary) | {"measure": measure}
            say(
                f"With no gold answers, that is {measure} and not accuracy. A few labels give the true change: "
                "see\n`report --disagreements`."
            )
        on_first_rank(lambda: write_text(self.run.summary, json.dumps(summary, indent=2) + "\n"))
        say(f"The trained model is in {self.run.export(trainer.global_step)}")

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before = state_dict["before"]

    def _scores_at(self, variant: str) -> Scores:
        problems = _held_out(self.module.trainer)
        scores = _scores(self.module.roll_out(self.module.variants.render(problems, variant)))
        scores["units"] = Units.of([*map(Outline.of, problems)]).units.tolist()
        return scores

    def _level(self, level: Level, before: Scores, at_default: Scores) -> dict[str, Any]:
        after = at_default if level.name == self.module.variants.default else self._scores_at(level.name)
        found = compare(before, after)
        promise = allowing_for_the_cap(lambda original: judge_level(level, [original], [after]), before)
        return {"after": found["after"], "change": found["change"], "promise": promise}

    def _set_before(self, rollouts: Rollouts, module: LightningModule) -> None:
        self.before = _scores(rollouts if module.measure == ACCURACY else rollouts.with_errors_accepted())
        accuracy, length = fmean(self.before["accuracy"]), fmean(self.before["length"])
        say(f"Held out, before training: {module.measure} {accuracy:.1%}, length {length:.1f}, at {_decoding(module)}")


def _scores(rollouts: Rollouts) -> Scores:
    return per_problem(rollouts.correct.numpy(), rollouts.lengths.numpy(), rollouts.truncated.numpy())


def _held_out(trainer: Any) -> list[Problem]:
    return trainer.datamodule.held_out


def _decoding(module: Any) -> str:
    return decoding_in_words(module.held_out_sampling.temperature, module.held_out_sampling.top_p)


def _promise(trainer: Trainer, before: Sequence[float], after: Sequence[float], units: Sequence[int]) -> dict[str, Any]:
    """Judged at the accuracy that the method may give up, and in each slice that it guards."""
    guard = next((each for each in attached(trainer, AccuracyGuard) if each.guard_by), None)
    slices, guarded = (guard.slices_of(_held_out(trainer)), guard.guarded_slices) if guard else ((), ())
    solved = np.add(after, before) > 0
    return judge_promise(np.subtract(after, before), allowed_loss(trainer), slices, guarded, solved, units)


def _levels_in_words(levels: Sequence[Level], results: dict[str, Any], decoding: str) -> str:
    lines = [f"The promises, at {decoding}:"]
    for level in levels:
        claim = results[level.name]["promise"]
        lines += [
            f"  {level.name}, to {level.promise}: {verdict_in_words(claim)}.",
            f"    {(evidence := level_evidence(claim))[0].upper()}{evidence[1:]}.",
        ]
    return "\n".join(lines)


def _table(summary: dict[str, Any], trained: dict[str, Any], measure: Measure) -> str:
    """`trained` has an `after` and a `change` under the name of each row."""

    def cell(row: dict[str, Any], name: str, form: str, unit: str, scale: int) -> str:
        value, interval = f"{scale * row[name]:{form}}{unit}", row[f"{name}_interval"]
        return f"{value} {in_brackets(interval, form, scale) if interval else ''}".ljust(29) + " "

    lines = [
        f"\nHeld out: {summary['problems']} problems, {summary['samples']} responses each, with 95% intervals",
        f"{'':8}{measure:29} {'length in tokens':30}cut off",
    ]
    for name, found in {"before": {"after": summary["before"]}, **trained}.items():
        row = found["after"]
        cells = cell(row, "accuracy", ".1f", "%", 100) + cell(row, "length", ".1f", "", 1)
        lines.append(f"{name:7} {cells}{row['truncated']:.0%}")
        if change := found.get("change"):
            cells = cell(change, "accuracy", "+.1f", " points", 100) + cell(change, "length", "+.1f", "%", 100)
            lines.append(f"{'change':8}{cells}".rstrip())
    return "\n".join([*lines, ""])


class Validation(Callback):
    """The base is the summary's score from before training. With no `log`, nothing is written."""

    def __init__(self, summary: Summary, log: MetricsLog | None) -> None:
        self._summary, self._log = summary, log

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Rollouts, *_: Any) -> None:
        self._summary.regrade_if_needed(trainer, pl_module)
        batch.metrics |= _measure(batch, self._summary.before, pl_module.device)
        if self._log:
            self._log.add_to_last_step(trainer, batch.metrics)
            found = {name: batch.metrics[f"val/{name}"] for name in _SHOWN if f"val/{name}" in batch.metrics}
            figures = "  ".join(
                f"{cast(Any, pl_module).measure.worded(name)} {value:{_SHOWN[name]}}" for name, value in found.items()
            )
            say(f"Held out: {figures}  at {_decoding(pl_module)}")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """A checkpoint comes before its step's validation, which Lightning then skips on resuming."""
        was_due = (
            trainer.global_step
            and trainer.limit_val_batches
            and is_due(trainer.global_step, trainer.val_check_interval)
        )
        if was_due and self._log and not self._log.last_step_has("val/accuracy"):
            problems = pl_module.variants.render(trainer.datamodule.held_out, pl_module.variants.default)
            self.on_validation_batch_start(trainer, pl_module, pl_module.roll_out(problems))


def _measure(batch: Rollouts, base: Scores | None, device: torch.device) -> dict[str, float]:
    # Every rank holds the whole batch, and torchmetrics adds up what the ranks give it.
    share = slice(rank(), None, world_size())
    correct, lengths = batch.correct[share], batch.lengths[share]
    texts = [[response.text for response in group] for group in batch.responses[share]]
    inputs: dict[str, tuple[Any, ...]] = {
        "accuracy": (Accuracy(), correct),
        "length": (Length(), lengths),
        "truncated": (Truncated(), batch.truncated[share]),
        "gzip": (GzipRatio(), texts, correct),
    }
    if base:
        paired = (correct, lengths, *torch.tensor([base["accuracy"], base["length"]], dtype=torch.float64)[:, share])
        inputs |= {name: (AES(gamma), *paired) for name, gamma in GAMMAS.items()} | {
            "stability": (Stability(), *paired)
        }
    values: dict[str, torch.Tensor] = {}
    for name, (metric, *arguments) in inputs.items():
        metric.to(device).update(*arguments)
        result = metric.compute()
        values |= result if isinstance(result, dict) else {name: result}
    return {f"val/{name}": float(value) for name, value in values.items() if math.isfinite(value)}
