"""Measures the original model before any training: how it answers, how well and how fast, and the free settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.base.files import remove_folder
from crt_lightning.compare.gate import DEFAULT_MAX_TOKENS
from crt_lightning.core.usage import Cost
from crt_lightning.evaluation.evaluate import Session
from crt_lightning.evaluation.source import Subject
from crt_lightning.grading import Attempt
from crt_lightning.grading.by_source import comparing_graders
from crt_lightning.grading.interface import attempt_at
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.settings.run import RunSettings
from crt_lightning.shortening import budget
from crt_lightning.shortening.asking import asking
from crt_lightning.shortening.findings import SAMPLES, FreeSetting, Survey
from crt_lightning.shortening.request import Request
from crt_lightning.shortening.rows import Rows

_BENCHMARK = "survey"
_PROBED, _FIRST_CAP, _CAP_GROWTH = 16, 256, 4
_LONGEST_ANSWER = 8  # in tokens. A longer one may be shortened too
_AS_IF_SAMPLED = 0.4
_MOST_CUT_OFF = 0.3  # in a probe. The survey doubles its cap, at which few are left


@dataclass(frozen=True)
class Probe:
    """One response to each of a few questions, under a `cap`. `finished` are those that it did not cut off."""

    cap: int
    seconds: float
    seconds_a_response: float
    finished: list[Attempt]
    has_reasoning: bool

    @property
    def mostly_ends(self) -> bool:
        return 1 - len(self.finished) / _PROBED <= _MOST_CUT_OFF

    @property
    def growth(self) -> float:
        """Of the mean length with no cap, were a response as likely to end at any token. It errs on the long side."""
        return _PROBED / max(len(self.finished), 1)


@dataclass(frozen=True)
class Surveyor:
    """`spent` gives the seconds that the job has taken so far.

    `timed` has the seconds of each draw that an earlier try finished, by its folder's name, and `note` keeps another.
    """

    request: Request
    rows: Rows
    folder: Path
    spent: Callable[[], float]
    timed: Mapping[str, float]
    note: Callable[[str, float], None]

    def probe(self, settings: RunSettings) -> Probe:
        """The cap grows until most responses end, for as long as the time could be enough."""
        highest, cap = self._highest_cap(settings), _FIRST_CAP
        while True:
            probed = self._probe_at(settings, cap := min(cap, highest))
            pace, growth = (probed.seconds_a_response, probed.seconds), min(probed.growth, highest / cap)
            budget.require_time_to_survey(self.request.seconds, self.spent(), *pace, probed.has_reasoning, growth)
            if probed.mostly_ends or cap == highest:
                return probed
            cap *= _CAP_GROWTH

    def survey(self, settings: RunSettings, probed: Probe) -> Survey:
        """Its sample cache begins empty, so that the time is that of sampling. Thoughts are cut short from it."""
        grader, cap = settings.model.grader, min(2 * probed.cap, self._highest_cap(settings))
        votes = max((each.panel_size for each in comparing_graders(grader)), default=0)
        count = budget.questions_to_survey(self.request.seconds, probed.seconds_a_response, probed.has_reasoning, votes)
        asked = {_BENCHMARK: [row for row, _ in self.rows.survey[:count]]}
        out, cache = self._folder_for("results"), self._folder_for("results", "-cache")
        with asking(self.request, settings, asked, out, SAMPLES, cap, cache=str(cache)) as session:
            session.scores()
            seconds, base, (task,) = self._seconds_of("results", session), _outcomes(session.base), session.tasks
            session.scores_of(free := session.free_baselines())
        attempts = (attempt_at(task.problems[row.question], row.reply.text) for row in base.folder.responses())
        answers = (self.request.source.tokenizer.tokenize(grader.extract(each) or "") for each in attempts)
        accuracy, length = float(base.correct.mean()), float(base.lengths.mean())
        # Greedy responses have no luck of their own, but a changed model still solves other questions.
        variance = base.correct.var(1, ddof=1).mean() or _AS_IF_SAMPLED * accuracy * (1 - accuracy)
        return Survey(
            questions=len(base.correct),
            accuracy=accuracy,
            variance=float(variance),
            length=length,
            beyond_answer=length - fmean(min(len(each), _LONGEST_ANSWER) for each in answers),
            cut_off=float(base.truncated.mean()),
            unanswered=float(base.unanswered.mean()),
            no_majority=fmean(bool(row.has_no_majority) for row in base.folder.questions),
            cap=cap,
            usual_cap=min(usual_cap(base.spans.ravel(), base.correct.ravel()), cap),
            seconds_a_response=seconds / base.correct.size,
            seconds_a_batch=probed.seconds,
            seconds_taken=self.spent(),
            free=[_against(base, each, self.request.cost) for each in free],
            calls=float(base.calls.mean()) if task.has_episodes else None,
            thinking=float(np.nan_to_num(base.reasoning_lengths).mean()),
        )

    def _probe_at(self, settings: RunSettings, cap: int) -> Probe:
        """Nothing is graded, since the grader is yet to be chosen."""
        rows, problems = zip(*self.rows.survey[:_PROBED], strict=True)
        asked = {_BENCHMARK: list(rows)}
        with asking(self.request, settings, asked, self._folder_for(f"cap-{cap}"), 1, cap, cache=False) as session:
            session.evaluator.draw_ungraded(session.base, *session.tasks)
        drawn = list(session.base.folder.benchmark(_BENCHMARK).responses())
        finished = [attempt_at(problems[row.question], row.reply.text) for row in drawn if not row.reply.truncated]
        seconds = self._seconds_of(f"cap-{cap}", session)
        each = budget.in_full_batches(seconds / _PROBED, self.request.device.type)
        return Probe(cap, seconds, each, finished, any(row.reply.reasoning_tokens for row in drawn))

    def _folder_for(self, name: str, suffix: str = "") -> Path:
        """A draw that was cut short is begun again, since its time is lost."""
        if (folder := self.folder / (name + suffix)).exists() and name not in self.timed:
            remove_folder(folder)
        return folder

    def _seconds_of(self, name: str, session: Session) -> float:
        self.note(name, seconds := self.timed.get(name, session.evaluator.source.seconds_drawing))
        return seconds

    def _highest_cap(self, settings: RunSettings) -> int:
        highest = highest_cap(self.request, settings, self.rows)
        return min(self.request.settings.model.sampling.max_tokens or highest, highest)


def highest_cap(request: Request, settings: RunSettings, rows: Rows) -> int:
    """Production's, or what the context leaves."""
    room = (request.source.context_length or math.inf) - rows.longest_prompt
    require(room > 0, "the longest prompt fills the model's context. Lower --data.max_prompt_tokens")
    return int(min(room, settings.model.serving.max_tokens or DEFAULT_MAX_TOKENS))


def usual_cap(lengths: Sequence[float] | np.ndarray, correct: Sequence[bool] | np.ndarray) -> int:
    """A cap that cut off the reference's right responses would lower the guard's floor."""
    longest_right = np.max(lengths, where=np.asarray(correct), initial=0)
    return 16 * math.ceil(max(1.5 * longest_right, 1.25 * np.quantile(lengths, 0.95)) / 16)


def _outcomes(subject: Subject) -> Outcomes:
    return Outcomes.load(subject.folder.benchmark(_BENCHMARK))


def _against(base: Outcomes, subject: Subject, cost: Cost) -> FreeSetting:
    own = _outcomes(subject)
    change, saving = own.correct.mean() - base.correct.mean(), 1 - cost(own.usage).mean() / cost(base.usage).mean()
    return FreeSetting(subject.condition.to_stored(), float(change), float(saving), float(own.unanswered.mean()))
