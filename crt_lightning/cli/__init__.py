"""Picks the subcommand and imports only that one, so that `--help` and a mistyped flag load no torch."""

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from crt_lightning.base.errors import DISK_ADVICE, CRTError
from crt_lightning.base.text import printable

__all__ = ["main"]

# Each command is the function of its name in one of these files.
_COMMANDS = {
    "shorten": ("shortening", "do the whole job: plan, train, judge, and leave a model to serve"),
    "check": ("training", "say whether a run is worth starting, and what it will cost"),
    "fit": ("training", "train a model"),
    "validate": ("training", "score a checkpoint on its run's held-out problems"),
    "evaluate": ("evaluation", "sample and grade a model, or a run's exports, on benchmarks"),
    "report": ("comparing", "compare evaluated models in tables and a page"),
    "select": ("comparing", "name the shortest checkpoint or free setting that keeps the base's accuracy"),
    "judge": ("comparing", "have another model score evaluated responses"),
    "study": ("study", "train and compare several methods over several seeds"),
    "export": ("training", "turn a checkpoint into a Hugging Face folder or an adapter, with a model card"),
    "grade": ("grade", "grade a file of responses as training would"),
}
_LIMITS = {
    errno.EFBIG: "A file has reached the limit on its size. `ulimit -f` shows that",
    errno.EMFILE: "`ulimit -n` shows the limit on open files",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check the permissions, and that the disk is writable"),
    **dict.fromkeys((errno.EIO, errno.ESTALE), "The disk or its network has failed"),
}


def main(args: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    args = sys.argv[1:] if args is None else args
    parser = argparse.ArgumentParser(prog="crt-lightning", description="Constraint-Rectified Training.")
    parser.add_argument("--version", action="version", version=f"crt-lightning {version('crt-lightning')}")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        subcommands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale that lacks a character must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    # As under `python -m`, a class_path can name a module in the current folder.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        getattr(importlib.import_module(f"{__name__}.{_COMMANDS[command][0]}"), command)(list(args[1:]))
    except CRTError as error:
        return _fail(f"error: {error}", error)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _fail(f"error: the disk is full: {error}. {DISK_ADVICE}", error)
        if error.errno not in _LIMITS:
            raise
        return _fail(f"error: {error}. {_LIMITS[error.errno]}", error)
    except KeyboardInterrupt as error:
        status = _fail("Interrupted.", error, status=130)
        if command in ("judge", "evaluate") and isinstance(error.__context__, KeyboardInterrupt | GeneratorExit):
            os._exit(status)  # after a second Ctrl-C, Python's own exit would still wait for every request
        return status
    return 0


def _fail(message: str, error: BaseException, status: int = 1) -> int:
    print(printable("\n".join([message, *getattr(error, "__notes__", ())])), file=sys.stderr)
    return status
