"""Tells a grader that has stopped working from responses that are wrong, and waits for it to come back."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from crt_lightning.base.errors import CRTError, Outage, located, require
from crt_lightning.base.signals import stop_signal
from crt_lightning.base.text import printable
from crt_lightning.grading.by_source import BySource, in_groups
from crt_lightning.grading.interface import FEWEST_CALLS_JUDGED, Attempt, Grader, Verdict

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

    def __post_init__(self) -> None:
        require(self.seconds >= 0, f"{self.setting} must be 0 or more")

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
                        _warn(f"{outage}\nThose verdicts will not be used. Trying again for {allowed:g} seconds")
                if stop_signal():
                    raise
                if time.monotonic() >= deadline:
                    limit = f" ({self.setting})" if allowed == self.seconds else ""
                    raise Outage(f"grading still fails after {allowed:g} seconds{limit}. {outage}") from outage
                _sleep_until(min(time.monotonic() + pause, deadline))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                if deadline is not None:
                    _warn("grading works again")
                self.has_worked = True
                return result


def sound_verdicts(grader: Grader, attempts: Sequence[Attempt]) -> list[Verdict]:
    """Raises `Outage` if any source's grader has failed on too many of them."""

    def grade(own: Grader, some: list[Attempt]) -> list[Verdict]:
        name = type(own).__name__
        try:
            verdicts = list(own.grade(some))
        except (CRTError, MemoryError):
            raise
        except Exception as error:
            raise Outage(f"{name} raised {located(error)}") from error
        require(len(verdicts) == len(some), f"{name} gave {len(verdicts)} verdicts on {len(some)} responses")
        failures = [verdict for verdict in verdicts if verdict in getattr(own, "failures", Grader.failures)]
        share = getattr(own, "max_error_share", Grader.max_error_share)
        # In a few responses, one awkward problem would make up the whole share.
        if share < 1 and (
            len(failures) == len(attempts) or len(failures) > share * max(len(some), FEWEST_CALLS_JUDGED)
        ):
            kinds = " or ".join(sorted(set(map(str, failures))))
            raise Outage(f"{name} gave no score to {len(failures)} of {len(some)} responses: the verdict was {kinds}")
        return verdicts

    if type(grader) is not BySource:
        return grade(grader, list(attempts)) if attempts else []
    return in_groups(grader, ((attempt.source, attempt) for attempt in attempts), grade)


def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0 and not stop_signal():
        time.sleep(min(left, 0.2))


def _warn(text: str) -> None:
    """On any rank, since each grades its own share."""
    print(f"warning: {printable(text)}", file=sys.stderr, flush=True)
