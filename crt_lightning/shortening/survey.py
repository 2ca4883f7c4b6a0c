"""Measures the original model before any training: how it answers, how well and how fast, and the free settings."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from crt_lightning.compare.gate import DEFAULT_MAX_TOKENS
from crt_lightning.core.condition import Condition
from crt_lightning.evaluation.source import Subject
from crt_lightning.evaluation.tasks import HELD_OUT
from crt_lightning.grading import Attempt
from crt_lightning.grading.interface import attempt_at
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.settings.run import RunSettings
from crt_lightning.shortening.asking import asking
from crt_lightning.shortening.request import Request
from crt_lightning.shortening.rows import Rows

PROBED, SAMPLES = 16, 2
FIRST_CAP, CAP_GROWTH = 256, 4
_MOST_CUT_OFF = 0.15


@dataclass(frozen=True)
class Probe:
    """One response to each of a few questions, under a `cap`. `finished` are those that it did not cut off."""

    cap: int
    seconds: float
    finished: list[Attempt]
    has_reasoning: bool

    @property
    def mostly_ends(self) -> bool:
        return 1 - len(self.finished) / PROBED <= _MOST_CUT_OFF


@dataclass(frozen=True)
class FreeSetting:
    """`stored` is its condition's stored form. `change` and `saving` are against the base, as fractions."""

    stored: dict[str, Any]
    change: float
    saving: float

    @property
    def condition(self) -> Condition:
        return Condition.from_stored(self.stored)


@dataclass(frozen=True)
class Survey:
    """The base on `questions` rows. `variance` is that of being right, among the responses to one question.

    `beyond_answer` is the mean tokens that are not the answer, and `usual_cap` fits nearly every useful response.
    `seconds_a_response` includes its share of any vote.
    """

    questions: int
    accuracy: float
    variance: float
    length: float
    beyond_answer: float
    cut_off: float
    unanswered: float
    no_majority: float
    cap: int
    usual_cap: int
    seconds_a_response: float
    free: list[FreeSetting] = field(default_factory=list)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Survey":
        return replace(cls(**stored), free=[FreeSetting(**each) for each in stored["free"]])


def highest_cap(request: Request, settings: RunSettings, rows: Rows) -> int:
    """Production's, or what the context leaves."""
    room = (request.source.context_length or math.inf) - rows.longest_prompt
    return int(min(room, settings.model.serving.max_tokens or DEFAULT_MAX_TOKENS))


def probe(request: Request, settings: RunSettings, rows: Rows, out: Path, cap: int) -> Probe:
    """Nothing is graded, since the grader is yet to be chosen."""
    asked, problems = zip(*rows.survey[:PROBED], strict=True)
    with asking(request, settings, asked, out, samples=1, cap=cap, cache=False) as session:
        began = time.monotonic()
        session.evaluator.draw_ungraded(session.base, *session.tasks)
        seconds = time.monotonic() - began
    drawn = list(session.base.folder.benchmark(HELD_OUT).responses())
    finished = [attempt_at(problems[row.question], row.reply.text) for row in drawn if not row.reply.truncated]
    return Probe(cap, seconds, finished, any(row.reply.reasoning_tokens for row in drawn))


def survey(request: Request, settings: RunSettings, rows: Rows, out: Path, questions: int, cap: int) -> Survey:
    """The sample cache is left out, so that the time is that of sampling."""
    asked = [row for row, _ in rows.survey[:questions]]
    with asking(request, settings, asked, out, SAMPLES, cap, cache=False) as session:
        began = time.monotonic()
        session.scores()
        seconds = time.monotonic() - began
        session.scores_of(free := session.free_baselines())
        base, (task,) = _outcomes(session.base), session.tasks
        answers = (
            settings.model.grader.extract(attempt_at(task.problems[row.question], row.reply.text)) or ""
            for row in base.folder.responses()
        )
        answer_length = fmean(len(request.source.tokenizer.tokenize(each)) for each in answers)
    return Survey(
        questions=len(base.correct),
        accuracy=float(base.correct.mean()),
        variance=float(base.correct.var(1, ddof=1).mean()),
        length=float(base.lengths.mean()),
        beyond_answer=float(base.lengths.mean() - answer_length),
        cut_off=float(base.truncated.mean()),
        unanswered=float((base.unanswered & ~base.truncated).mean()),
        no_majority=fmean(bool(row.has_no_majority) for row in base.folder.questions),
        cap=cap,
        usual_cap=min(usual_cap(base.lengths.ravel(), base.correct.ravel()), cap),
        seconds_a_response=seconds / base.correct.size,
        free=[_against(base, each) for each in free],
    )


def usual_cap(lengths: Sequence[float] | np.ndarray, correct: Sequence[bool] | np.ndarray) -> int:
    """A cap that cut off the reference's right responses would lower the guard's floor."""
    longest_right = np.max(lengths, where=np.asarray(correct), initial=0)
    return 16 * math.ceil(max(1.5 * longest_right, 1.25 * np.quantile(lengths, 0.95)) / 16)


def _outcomes(subject: Subject) -> Outcomes:
    return Outcomes.load(subject.folder.benchmark(HELD_OUT))


def _against(base: Outcomes, subject: Subject) -> FreeSetting:
    own = _outcomes(subject)
    change, saving = own.correct.mean() - base.correct.mean(), 1 - own.lengths.mean() / base.lengths.mean()
    return FreeSetting(subject.condition.to_stored(), float(change), float(saving))
