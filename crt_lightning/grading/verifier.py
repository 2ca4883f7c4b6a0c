"""The grader that asks a user's function."""

import asyncio
import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from crt_lightning.base.errors import CRTError, Outage, located, require
from crt_lightning.base.text import warn_on_any_rank
from crt_lightning.grading.environment import EnvironmentGrader
from crt_lightning.grading.functions import Function, UserFunction, finished, name_for_workers
from crt_lightning.grading.interface import Attempt, GoldStatus, Grader, Verdict, exceeds_share, recent_failures
from crt_lightning.grading.workers.pool import Failure, WorkerPool, require_limits

_CALLS_BETWEEN_CHECKS = 32  # for each worker. A whole batch of timeouts would take very long to notice.
_KNOWN_RESPONSES = 4
_MOST_RETRIES = 8

# A score, no score, the text of an exception, a mistake in the settings, or no reply.
_Outcome = float | None | str | CRTError | Failure


class Verifier(Grader):
    """Marks a response correct when a function of yours gives it a high enough score. See docs/grading.md.

    Args:
        function: FILE.py:NAME, a dotted path, or from Python the function itself. TRL's reward functions and verl's
            compute_score work as they are.
        threshold: The least score of a correct response. True is 1.
        timeout: Seconds that one response may take.
        workers: Processes that call it. By default one per core, up to four.
        max_error_share: A batch is not used if the function fails on more than this share of it.
        chat: Whether a TRL-style function gets messages or text. By default messages, unless the row's prompt is text.
        concurrency: Calls of an async function that each worker awaits at once.
    """

    gold_form = "any"

    def __init__(
        self,
        function: Function,
        threshold: float = 1.0,
        timeout: float = 5.0,
        workers: int | None = None,
        max_error_share: float = 0.25,
        chat: bool | None = None,
        concurrency: int = 16,
    ) -> None:
        require_limits(timeout, workers)
        require(0 <= max_error_share <= 1, "max_error_share must be from 0 to 1")
        require(concurrency >= 1, "concurrency must be at least 1")
        loaded = UserFunction(function)
        require(not loaded.needs_environments, f"{loaded.name} takes environments, so give it to EnvironmentGrader")
        self._at_once = concurrency if loaded.is_async else 1
        self._name, self._needs_gold = loaded.name, loaded.needs_gold
        self.function = name_for_workers(function)
        if self.function != function:
            self._remember(function=self.function)
        self.threshold, self.max_error_share, self.chat = threshold, max_error_share, chat
        workers = workers or min(4, os.cpu_count() or 1)
        self._chunk_size = _CALLS_BETWEEN_CHECKS * workers * self._at_once
        # No limit on address space: a function that imports torch would pass any that we could set.
        self._pool = WorkerPool(self.function, workers, timeout, memory_bytes=-1)
        self._time_together = 0.9 * timeout  # the worker must reply before it is killed
        self._recent_failures: list[bool] = []
        # By source, a few responses that it has scored, and whether each was correct. Checkpoints keep them.
        self.known: dict[str, list[tuple[Attempt, bool]]] = {}

    @property
    def failures(self) -> tuple[Verdict, ...]:  # type: ignore[override]
        """None means that there is no answer, but not from a function that has never said anything else."""
        return Grader.failures if self.known else (*Grader.failures, Verdict.NO_ANSWER)

    def restore_known(self, responses: Iterable[tuple[Attempt, bool]]) -> None:
        """Those that a checkpoint kept of `known`."""
        self.known = {}
        for attempt, is_right in responses:
            self.known.setdefault(attempt.source, []).append((attempt, is_right))

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        outcomes: list[_Outcome] = []
        for start in range(0, len(attempts), self._chunk_size):
            had_scored = bool(self.known)
            outcomes += self._confirmed_outcomes(attempts[start : start + self._chunk_size])
            if self.known and not had_scored:  # what failed until now was an outage
                self._recent_failures = []
                outcomes[:start] = self._confirmed_outcomes(attempts[:start])
            if exceeds_share(sum(map(_is_failure, outcomes)), len(attempts), self.max_error_share):
                break  # the report raises, whatever the rest would give
        self._report_failures(attempts, outcomes)
        return [self._verdict(outcome) for outcome in outcomes]

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        return [GoldStatus.PARSED if gold or not self._needs_gold else GoldStatus.UNUSABLE for gold in golds]

    def close(self) -> None:
        self._pool.close()

    def _verdict(self, outcome: _Outcome) -> Verdict:
        if isinstance(outcome, float):
            return Verdict.CORRECT if outcome >= self.threshold else Verdict.WRONG
        if outcome is None:
            return Verdict.NO_ANSWER
        return Verdict.TIMEOUT if outcome is Failure.TIMEOUT else Verdict.ERROR

    def _outcomes(self, attempts: Sequence[Attempt]) -> list[_Outcome]:
        found = self._awaited_together(attempts) if self._at_once > 1 and len(attempts) > 1 else {}
        rest = [place for place in range(len(attempts)) if place not in found]
        calls = [(self.function, self.chat, attempts[place]) for place in rest]
        found.update(zip(rest, self._pool.map(f"{__name__}:_outcome", calls), strict=True))
        outcomes = [found[place] for place in range(len(attempts))]
        for outcome in outcomes:
            if isinstance(outcome, CRTError):
                raise outcome
        return outcomes

    def _awaited_together(self, attempts: Sequence[Attempt]) -> dict[int, _Outcome]:
        """By place. A call that is late may have been held up by the others, so it is left to be made alone."""
        found: dict[int, _Outcome] = {}
        starts = range(0, len(attempts), self._at_once)
        calls = [(self.function, self.chat, attempts[at : at + self._at_once], self._time_together) for at in starts]
        for start, outcomes in zip(starts, self._pool.map(f"{__name__}:_outcomes_together", calls), strict=True):
            if outcomes is Failure.TIMEOUT:  # it blocks where it should await, so its calls cannot share a worker
                self._at_once = 1
            elif outcomes is not Failure.ERROR:
                found |= {place: each for place, each in enumerate(outcomes, start) if each is not Failure.TIMEOUT}
        return found

    def _confirmed_outcomes(self, attempts: Sequence[Attempt]) -> list[_Outcome]:
        """A response goes without a score only if it gets none again, at a time when the function scores others."""
        outcomes, sources = self._outcomes(attempts), {attempt.source for attempt in attempts}
        self._require_working(sources)
        self._note_scores(attempts, outcomes)
        fruitful = 0  # retries that brought further scores
        while self.known and fruitful < _MOST_RETRIES and (places := _unscored(outcomes)):
            for place, outcome in zip(places, self._outcomes([attempts[place] for place in places]), strict=True):
                outcomes[place] = outcome
            self._require_working(sources)
            if _unscored(outcomes) == places:
                break
            fruitful += 1
        if fruitful > 1:  # its None comes and goes, as under a rate limit, and so says nothing about the response
            return ["it returns None at times" if outcome is None else outcome for outcome in outcomes]
        return outcomes

    def _note_scores(self, attempts: Sequence[Attempt], outcomes: list[_Outcome]) -> None:
        for attempt, outcome in zip(attempts, outcomes, strict=True):
            if isinstance(outcome, float):
                known = [(attempt, outcome >= self.threshold), *self.known.get(attempt.source, [])]
                self.known[attempt.source] = [pair for pair in known if pair[1]][:_KNOWN_RESPONSES] or known[:1]

    def _require_working(self, sources: set[str]) -> None:
        """Ask again about responses that it has scored. This also finds a function that gives 0 for its own errors.

        One good answer for each source will do, since a judge may be random.
        """
        waiting = [self.known[source] for source in sorted(sources & self.known.keys())]
        while waiting:
            asked, waiting = zip(waiting, self._outcomes([known[0][0] for known in waiting]), strict=True), []
            for ((_, was_correct), *others), outcome in asked:
                if not isinstance(outcome, float) or (was_correct and outcome < self.threshold):
                    if not others:
                        raise Outage(f"{self._name} no longer scores responses as it did before: {_cause(outcome)}")
                    waiting.append(others)

    def _report_failures(self, attempts: Sequence[Attempt], outcomes: list[_Outcome]) -> None:
        failed = [self._verdict(outcome) in self.failures for outcome in outcomes]
        recent = recent_failures(self._recent_failures, failed)
        if any(failed):
            first = failed.index(True)
            report = (
                f"{self._name} failed on {sum(failed)} of {len(failed)} responses, "
                f"first on one to {attempts[first].question!r:.80}: {_cause(outcomes[first])}"
            )
            if exceeds_share(sum(recent), len(recent), self.max_error_share):
                raise Outage(f"{report}\nThat keeps on happening: mend it, or raise the grader's max_error_share")
            warn_on_any_rank(report)
        self._recent_failures = recent


def _unscored(outcomes: list[_Outcome]) -> list[int]:
    return [place for place, outcome in enumerate(outcomes) if not isinstance(outcome, float)]


def _is_failure(outcome: _Outcome) -> bool:
    return isinstance(outcome, str | Failure)


def _cause(outcome: _Outcome) -> str:
    if isinstance(outcome, Failure):
        return "it ran past its timeout" if outcome is Failure.TIMEOUT else "its process died"
    return outcome if isinstance(outcome, str) else f"it returned {outcome}"


# A grader, or from Python a function for a Verifier to call. The command line reads the annotations.
if TYPE_CHECKING:
    GraderOrFunction = Grader | Callable[..., Any]
else:
    GraderOrFunction = Grader


def as_grader(given: GraderOrFunction) -> Grader:
    if isinstance(given, Grader) or (hasattr(given, "grade") and not isinstance(given, type)):
        return cast(Grader, given)
    is_function = callable(given) and not isinstance(given, type)
    require(is_function, f"the grader must be a Grader, such as MathGrader(), or a function, not {given!r:.80}")
    return EnvironmentGrader(given) if UserFunction(given).needs_environments else Verifier(given)


_loaded = cache(UserFunction)


def _outcome(function: str, chat: bool | None, attempt: Attempt) -> _Outcome:
    """Runs in a worker."""
    try:
        return _checked(_loaded(function, chat).scores([attempt])[0])
    except Exception as error:
        return _checked(error)


def _outcomes_together(function: str, chat: bool | None, attempts: Sequence[Attempt], seconds: float) -> list[_Outcome]:
    """Runs in a worker."""

    async def gathered() -> list[Any]:
        calls = (asyncio.wait_for(_loaded(function, chat).awaited_score(each), seconds) for each in attempts)
        return await asyncio.gather(*calls, return_exceptions=True)

    return [Failure.TIMEOUT if isinstance(each, TimeoutError) else _checked(each) for each in finished(gathered())]


def _checked(result: float | BaseException | None) -> _Outcome:
    if isinstance(result, BaseException):
        return result if isinstance(result, CRTError) else located(result)
    return "it returned NaN" if result is not None and math.isnan(result) else result
