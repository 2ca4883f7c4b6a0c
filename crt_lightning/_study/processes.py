"""Runs a command in a process of its own. All are forked from one that has done the imports, which take seconds."""

import multiprocessing
import os
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

_PRELOADED = ["crt_lightning.cli._fit", "crt_lightning.cli._evaluate", "torch._dynamo"]


def run_command(command: list[str], log: Path, environment: Mapping[str, str]) -> int | None:
    """As `python -m crt_lightning COMMAND >> LOG 2>&1`. Returns the exit status."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_become, args=(command, log, dict(environment)))
    process.start()
    process.join()
    return process.exitcode


def _become(command: list[str], log: Path, environment: dict[str, str]) -> None:
    import torch

    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    # Lightning starts further ranks with the command line that it finds here.
    sys.argv[1:] = command
    runpy.run_module("crt_lightning", run_name="__main__", alter_sys=True)
