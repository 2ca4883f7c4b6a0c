"""Files that survive a crash: writes that are whole or absent, and JSON Lines logs whose last line may be torn."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, BinaryIO
from uuid import uuid4

from filelock import FileLock, Timeout

from crt_lightning.base.errors import CRTError

LOCK_FILE = ".lock"


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty hidden folder that takes the place of `path` once the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
        if path.exists():
            remove_folder(path)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Hide the folder first, so that a half-deleted one is never taken for a whole one."""
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Several processes may write the same `path` at once. The last to finish wins."""
    partial = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked_folder(path: Path, setting: str) -> Iterator[None]:
    """Make the folder and keep other processes out of it. `setting` is what named it."""
    lock = FileLock(path / LOCK_FILE, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise CRTError(f"another process is writing in {path}") from error
    except OSError as error:
        raise CRTError(f"{setting}: cannot write in {path}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def scratch_file(name: str) -> Path:
    """A new path for what exists only in this process's memory. A run that names it keeps a copy."""
    return Path(mkdtemp(dir=_scratch().name)) / name


def is_scratch(path: str) -> bool:
    return _scratch.cache_info().currsize > 0 and Path(path).is_relative_to(_scratch().name)


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="crt-lightning-")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crt-lightning"


def read_log(path: Path, start: int = 0) -> Iterator[dict[str, Any]]:
    """A last line with no end is still being written, or was torn."""
    try:
        with path.open("rb") as lines:
            yield from (json.loads(line) for line in islice(lines, start, None) if line.endswith(b"\n"))
    except (OSError, ValueError, RecursionError) as error:
        raise CRTError(f"cannot read {path}: {error}") from error


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(as_lines(rows))
        file.flush()
        os.fsync(file.fileno())


def keep_whole_groups(path: Path, lines_in_group: int) -> int:
    groups = end = position = 0
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            position += len(line)
            if number % lines_in_group == 0 and line.endswith(b"\n"):
                groups, end = groups + 1, position
        if end < position:
            file.truncate(end)
    return groups


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
