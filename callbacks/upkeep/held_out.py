"""Scores the held-out problems before training, whenever Lightning validates, and at the end."""

import json
import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer

from crt_lightning.base.console import say
from crt_lightning.base.files import write_text
from crt_lightning.base.ranks import on_first_rank, rank, world_size
from crt_lightning.callbacks.crt import StageSwitch
from crt_lightning.callbacks.crt_steady import AccuracyGuard
from crt_lightning.callbacks.reward import Promise, attached, needed_by, reward_callback
from crt_lightning.callbacks.upkeep import Upkeep, is_due
from crt_lightning.callbacks.upkeep.collapse import CollapseWatch
from crt_lightning.callbacks.upkeep.logs import MetricsLog
from crt_lightning.compare.promise import (
    allowing_for_the_cap,
    harm_in_words,
    harmed_slices,
    judge_promise,
    promise_in_words,
    worst_of,
)
from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import Measure
from crt_lightning.core.problem import Problem
from crt_lightning.data.labels import labels_of
from crt_lightning.data.units import Outline, Units
from crt_lightning.evaluation.metrics import AES, Accuracy, GzipRatio, Length, Stability, Truncated
from crt_lightning.results.measures import GAMMAS
from crt_lightning.results.statistics import Scores, compare, in_brackets, per_problem
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.job import job_of

_FORMAT_VERSION = 1
_SHOWN = {"accuracy": ".1%", "length": ".1f", "aes1": ".2f", "aes2": ".2f"}


class Summary(Upkeep):
    """The closing before-and-after, whether the promise was kept, and summary.json."""

    def __init__(self) -> None:
        self.before: Scores | None = None
        self._is_regraded = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_regraded = False
        if trainer.global_step == 0 and _held_out(trainer):
            self._set_before(trainer, again=False)
        self.regrade_if_needed(trainer)

    def regrade_if_needed(self, trainer: Trainer) -> None:
        """Only the scores from before training are stored, so the original model draws those responses again."""
        if job_of(trainer).regrade and self.before and not self._is_regraded:
            say("Scoring the original model again, with today's grader")
            self._set_before(trainer, again=True)
        self._is_regraded = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.regrade_if_needed(trainer)  # a run that resumes with no step left gets no on_train_start
        switch, model = next(iter(attached(trainer, StageSwitch)), None), self.job.settings.model
        summary: dict[str, Any] = {
            "format_version": _FORMAT_VERSION,
            "steps": trainer.global_step,
            "switched_after": switch and switch.switched_after,
            "switch_forced": bool(switch and switch.forced),
            "export": str(self.run.export(trainer.global_step).relative_to(self.run.path)),
            "problems": len(_held_out(trainer)),
            "samples": model.val_samples,
            "decoding": model.served_decoding.stated(),
        }
        if self.before:
            summary |= self._outcome(trainer, self.before, summary)
        else:
            summary |= {"before": None, "after": None, "change": None, "promise": _promise(trainer, [], [], [])}
            say(self._promise_in_words(trainer, summary["promise"]))
        if (watch := needed_by(self, trainer, CollapseWatch)).record.collapsed_at:
            summary["collapse"] = {"step": watch.record.collapsed_at, "last_held": watch.record.last_held}
            watch.warn()
        if not (measure := self.job.measure).has_gold:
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

    def _outcome(self, trainer: Trainer, before: Scores, sizes: dict[str, Any]) -> dict[str, Any]:
        """Scores the trained model, and says what became of it."""
        job, problems, model = self.job, _held_out(trainer), self.job.settings.model
        units = Units.of([*map(Outline.of, problems)]).units.tolist()

        @cache
        def scores_under(condition: Condition) -> Scores:
            scores = _scores(self.module.collector.held_out_batch(condition))
            scores["units"] = units
            return scores

        after = scores_under(job.regimen.default)
        found = compare(before, after)
        # A response that production's own cap cuts off is lost there too, so only a lower cap leaves any doubt.
        floor: Scores = before | {"truncated": [0.0] * len(problems)} if model.has_productions_cap else before
        found["promise"] = allowing_for_the_cap(
            lambda original: _promise(trainer, original["accuracy"], after["accuracy"], units), floor
        )
        if promises := reward_callback(trainer).own_promises(floor, scores_under, job.measure):
            found["levels"] = {name: _as_stored(before, each) for name, each in promises.items()}
            found["promise"]["verdict"] = worst_of({each.claim["verdict"] for each in promises.values()})
            lines = (f"  {name}, {each.words}" for name, each in promises.items())
            words = "\n".join([f"The promises, at {model.served_decoding}:", *lines])
        else:
            words = self._promise_in_words(trainer, found["promise"])
        say(_table(sizes | found, found.get("levels") or {"after": found}, job.measure))
        say(words)
        found["harmed_slices"] = harmed_slices(before, after, [*map(labels_of, problems)], job.max_loss)
        if found["harmed_slices"]:
            say(harm_in_words(found["harmed_slices"], job.max_loss, job.measure))
        return found

    def _promise_in_words(self, trainer: Any, promise: dict[str, Any]) -> str:
        decoding = str(self.job.settings.model.served_decoding)
        return promise_in_words(promise, decoding, self.job.measure, trainer.datamodule.held_out_limit)

    def _set_before(self, trainer: Any, again: bool) -> None:
        job, self.before = job_of(trainer), _scores(trainer.lightning_module.collector.original_held_out_batch(again))
        accuracy, length = fmean(self.before["accuracy"]), fmean(self.before["length"])
        decoding = job.settings.model.served_decoding
        say(f"Held out, before training: {job.measure} {accuracy:.1%}, length {length:.1f}, at {decoding}")


def _scores(rollouts: Rollouts) -> Scores:
    return per_problem(rollouts.correct.numpy(), rollouts.lengths.numpy(), rollouts.truncated.numpy())


def _held_out(trainer: Any) -> list[Problem]:
    return trainer.datamodule.held_out


def _promise(trainer: Trainer, before: Sequence[float], after: Sequence[float], units: Sequence[int]) -> dict[str, Any]:
    """Judged at the accuracy that the method may give up, and in each slice that it guards."""
    guard = next((each for each in attached(trainer, AccuracyGuard) if each.guard_by), None)
    slices, guarded = (guard.slices_of(_held_out(trainer)), guard.guarded_slices) if guard else ((), ())
    solved = np.add(after, before) > 0
    return judge_promise(np.subtract(after, before), job_of(trainer).max_loss, slices, guarded, solved, units)


def _as_stored(before: Scores, promise: Promise) -> dict[str, Any]:
    found = compare(before, promise.after)
    return {"after": found["after"], "change": found["change"], "promise": promise.claim}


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


class Validation(Upkeep):
    """The base is the summary's score from before training. With no `log`, nothing is written."""

    def __init__(self, summary: Summary, log: MetricsLog | None) -> None:
        self._summary, self._log = summary, log

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Rollouts, *_: Any) -> None:
        self._score(trainer, batch)
        pl_module.log_dict(self.job.measure.keyed(batch.metrics), logger=False, batch_size=1, sync_dist=True)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        """A checkpoint comes before its step's validation, which Lightning then skips on resuming."""
        was_due = (
            trainer.global_step
            and trainer.limit_val_batches
            and is_due(trainer.global_step, trainer.val_check_interval)
        )
        if was_due and self._log and not self._log.last_step_has("val/accuracy"):
            self._score(trainer, self.module.collector.held_out_batch(self.job.regimen.default))

    def _score(self, trainer: Trainer, batch: Rollouts) -> None:
        self._summary.regrade_if_needed(trainer)
        batch.metrics.update(_measure(batch, self._summary.before, self.module.device))
        if self._log:
            self._log.add_to_last_step(trainer, batch.metrics)
            figures = "  ".join(
                f"{self.job.measure if name == 'accuracy' else name} {batch.metrics[f'val/{name}']:{form}}"
                for name, form in _SHOWN.items()
                if f"val/{name}" in batch.metrics
            )
            say(f"Held out: {figures}  at {self.job.settings.model.served_decoding}")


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
