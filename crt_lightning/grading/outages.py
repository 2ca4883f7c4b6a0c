"""Tells a grader that has stopped working from responses that are wrong, and waits for it to come back."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean
from typing import TypeVar

from crt_lightning.base.errors import CRTError, Outage, located, require
from crt_lightning.base.signals import stop_signal
from crt_lightning.base.text import warn_on_any_rank
from crt_lightning.grading.by_source import BySource, in_groups
from crt_lightning.grading.interface import Attempt, Grader, Verdict, exceeds_share, recent_failures

_Result = TypeVar("_Result")
# A grader that has not yet worked is more likely wrong than down, and no work is at stake.
_FIRST_PATIENCE = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


@dataclass
class Patience:
    """Tries again for `seconds` after an `Outage`. `setting` is what the user knows that number by."""

    seconds: float = 300.0
    setting: str = "model.grader_patience"
    has_worked: bool = False
    activity: str = "grading"
    results: str = "verdicts"

    def __post_init__(self) -> None:
        require(self.seconds >= 0, f"{self.setting} must be 0 or more")

    def of_tools(self) -> "Patience":
        return replace(self, activity="tool use", results="episodes")

    def note_success(self) -> None:
        """From now on an outage gets the whole wait."""
        self.has_worked = True

    def run(self, work: Callable[[], _Result]) -> _Result:
        allowed = self.seconds if self.has_worked else min(self.seconds, _FIRST_PATIENCE)
        deadline, pause = None, _FIRST_PAUSE
        while True:
            try:
                result = work()
            except Outage as outage:
                if deadline is None:
                    deadline = time.monotonic() + allowed
                    if allowed:
                        warn_on_any_rank(
                            f"{outage}\nThose {self.results} will not be used. Trying again for {allowed:g} seconds"
                        )
                if stop_signal():
                    raise
                if time.monotonic() >= deadline:
                    limit = f" ({self.setting})" if allowed == self.seconds else ""
                    raise Outage(f"{self.activity} still fails after {allowed:g} seconds{limit}. {outage}") from outage
                _sleep_until(min(time.monotonic() + pause, deadline))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                if deadline is not None:
                    warn_on_any_rank(f"{self.activity} works again")
                self.note_success()
                return result


class Grading:
    """The one way in which training and evaluation ask a grader for verdicts."""

    def __init__(self, grader: Grader, patience: Patience) -> None:
        self._grader, self._patience = grader, patience
        self._recent: dict[int, list[bool]] = {}  # for each grader's identity, which of its last verdicts failed

    def verdicts(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """It waits out an outage, or raises. It never gives the verdicts of a batch on which too many failed."""
        is_forfeit = [bool(each.transcript and each.transcript.is_forfeit) for each in attempts]
        graded = [each for each, is_lost in zip(attempts, is_forfeit, strict=True) if not is_lost]
        verdicts = iter(self._patience.run(lambda: self._tried_once(graded)))
        return [Verdict.WRONG if is_lost else next(verdicts) for is_lost in is_forfeit]

    def _tried_once(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        def grade(own: Grader, some: list[Attempt]) -> list[Verdict]:
            return self._checked(own, some, is_whole_batch=len(some) == len(attempts))

        if type(self._grader) is not BySource:
            return grade(self._grader, list(attempts)) if attempts else []
        return in_groups(self._grader, ((attempt.source, attempt) for attempt in attempts), grade)

    def _checked(self, grader: Grader, attempts: list[Attempt], is_whole_batch: bool) -> list[Verdict]:
        name = type(grader).__name__
        try:
            verdicts = list(grader.grade(attempts))
        except (CRTError, MemoryError):
            raise
        except Exception as error:
            raise Outage(f"{name} raised {located(error)}") from error
        require(len(verdicts) == len(attempts), f"{name} gave {len(verdicts)} verdicts on {len(attempts)} responses")
        # Any object with a `grade` will do as a grader.
        kinds, allowed = (getattr(grader, key, getattr(Grader, key)) for key in ("failures", "max_error_share"))
        failed, earlier = [verdict in kinds for verdict in verdicts], self._recent.get(id(grader), [])
        recent = recent_failures(earlier, failed)
        # Among a few responses, one awkward problem can make up any share. So that share must last, or be widespread.
        has_lasted = exceeds_share(sum(recent), len(recent), allowed)
        problems = len({(each.prompt, each.gold) for each in compress(attempts, failed)})
        is_widespread = fmean(failed) > 0.5 and problems > 2
        is_total = all(failed) and is_whole_batch and (problems > 1 or all(earlier))
        if fmean(failed) > allowed and (has_lasted or is_widespread or is_total):
            found = " or ".join(sorted(set(map(str, compress(verdicts, failed)))))
            raise Outage(f"{name} gave no score to {sum(failed)} of {len(failed)} responses: the verdict was {found}")
        self._recent[id(grader)] = recent
        return verdicts


def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0 and not stop_signal():
        time.sleep(min(left, 0.2))
