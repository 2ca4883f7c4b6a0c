"""Terminal output: lasting lines on stdout; warnings and one self-erasing status line on stderr."""

import shutil
import sys
import time

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LOGGED_STATUSES = 30.0
_last_output = time.monotonic()


def say(text: str) -> None:
    _erase_status()
    print(text, flush=True)


def warn(text: str) -> None:
    _erase_status()
    print(f"warning: {text}", file=sys.stderr, flush=True)


def status(text: str) -> None:
    """Show what is going on. A log file gets a line only after a silence, so that it stays readable."""
    on_terminal = sys.stderr.isatty()
    if time.monotonic() - _last_output < (
        _SECONDS_BETWEEN_REDRAWS if on_terminal else _SECONDS_BETWEEN_LOGGED_STATUSES
    ):
        return
    _erase_status()
    line = text[: shutil.get_terminal_size().columns - 1] if on_terminal else f"{text}\n"
    print(line, end="", file=sys.stderr, flush=True)


def _erase_status() -> None:
    global _last_output
    _last_output = time.monotonic()
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
