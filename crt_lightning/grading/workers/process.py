"""The program that each process of a `WorkerPool` runs."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection

from crt_lightning.grading.functions import resolve
from crt_lightning.grading.workers.pool import Failure, children_of

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _serve(preload: str, parent: Connection, memory_bytes: int) -> None:
    """Send None once ready, or the reason why not. Then answer calls until the parent hangs up."""
    _confine(parent, memory_bytes)
    try:
        resolve(preload)
    except Exception as error:
        parent.send(f"{type(error).__name__}: {error}")
        return
    parent.send(None)
    while True:
        function, arguments = parent.recv()
        try:
            result = resolve(function)(*arguments)
        except Exception:
            result = Failure.ERROR
        parent.send(result)


def _confine(parent: Connection, memory_bytes: int) -> None:
    # A scheduler signals every process of a job, and the parent may still want to finish its step.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        _fork_under_keeper(parent)
        # Only the kernel can end a worker that is deep in one long multiplication when its parent dies.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A verifier may time a call by forking a process and terminating it.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with contextlib.suppress(ValueError):  # a lower limit is already in force, or this is macOS
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))


def _fork_under_keeper(parent: Connection) -> None:
    """Only the child returns. This process stays to kill all that the child has started, even in other sessions.

    It does so when the child dies, or on SIGHUP, which comes from the pool or from the death of the pool's process.
    """
    awaited, prctl = {signal.SIGHUP, signal.SIGCHLD}, ctypes.CDLL(None).prctl
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become its children
    prctl(_PR_SET_PDEATHSIG, signal.SIGHUP)
    if not (worker := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)
        return
    parent.close()
    with contextlib.suppress(ChildProcessError):
        while signal.sigwait(awaited) == signal.SIGCHLD:
            if worker in iter(lambda: os.waitpid(-1, os.WNOHANG)[0], 0):
                break
    while children := children_of(os.getpid()):
        for child in children:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
        os.wait()
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])), int(sys.argv[3]))
