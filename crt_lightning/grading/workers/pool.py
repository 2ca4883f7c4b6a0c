"""Calls a function in worker processes, each of which is killed and replaced when a call overruns."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError, require

START_TIMEOUT = 300.0  # imports from a cold network disk can take minutes
_HELPER_START_TIMEOUT = 60.0
_KEEPER_TIMEOUT = 10.0


class Failure(Enum):
    """Stands in for the result of a call that gave none."""

    TIMEOUT = "timeout"
    ERROR = "error"


def require_limits(timeout: float, workers: int | None) -> None:
    require(0 < timeout <= 86400, f"timeout must be above 0 and at most 86400 seconds, not {timeout}")
    require(workers is None or workers >= 1, f"workers must be at least 1, not {workers}")


def children_of(pid: int) -> list[int]:
    """None are found where there is no /proc."""
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n".encode() in status.read_bytes():
                found.append(int(status.parent.name))
    return found


class WorkerPool:
    """Starts workers as calls need them. Any thread may use it.

    A function is named as "module:function", so that only the workers import it. `preload` is imported while a worker
    starts, which does not count against `timeout`. A `memory_bytes` of -1 is no limit.
    """

    def __init__(self, preload: str, workers: int, timeout: float, memory_bytes: int = 2 << 30) -> None:
        self._preload = preload
        self._size = workers
        self._timeout = timeout
        self._memory_bytes = memory_bytes
        self._helpers_start_slowly: bool | None = None  # unknown until a first call overruns
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._owner = os.getpid()
        self._lock = threading.Lock()
        # Each thread of the executor starts and minds one worker. Linux ends a worker when the thread that started it
        # ends, so the callers' threads, which may be short-lived, must start none.
        self._minders: ThreadPoolExecutor | None = None
        self._workers: dict[int, Worker] = {}

    def map(self, function: str, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """The result of `function(*arguments)`, or a `Failure`, for each tuple of arguments in order."""
        if self._owner != os.getpid():  # a fork inherits none of the threads, and would wait on them for ever
            self._start_afresh()
        with self._lock:
            if self._minders is None:
                self._minders = ThreadPoolExecutor(self._size, thread_name_prefix="grader")
            results = self._minders.map(lambda arguments: self._call(function, arguments), calls)
        return list(results)

    def close(self) -> None:
        """Wait for the calls under way, then end the workers. A later `map` starts new ones."""
        with self._lock:
            if self._minders is not None:
                self._minders.shutdown()
                self._minders = None
            while self._workers:
                self._workers.popitem()[1].kill()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy shares the settings and no process."""
        return type(self), (self._preload, self._size, self._timeout, self._memory_bytes)

    def _call(self, function: str, arguments: tuple[Any, ...]) -> Any:
        minder = threading.get_ident()
        if minder not in self._workers or not self._workers[minder].is_alive():
            self._workers[minder] = Worker(self._preload, self._memory_bytes)
            return self._first_call(self._workers[minder], function, arguments)
        return self._workers[minder].call(function, arguments, self._timeout)

    def _first_call(self, worker: "Worker", function: str, arguments: tuple[Any, ...]) -> Any:
        """TRL's and verl's maths rewards start a helper process in their first call, whose imports may overrun.

        Killing the worker then would make every call a first call. So the call may end, and is made again on the clock.
        """
        worker.send(function, arguments)
        if worker.replies_within(self._timeout) or self._helpers_start_slowly is False or not worker.has_children():
            return worker.receive(0)
        late = worker.receive(_HELPER_START_TIMEOUT)
        result = late if isinstance(late, Failure) else worker.call(function, arguments, self._timeout)
        self._helpers_start_slowly = self._helpers_start_slowly or result is not Failure.TIMEOUT
        return result


class Worker:
    """The parent's handle on one process that runs `process.py`."""

    def __init__(self, preload: str, memory_bytes: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            # A fresh interpreter: a fork would copy the trainer, and multiprocessing would re-run the user's script.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    f"{__package__}.process",
                    preload,
                    f"{theirs.fileno()}",
                    f"{memory_bytes}",
                ],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C, even while it starts
            )
        problem = self.receive(START_TIMEOUT)
        if problem is not None:
            self.kill()
            reason = "it died or hung" if isinstance(problem, Failure) else problem
            raise CRTError(f"a worker could not import {preload}: {reason}")

    def call(self, function: str, arguments: tuple[Any, ...], timeout: float) -> Any:
        self.send(function, arguments)
        return self.receive(timeout)

    def send(self, function: str, arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(OSError):  # it has died, which `receive` reports
            self._connection.send((function, arguments))

    def replies_within(self, timeout: float) -> bool:
        return self._connection.poll(timeout)

    def has_children(self) -> bool:
        """The process that was started is the keeper of the one that takes the calls."""
        return any(map(children_of, children_of(self._process.pid)))

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        if self._process.returncode is None:  # once it has been waited for, its id may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                if sys.platform == "linux":
                    os.kill(self._process.pid, signal.SIGHUP)
                    self._process.wait(_KEEPER_TIMEOUT)
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()

    def receive(self, timeout: float) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
            failure = Failure.TIMEOUT
        except (EOFError, OSError):
            failure = Failure.ERROR
        self.kill()
        return failure
