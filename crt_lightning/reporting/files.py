"""The files of a report, and the rule that it replaces only those that a report wrote and nobody has edited.

A hidden list beside them, .NAME.written, has a hash of each, one to a line. Files that have no such list, because they
were copied or an earlier release wrote them, are known by their form.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import write_text
from crt_lightning.results.verdict import SUFFIX

_FORMS = {
    ".html": rb"(?s)<!doctype html>\n.{,200}default-src 'none'; img-src data:;.{,2000}font: 15px/1\.5 system-ui",
    ".md": rb"(?s)# (Study\n\n## Methods\n\nEach method ran |.*\n## Comparison\n\n[^\n]* and Len is generated )",
    ".csv": rb"model,step,scope,questions,|method,seed,steps,base_",
    SUFFIX: rb'\{\s*"format_version": \d+,\s*"decision": ',
}


@dataclass(frozen=True)
class ReportFiles:
    html: Path

    def claim(self) -> None:
        """Call it before any work. It removes the last verdict, so that a report that then fails leaves none."""
        require(
            self.html.suffix == ".html",
            f"--out must name an .html file, not {self.html}; the .md and .csv go beside it",
        )
        try:
            if self._has_our_form(SUFFIX):
                self.html.with_suffix(SUFFIX).unlink()
            foreign = [str(self.html.with_suffix(suffix)) for suffix in _FORMS if not self._may_replace(suffix)]
        except OSError as error:
            raise CRTError(f"--out: cannot replace {error.filename}: {error.strerror}") from error
        require(
            not foreign,
            f"--out: the report would replace {' and '.join(foreign)}, which it did not write, or which you have "
            "edited since. Give --out another name, or move what is there",
        )

    def remove(self) -> None:
        self.claim()
        for path in (*map(self.html.with_suffix, _FORMS), self._list):
            path.unlink(missing_ok=True)

    def write(self, texts: Mapping[str, str]) -> None:
        """`texts` are by suffix. Until all are written the list has the old hashes too, so a crash blocks no rerun."""
        self.claim()
        paths = {suffix: self.html.with_suffix(suffix) for suffix in _FORMS}
        new = [_hash(text.encode()) for text in texts.values()]
        try:
            old = [_hash(path.read_bytes()) for path in paths.values() if path.exists()]
            write_text(self._list, "\n".join([*old, *new]) + "\n")
            for suffix, text in texts.items():
                write_text(paths[suffix], text)
            write_text(self._list, "\n".join(new) + "\n")
        except OSError as error:
            raise CRTError(f"--out: cannot write {self.html}: {error.strerror}") from error

    @property
    def _list(self) -> Path:
        return self.html.with_name(f".{self.html.stem}.written")

    def _may_replace(self, suffix: str) -> bool:
        path = self.html.with_suffix(suffix)
        if not (path.exists() or path.is_symlink()):
            return True
        if self._list.is_file() and path.is_file():
            return _hash(path.read_bytes()).encode() in self._list.read_bytes().split()
        return self._has_our_form(suffix)

    def _has_our_form(self, suffix: str) -> bool:
        path = self.html.with_suffix(suffix)
        return path.is_file() and bool(re.match(_FORMS[suffix], path.read_bytes()))


def _hash(contents: bytes) -> str:
    """Git may change the ends of lines."""
    return sha256(contents.replace(b"\r\n", b"\n")).hexdigest()
