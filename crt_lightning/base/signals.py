"""The signals that ask a run to stop. They are noted, and acted on where it is safe to save."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received: list[int] = []


def stop_signal() -> int:
    """The one that this process has had, or 0."""
    return _received[-1] if _received else 0


def defer_stop_signals(acknowledge: Callable[[], None]) -> None:
    """From now on only a Ctrl-C that follows another signal interrupts the process."""

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and _received:
            raise KeyboardInterrupt
        _received.append(number)
        acknowledge()

    _handle_with(dict.fromkeys(STOP_SIGNALS, note))


def obey_stop_signals() -> None:
    _handle_with(dict.fromkeys(STOP_SIGNALS, signal.SIG_DFL) | {signal.SIGINT: signal.default_int_handler})


@contextmanager
def forgetting_stop_signals() -> Iterator[None]:
    """A later run in the same process is not to stop for this one's signal."""
    try:
        yield
    finally:
        _received.clear()


def _handle_with(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, handler)
