"""Recognises the questions that a model was trained on, from a record that holds none of their text.

The record has a salted hash for each conversation, cut so short that one stranger in 2**14 matches by chance. So it
can say whether a given question was probably there, but a search for unknown ones finds mostly false matches.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.seeds import digest
from crt_lightning.data.units import Opening, Outline, openings, told_apart

TRAINED_FILE = "trained_questions.json"
_FORMAT_VERSION = 1
_SPARE_BITS = 14


@dataclass(frozen=True)
class _Hashes:
    salt: str
    bits: int
    values: frozenset[int]


@dataclass(frozen=True)
class TrainedQuestions:
    """A model that was trained more than once has a set of hashes for each time."""

    sets: frozenset[_Hashes] = frozenset()

    @classmethod
    def of(cls, outlines: Sequence[Outline], is_exact: bool = False) -> "TrainedQuestions":
        """One that `is_exact` has no false matches, and is not for storing."""
        distinct = sorted(set(openings(told_apart(outlines))))
        salt = digest(*(each.step for each in distinct))
        bits = 64 if is_exact else len(distinct).bit_length() + _SPARE_BITS
        return cls(frozenset([_Hashes(salt, bits, frozenset(_hash(each, salt, bits) for each in distinct))]))

    @classmethod
    def in_files(cls, files: Iterable[Path]) -> "TrainedQuestions":
        """One that is absent adds nothing."""
        return cls(frozenset(each for file in files if file.is_file() for each in _read(file)))

    def __or__(self, other: "TrainedQuestions") -> "TrainedQuestions":
        return TrainedQuestions(self.sets | other.sets)

    def __contains__(self, outline: Outline) -> bool:
        """Any turn of a conversation that was trained on counts."""
        paths = outline.path, outline.about_its_system_prompt().path
        possible = [Opening(step, False) for path in paths for step in path] + [Opening(p[-1], True) for p in paths]
        return any(_hash(each, own.salt, own.bits) in own.values for own in self.sets for each in possible)

    def as_text(self) -> str:
        in_order = sorted(self.sets, key=lambda each: each.salt)
        sets = [{"salt": each.salt, "bits": each.bits, "hashes": sorted(each.values)} for each in in_order]
        return json.dumps({"format_version": _FORMAT_VERSION, "sets": sets}, separators=(",", ":")) + "\n"


def _hash(opening: Opening, salt: str, bits: int) -> int:
    return int(digest(salt, *opening), 16) % 2**bits


def _read(file: Path) -> list[_Hashes]:
    try:
        contents = json.loads(file.read_bytes())
        require(contents["format_version"] == _FORMAT_VERSION, f"{file} is in a format that this release does not read")
        return [
            _Hashes(str(each["salt"]), min(each["bits"], 64), frozenset(each["hashes"])) for each in contents["sets"]
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise CRTError(f"{file} is damaged. Without it, a verdict would count the questions of training") from error
