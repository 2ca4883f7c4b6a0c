"""Runs a model's code in a throw-away process, inside bubblewrap where that works."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from crt_lightning.base.errors import require
from crt_lightning.grading.interface import Verdict

_PROGRAM = Path(__file__).with_name("program.py")
_SYSTEM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64")
_SCRATCH_BYTES = 16 << 20
_ENVIRONMENT = {"LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Program(NamedTuple):
    """`entry_points` are the names to try, in order, for the function that a `check(candidate)` is given."""

    code: str
    tests: str
    entry_points: tuple[str, ...] = ()


class Sandbox:
    def __init__(self, timeout: float, memory_bytes: int) -> None:
        self._timeout, self._memory_bytes = timeout, memory_bytes
        self._wrapper = _working_wrapper()

    def run(self, program: Program) -> Verdict:
        return _run(self._wrapper, program, self._timeout, self._memory_bytes)


@cache
def _working_wrapper() -> list[str]:
    """Without this trial, a sandbox that cannot start would mark every response wrong."""

    def works(wrapper: list[str]) -> bool:
        return _run(wrapper, Program("import math", "assert math.pi"), 60, 1 << 30) is Verdict.CORRECT

    if (bwrap := shutil.which("bwrap")) and works(wrapper := _bubblewrap(bwrap)):
        return wrapper
    require(works([]), "cannot run a trivial program under the code grader's limits on this system")
    print(
        f"warning: bubblewrap {'does not work here' if bwrap else 'is not installed'}, so the model's code can reach "
        "your files and the network. Its time, memory, processes and output are still limited",
        file=sys.stderr,
    )
    return []


def _bubblewrap(bwrap: str) -> list[str]:
    command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for device in ("/dev/null", "/dev/urandom"):
        command += ["--dev-bind", device, device]
    for folder in dict.fromkeys([*_SYSTEM_FOLDERS, sys.base_prefix, sys.prefix]):
        command += ["--ro-bind-try", folder, folder]
    return [*command, "--remount-ro", "/"]


def _run(wrapper: list[str], program: Program, timeout: float, memory_bytes: int) -> Verdict:
    """A pass is a random token, written after the last test. No way of exiting early produces it."""
    token = secrets.token_hex(16)
    limits = {"AS": memory_bytes, "CPU": int(timeout) + 2, "FSIZE": _SCRATCH_BYTES, "NPROC": 0, "CORE": 0}
    job = program._asdict() | {"token": token, "limits": limits}
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch, TemporaryFile() as receipt:
        process = subprocess.Popen(
            [*wrapper, sys.executable, "-I", "-B", "-c", _PROGRAM.read_text(encoding="utf-8")],
            stdin=subprocess.PIPE,
            stdout=receipt,
            stderr=subprocess.DEVNULL,
            cwd=scratch,
            env=_ENVIRONMENT,
            start_new_session=True,
        )
        try:
            process.communicate(json.dumps(job).encode(), timeout)
        except subprocess.TimeoutExpired:
            return Verdict.TIMEOUT
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        receipt.seek(0)
        return Verdict.CORRECT if receipt.read(len(token)) == token.encode() else Verdict.WRONG
