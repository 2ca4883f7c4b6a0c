"""Files that survive a crash: writes that are whole or absent, and JSON Lines logs whose last line may be torn."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, BinaryIO
from uuid import uuid4

from filelock import FileLock, Timeout

from crt_lightning.base.errors import CRTError, require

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


def require_replaceable(path: Path, keys: Collection[str], setting: str) -> None:
    """Refuse to write over a JSON or JSON Lines file unless it is empty, or has the keys that ours have."""
    if not (path.exists() or path.is_symlink()):
        return
    is_ours = False
    with suppress(OSError, ValueError, AttributeError, RecursionError), path.open("rb") as file:
        text = file.readline() if path.suffix == ".jsonl" else file.read()
        is_ours = not text or json.loads(text).keys() >= set(keys)
    require(is_ours, f"{setting}: {path} is not one of our files, and would be replaced. Name another {setting}")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def sound_rows(path: Path) -> Iterator[dict[str, Any]]:
    """For a log whose rows stand alone, so that a damaged one costs only itself. The file need not exist."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, RecursionError):
                if line.endswith(b"\n") and isinstance(row := json.loads(line), dict):
                    yield row


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """It first drops what a failed write left of a line, which would otherwise spoil the next row too."""
    with path.open("a+b") as file:
        if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            keep_whole_groups(path, 1)
        file.write(as_lines(rows).encode())
        file.flush()
        os.fsync(file.fileno())


def keep_whole_groups(path: Path, lines_in_group: int) -> int:
    groups = end = position = 0
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            if b"\0" in line:  # a loss of power can leave a hole in the last write
                break
            position += len(line)
            if number % lines_in_group == 0 and line.endswith(b"\n"):
                groups, end = groups + 1, position
        if end < file.seek(0, os.SEEK_END):
            file.truncate(end)
    return groups


def as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
