"""Keeps some of the policy's responses for reading, in samples/ and in TensorBoard."""

import json
import re
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning._errors import require
from crt_lightning._files import write_text
from crt_lightning.callbacks._upkeep._base import Upkeep, is_due
from crt_lightning.rollouts import Rollouts


class Samples(Upkeep):
    """Sample responses. The first and the last step are always among them.

    Args:
        every_n_steps: Keep responses this often. null keeps none.
        problems: Problems whose whole group is kept. TensorBoard shows each one's shortest and longest response.
    """

    def __init__(self, every_n_steps: int | None = 5, problems: int = 4) -> None:
        require(every_n_steps is None or every_n_steps >= 1, "samples.every_n_steps must be at least 1, or null")
        require(problems >= 1, "samples.problems must be at least 1")
        self._every_n_steps, self._problems = every_n_steps, problems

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
        if not (is_due(step, self._every_n_steps) or (at_an_end and self._every_n_steps)):
            return
        groups = [_rows(batch, index, step) for index in range(min(self._problems, len(batch.problems)))]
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
        for response, reward in zip(batch.responses[index], batch.rewards[index].tolist(), strict=True)
    ]


def _markdown(group: list[dict[str, Any]]) -> str:
    ordered = sorted(group, key=lambda row: row["length"])
    parts = ["**Question and gold answer**", _verbatim(f"{group[0]['question']}\n\n{group[0]['answer']}")]
    for title, row in (("Shortest", ordered[0]), ("Longest", ordered[-1])):
        cut = ", cut off" if row["truncated"] else ""
        parts.append(f"**{title}**: {row['length']} tokens{cut}, {row['verdict'].replace('_', ' ')}")
        parts.append(_verbatim(row["response"]))
    return "\n\n".join(parts)


def _verbatim(text: str) -> str:
    """A fence longer than any run of backticks inside keeps a model's Markdown and HTML as text."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=2) + 3)
    return f"{fence}\n{text}\n{fence}"
