"""Terminal output: lasting lines on stdout; warnings and one self-erasing status line on stderr.

Only the first rank speaks.
"""

import io
import logging
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import transformers
from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from crt_lightning.base.text import printable

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BEFORE_A_LOGGED_STATUS = 10.0
_SECONDS_BETWEEN_LOGGED_STATUSES = 30.0

_Item = TypeVar("_Item")


class _Clock:
    def __init__(self) -> None:
        self.restart()

    def restart(self, subject: str = "") -> None:
        """`subject` is that of the status, if a status was the last output."""
        self.last_output, self.last_subject = time.monotonic(), subject


# Started by the first output, not by the import.
_clock = cache(_Clock)


_is_quiet = ContextVar("is_quiet", default=False)


@rank_zero_only
def say(text: str) -> None:
    if not _is_quiet.get():
        _erase_status()
        print(printable(text), flush=True)


@contextmanager
def quietly() -> Iterator[None]:
    """For a part of a larger job, which says for itself what came of it. Warnings and the status still show."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


@rank_zero_only
def warn(text: str) -> None:
    _erase_status()
    print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


@rank_zero_only
def status(text: str) -> None:
    """Show what is going on. A log file gets a line only after a silence, so that it stays readable."""
    on_terminal, subject = sys.stderr.isatty(), text.rpartition(": ")[0] or text
    logged = _SECONDS_BETWEEN_LOGGED_STATUSES if subject == _clock().last_subject else _SECONDS_BEFORE_A_LOGGED_STATUS
    if time.monotonic() - _clock().last_output < (_SECONDS_BETWEEN_REDRAWS if on_terminal else logged):
        return
    _erase_status()
    _clock().restart(subject)
    text = printable(text)
    line = text[: shutil.get_terminal_size().columns - 1] if on_terminal else f"{text}\n"
    print(line, end="", file=sys.stderr, flush=True)


def tracked(items: Sequence[_Item], title: str, size: Callable[[_Item], float] = lambda _: 1) -> Iterator[_Item]:
    """The items, with a status that gives the share done and the time left. `size` is the work that one takes."""
    began, done, total = time.monotonic(), 0.0, sum(map(size, items))
    for item in items:
        left = f": {done / total:.0%}, {time_left((time.monotonic() - began) * (total / done - 1))}" if done else ""
        status(title + left)
        yield item
        done += size(item)


class DownloadStatus(tqdm):
    """The Hub's progress bar, shown as the status."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments | {"file": io.StringIO(), "disable": False})

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.total and (rate := self.format_dict["rate"]):
            left = time_left(max(self.total - self.n, 0) / rate)
            status(f"downloading {self.desc}: {self.n / self.total:.0%}, {left}")


def time_left(seconds: float) -> str:
    return f"about {timedelta(seconds=round(seconds))} left"


def quieten_libraries() -> None:
    """Their notices and progress bars would bury the run's own lines. Their warnings still show."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for harmless in ("You have overridden `", r"`isinstance\(treespec, LeafSpec"):
        warnings.filterwarnings("ignore", message=harmless)


def _erase_status() -> None:
    _clock().restart()
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


@contextmanager
def timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - began
