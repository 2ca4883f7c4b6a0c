"""Writes the settings, the metrics and some responses to the run's folder, TensorBoard and any other logger."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning.base.console import say, warn
from crt_lightning.base.files import append, as_lines, write_text
from crt_lightning.base.markdown import verbatim
from crt_lightning.base.ranks import on_first_rank, require_every_rank
from crt_lightning.callbacks.reward import Page, RewardCallback
from crt_lightning.callbacks.upkeep import Upkeep, is_due
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.job import Job
from crt_lightning.settings.fields import built_from
from crt_lightning.settings.run import SampleSettings


class ConfigRecord(Upkeep):
    """Keeps the settings in config.yaml and in each checkpoint."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if resumption := self.job.resumption:
            say("\n  ".join([f"Resuming after step {resumption.step}", *resumption.changes]))
            if resumption.in_place and trainer.is_global_zero:
                self.run.set_aside_after(resumption.step)

    @rank_zero_only
    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self.job.config.write()
        trainer.datamodule.record_split(self.run.held_out)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["config"] = self.job.config.settings


class MetricsLog(Upkeep):
    """Writes each step's metrics to metrics.jsonl and to every logger."""

    _unwritten: tuple[int, dict[str, float]] = 0, {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drop_steps_after(trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Rollouts, *_: Any) -> None:
        self._unwritten = trainer.global_step + 1, batch.metrics

    def complete(self, trainer: Trainer) -> None:
        """Write the last step's metrics, if an error came between its update and this callback."""
        step, metrics = self._unwritten
        if step == trainer.global_step:
            self._unwritten = 0, {}
            self._write(trainer, metrics)

    # A run that resumes with no step left gets no on_train_start.
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._drop_steps_after(trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        # This follows the user's callbacks. If one has read batch.reference on a single rank, it shows here.
        require_every_rank()
        self._unwritten = trainer.global_step, batch.metrics
        self.complete(trainer)

    @rank_zero_only
    def _write(self, trainer: Trainer, given: dict[str, float]) -> None:
        metrics = {name: value if type(value) is int else float(value) for name, value in sorted(given.items())}
        metrics = self.job.measure.keyed(metrics)
        append(self.run.metrics, [{"step": trainer.global_step} | metrics])
        _log(trainer, metrics)

    @rank_zero_only
    def add_to_last_step(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        metrics = self.job.measure.keyed(metrics)
        *earlier, last = self._rows() or [{"step": trainer.global_step}]
        self._rewrite([*earlier, last | metrics])
        _log(trainer, metrics)

    def last_step_has(self, name: str) -> bool:
        return on_first_rank(lambda: any(self.job.measure.key(name) in row for row in self._rows()[-1:]))

    @rank_zero_only
    def _drop_steps_after(self, step: int) -> None:
        """Steps after the checkpoint will run again. A crash may also have left half a line at the end."""
        if self.run.metrics.exists():
            self._rewrite([row for row in self._rows() if row["step"] <= step])

    def _rows(self) -> list[dict[str, Any]]:
        """Training does not depend on them, so a damaged line is no reason to refuse a resume."""
        rows, contents = [], self.run.metrics.read_bytes() if self.run.metrics.exists() else b""
        for number, line in enumerate(contents.split(b"\n")[:-1], 1):
            try:
                row = json.loads(line)
                rows.append(row | {"step": int(row["step"])})
            except (ValueError, LookupError, TypeError):
                warn(f"line {number} of {self.run.metrics} is damaged, and is left out")
        return rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        write_text(self.run.metrics, as_lines(rows))


def _log(trainer: Trainer, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)
        logger.save()


class Dashboard(TensorBoardLogger):
    """TensorBoard's logger, with a page of CRT charts. `first_step` hides what was logged from that step on."""

    def __init__(self, folder: Path, first_step: int = 1, page: Page | None = None) -> None:
        purge_step = first_step if first_step > 1 else None
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=purge_step)
        self._page = page or {}
        self._names: set[str] = set()

    @classmethod
    def of(cls, job: Job, method: RewardCallback) -> "Dashboard":
        page = {
            section: {title: [*map(job.measure.key, tags)] for title, tags in charts.items()}
            for section, charts in method.charts(job.measure).items()
        }
        return cls(job.folder.path, job.resumption.step + 1 if job.resumption else 1, page)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # A later phase may log what an earlier one did not, and TensorBoard shows the last layout.
        if not self._names.issuperset(metrics):
            earlier = _layout(self._page, self._names)
            self._names.update(metrics)
            if (layout := _layout(self._page, self._names)) != earlier:
                self.experiment.add_custom_scalars(layout)
        super().log_metrics(metrics, step)

    @rank_zero_only
    def save(self) -> None:
        """Flush, where the base class would write an empty hparams.yaml."""
        self.experiment.flush()


def _layout(page: Page, names: Collection[str]) -> dict[str, Any]:
    """Only the charts that these metrics fill."""
    layout: dict[str, Any] = {}
    for section, charts in page.items():
        for title, tags in charts.items():
            if any(re.fullmatch(tag, name) for tag in tags for name in names):
                layout.setdefault(section, {})[title] = ["Multiline", [f"^{tag}$" for tag in tags]]
    return layout


class Samples(Upkeep):
    """Sample responses, of the first and the last step too. TensorBoard shows each problem's shortest and longest."""

    @built_from(SampleSettings)
    def __init__(self, settings: SampleSettings) -> None:
        self.settings = settings

    @rank_zero_only
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for step, path in self.run.saved("samples").items():
            if step > trainer.global_step:
                path.unlink()

    @rank_zero_only
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        step = trainer.global_step
        at_an_end = step in (1, trainer.estimated_stepping_batches)
        if not (is_due(step, self.settings.every_n_steps) or (at_an_end and self.settings.every_n_steps)):
            return
        groups = [_rows(batch, index, step) for index in range(min(self.settings.problems, len(batch.problems)))]
        write_text(self.run.samples(step), "".join(json.dumps(row) + "\n" for group in groups for row in group))
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_text("crt/samples", "\n\n---\n\n".join(map(_markdown, groups)), step)


def _rows(batch: Rollouts, index: int, step: int) -> list[dict[str, Any]]:
    """The columns are those that `grade` reads."""
    assert batch.rewards is not None
    problem = batch.problems[index]
    return [
        {
            "step": step,
            "source": problem.source,
            "question": problem.question,
            "prompt": problem.prompt,
            "answer": problem.gold,
            "response": response.text,
            "verdict": response.verdict.value,
            "length": len(response.token_ids),
            "truncated": response.truncated,
            "reward": reward,
        }
        | ({"transcript": response.transcript.in_words()} if response.transcript else {})
        for response, reward in zip(batch.responses[index], batch.rewards[index].tolist(), strict=True)
    ]


def _markdown(group: list[dict[str, Any]]) -> str:
    ordered = sorted(group, key=lambda row: row["length"])
    parts = ["**Question and gold answer**", verbatim(f"{group[0]['question']}\n\n{group[0]['answer']}")]
    for title, row in (("Shortest", ordered[0]), ("Longest", ordered[-1])):
        cut = ", cut off" if row["truncated"] else ""
        parts.append(f"**{title}**: {row['length']} tokens{cut}, {row['verdict'].replace('_', ' ')}")
        parts.append(verbatim(row.get("transcript", row["response"])))
    return "\n\n".join(parts)
