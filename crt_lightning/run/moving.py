"""Makes a run's settings fit the place where its folder now lies."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from crt_lightning.base.arguments import with_strings


def relocated(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths inside the run's folder follow it. So does any other that is gone, if it has moved with the folder."""
    old, new = Path(settings["trainer"].get("default_root_dir") or folder), folder.absolute()
    if old.resolve() == new.resolve():
        return settings

    def moved(text: str) -> str:
        if not text.startswith("/") or "\n" in text:
            return text
        function = re.search(r"(?:(?<=\.py)|(?<=\.pkl)):\w+$|$", text)
        assert function
        path = text[: function.start()]
        candidate = os.path.normpath(new / os.path.relpath(path, old))
        follows = _exists(candidate) and (Path(path).is_relative_to(old) or not _exists(path))
        return candidate + function[0] if follows else text

    found = with_strings(settings, moved)
    found["trainer"]["default_root_dir"] = str(new)
    return found


def _exists(path: str) -> bool:
    """It may be a glob."""
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207  (Path.glob takes no root)
