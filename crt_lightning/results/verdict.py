"""The verdict that `report` leaves for `export`, which holds only while the results are as the report found them.

NAME.verdict.json lies beside NAME.html, in format version 2. It has the decision, the verdict's paragraphs and tables,
the label of the model that the verdict is about, each candidate's step and weights, and as `evidence` the place and
the hash of each folder of results and of any labels. Version 1 has no evidence.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import checksum
from crt_lightning.base.places import full_name, short_name
from crt_lightning.base.seeds import digest
from crt_lightning.settings.comparing import Folders, paths_of
from crt_lightning.settings.fields import Location

FORMAT_VERSION = 2
SUFFIX = ".verdict.json"
_SHIP = "ship this"
_OF_A_BENCHMARK = ("settings.json", "questions.jsonl", "responses.jsonl")


@dataclass(frozen=True)
class Verdict:
    decision: str
    subject: str
    paragraphs: list[str]
    tables: list[dict[str, Any]]
    candidates: list[dict[str, Any]]

    @classmethod
    def of_report(cls, page: Path) -> "Verdict":
        path = page if page.suffix == ".json" else page.with_suffix(SUFFIX)
        try:
            found = json.loads(path.read_bytes())
            version = found.pop("format_version")
            require(version in (1, FORMAT_VERSION), f"{path} is in a format that this release cannot read")
            evidence = found.pop("evidence", [])
            require(
                evidence or found["decision"] != _SHIP,
                f"--report: {path} does not say which results it is about, so it may be out of date. Run report again",
            )
            for each in evidence:
                _require_unchanged(path, each["place"], each["hash"])
            return cls(**found)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CRTError(f"--report: cannot read {path}, which `report` writes beside its page: {error}") from error

    @property
    def step(self) -> int | None:
        return next(each["step"] for each in self.candidates if each["label"] == self.subject)


def evidence_of(results: Folders, labels: Location | None, page: Path) -> list[dict[str, str]]:
    """Call it before reading them, so that a change during the report voids the verdict too."""
    hashes = {path: _hash_of(path) for path in [*paths_of(results), *(paths_of(labels) if labels else [])]}
    return [{"place": short_name(path, each, page.parent), "hash": each} for path, each in hashes.items()]


def _require_unchanged(verdict: Path, place: str, expected: str) -> None:
    path = verdict.parent / full_name(place, expected, verdict.parent)
    require(path.exists(), f"--report: {verdict} is about {place}, which cannot be found. Run report again")
    require(_hash_of(path) == expected, f"--report: {path} has changed since {verdict} was written. Run report again")


def _hash_of(path: Path) -> str:
    """Of a file, or of what a verdict depends on in a folder of results. A judge's scores have no part in that."""
    try:
        if path.is_file():
            return checksum(path)
        parts = []
        for model in sorted(each for depth in range(3) for each in path.glob("*/" * depth + "model.json")):
            # A model that has only moved is the same model.
            described = [line for line in model.read_bytes().splitlines() if b'"location": ' not in line]
            parts += [str(model.relative_to(path)), repr(described)]
            for file in sorted(each for name in _OF_A_BENCHMARK for each in model.parent.glob(f"*/{name}")):
                parts += [str(file.relative_to(path)), checksum(file)]
    except OSError as error:
        raise CRTError(f"cannot read {path}: {error}") from error
    return digest(*parts)
