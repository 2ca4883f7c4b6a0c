"""Terminal output: lasting lines on stdout; warnings and one self-erasing status line on stderr.

Only the first rank speaks.
"""

import logging
import shutil
import sys
import time
import warnings
from functools import cache

import transformers
from lightning.pytorch.utilities import rank_zero_only

from crt_lightning.base.text import printable

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LOGGED_STATUSES = 30.0


class _Clock:
    def __init__(self) -> None:
        self.last_output = time.monotonic()


# Started by the first output, not by the import.
_clock = cache(_Clock)


@rank_zero_only
def say(text: str) -> None:
    _erase_status()
    print(printable(text), flush=True)


@rank_zero_only
def warn(text: str) -> None:
    _erase_status()
    print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


@rank_zero_only
def status(text: str) -> None:
    """Show what is going on. A log file gets a line only after a silence, so that it stays readable."""
    on_terminal = sys.stderr.isatty()
    pause = _SECONDS_BETWEEN_REDRAWS if on_terminal else _SECONDS_BETWEEN_LOGGED_STATUSES
    if time.monotonic() - _clock().last_output < pause:
        return
    _erase_status()
    text = printable(text)
    line = text[: shutil.get_terminal_size().columns - 1] if on_terminal else f"{text}\n"
    print(line, end="", file=sys.stderr, flush=True)


def quieten_libraries() -> None:
    """Their notices and progress bars would bury the run's own lines. Their warnings still show."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for harmless in ("LightningCLI's args parameter", "You have overridden `", r"`isinstance\(treespec, LeafSpec"):
        warnings.filterwarnings("ignore", message=harmless)


def _erase_status() -> None:
    _clock().last_output = time.monotonic()
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
