"""Runs in a worker: holds the environments of its episodes, and takes their steps one at a time.

The user's code runs in the main thread, as it does under TRL, so it need not be thread-safe.
"""

import math
import re
import signal
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from crt_lightning.base.redaction import redacted_text
from crt_lightning.base.text import encodable
from crt_lightning.grading.functions import UserFunction, finished, resolve
from crt_lightning.grading.interface import Attempt

# Each client has errors of its own for a service that is out of reach, so these go by the names of their classes.
_OUT_OF_REACH = re.compile("Connect|Timeout|RateLimit|Throttl|Unavailable|Transport|ServerError|HTTP|URLError")


@dataclass(frozen=True)
class Outcome:
    """`value` is a step's result, or the text of its error.

    A failure that `may_pass` looks like a service's or a clock's. One that `is_miscalled` never reached the tool.
    """

    value: Any
    has_failed: bool = False
    may_pass: bool = False
    is_miscalled: bool = False


@dataclass(frozen=True)
class Reset:
    """Gives the text to add to the prompt."""

    factory: str
    row: dict[str, Any]
    name = "reset"

    def take(self, episode: int) -> str:
        idle = _idle[self.factory]
        _live[episode] = self.factory, (environment := idle.pop() if idle else resolve(self.factory)())
        return _text(finished(environment.reset(**self.row)) or "")


@dataclass(frozen=True)
class Use:
    """Gives a tool's result, of at most `longest` characters and a note. `functions` are as in `ToolSet`."""

    name: str
    arguments: dict[str, Any]
    functions: tuple[str, ...]
    longest: int

    def take(self, episode: int) -> str:
        tool = _by_name(self.functions).get(self.name) or getattr(_live[episode][1], self.name)
        return _text(finished(tool(**self.arguments)), self.longest)


@dataclass(frozen=True)
class Score:
    """Gives the environment's own reward plus the score of `function`, as TRL adds them up."""

    function: str | None
    attempt: Attempt
    name = "get_reward"

    def take(self, episode: int) -> float:
        environment = _live[episode][1]
        rewards = [finished(environment.get_reward())] if hasattr(environment, "get_reward") else []
        rewards += (
            UserFunction(self.function, environments=[environment]).scores([self.attempt]) if self.function else []
        )
        given = [float(each) for each in rewards if each is not None]
        if not given or not math.isfinite(sum(given)):
            raise ValueError(f"the reward must be a finite number, not {rewards}")
        return sum(given)


Step = Reset | Use | Score


class _TooLate(BaseException):
    """No `except Exception` in a tool can swallow it."""


_live: dict[int, tuple[str, Any]] = {}  # by episode, with its factory
_idle: defaultdict[str, list[Any]] = defaultdict(list)


def take(episode: int, step: Step, seconds: float, ended: list[int]) -> Outcome:
    """The environments of the episodes that have `ended` are kept for others, since one may be slow to make."""
    for factory, environment in (_live.pop(each) for each in ended if each in _live):
        _idle[factory].append(environment)
    try:
        return Outcome(_within(seconds, lambda: step.take(episode)))
    except _TooLate:
        return too_late(seconds)
    except BaseException as error:  # a tool may call sys.exit
        text = _text(f"{type(error).__name__}: {error}", getattr(step, "longest", 1000))
        may_pass = any(_OUT_OF_REACH.search(kind.__name__) for kind in type(error).__mro__)
        is_miscalled = (
            isinstance(error, TypeError) and traceback.extract_tb(error.__traceback__)[-1].filename == __file__
        )
        # The text is stored with results that get shared, and a client's error may quote its key.
        return Outcome(redacted_text(text), True, may_pass, is_miscalled)


def too_late(seconds: float) -> Outcome:
    return Outcome(f"it gave no result within {seconds:g} seconds", has_failed=True, may_pass=True)


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    """A signal ends a sleep, a wait or a loop, and spares the other episodes. The parent kills what ignores it."""

    def interrupt(*_: object) -> None:
        raise _TooLate

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@cache
def _by_name(functions: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for function in map(resolve, functions)}


def load(names: list[str]) -> None:
    """Their imports should not count against the first step's time."""
    for name in names:
        resolve(name)


def _text(value: Any, longest: int | None = None) -> str:
    text = str(value)
    if longest and len(text) > longest:
        text = f"{text[:longest]}\n[{len(text) - longest:,} more characters are left out]"
    return encodable(text)
