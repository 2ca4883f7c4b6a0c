"""Turns Ctrl-C and a scheduler's signals into a request to stop between steps."""

import os
import signal
import threading
from typing import Any

from lightning import Callback, LightningModule, Trainer

from crt_lightning._ranks import on_every_rank, rank

# Lightning's own handlers would save in the middle of a step (SIGUSR1) or talk to other ranks there (SIGTERM).
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Interruptions(Callback):
    """Goes first in the list, since later callbacks take minutes to start. Lightning restores the handlers."""

    def __init__(self) -> None:
        self._received = 0

    def agreed_signal(self) -> int:
        """The signal that any rank has had, or 0."""
        return max(on_every_rank(lambda: self._received))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _handle_with(dict.fromkeys(_STOP_SIGNALS, self._note))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The last step is saved, so there is nothing left to wait for.
        _handle_with(dict.fromkeys(_STOP_SIGNALS, signal.SIG_DFL) | {signal.SIGINT: signal.default_int_handler})

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._received:
            raise KeyboardInterrupt
        self._received = number
        if rank() == 0:  # print is not safe in a signal handler
            os.write(2, b"\nSaving and stopping at the end of this step. Ctrl-C stops at once, without saving.\n")


def _handle_with(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, handler)
