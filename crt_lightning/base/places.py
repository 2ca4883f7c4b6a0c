"""Lets a file that may be shared refer to a place on this machine without giving its path.

The file holds a short name, and the user's cache folder holds what that name stands for.
"""

import os
from contextlib import suppress
from pathlib import Path

from crt_lightning.base.files import atomic_file, cache_folder
from crt_lightning.base.seeds import digest


def short_name(path: Path, contents: str, home: Path | None = None, parts: int = 1) -> str:
    """It names at most the path's last `parts`, or else only what lies under `home`, the folder of the file.

    `contents` is a hash of what lies at the path, and tells it from others of that name.
    """
    path = path.resolve()
    name = "/".join(path.parts[1:][-parts:])
    if home:
        steps = Path(os.path.relpath(path, home.resolve())).parts
        if ".." not in steps or len(steps) - steps.count("..") <= parts:
            name = "/".join(steps if ".." in steps else (".", *steps))
    remember(name, contents, str(path))
    return name


def remember(name: str, contents: str, place: str) -> None:
    """If the cache cannot be written, the name has to do."""
    with suppress(OSError), atomic_file(_record(name, contents)) as file:
        os.fchmod(file.fileno(), 0o600)  # a grader's arguments may hold a key
        file.write(os.fsencode(place))


def full_name(name: str, contents: str, home: Path | None = None) -> str:
    """A relative path comes first, since it follows a project that was moved or copied. Unknown names are kept."""
    if home and name.split("/")[0] in (".", "..") and (home / name).exists():
        return str((home / name).resolve())
    try:
        return os.fsdecode(_record(name, contents).read_bytes())
    except OSError:
        return name


def _record(name: str, contents: str) -> Path:
    return cache_folder() / "places" / "v1" / digest(name, contents)
