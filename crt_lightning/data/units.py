"""Finds the questions that are not independent: near-duplicates, and the turns of one conversation.

Each such set is one unit. A unit lies on one side of a split, and counts once in an interval.
"""

import json
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from crt_lightning.base.seeds import digest
from crt_lightning.data.readers.columns import short_columns

# Retries and edits make a conversation branch a little. What branches more is a shared opening, such as few-shot turns.
_MOST_BRANCHES = 3
# System prompts that differ in more words hold different material, and not just another name or date.
_MOST_WORDS_FILLED_IN = 12
_VOCABULARY_BITS = 2048
_STAMP = re.compile(r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d[\d:.,+z-]*|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")
_WORD = re.compile(r"\d+(?:[.,:]\d+)*|\w+|[^\w\s.,!?;:'\"‘’“”。、]")  # noqa: RUF001
_COURTESIES = frozenset(["please", "pls", "thanks", "thx", "hi", "hello", "hey"])
_CONVERSATION_ID = re.compile(r"(?i)(?:.*[._])?(?:conversation|conv|session|thread|chat|dialog(?:ue)?)[_. -]?(?:uu)?id")


class Question(Protocol):
    """A row or a problem."""

    @property
    def question(self) -> str: ...
    @property
    def messages(self) -> Sequence[Mapping[str, Any]] | None: ...
    @property
    def columns(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, slots=True)
class Outline:
    """Hashes of what a row asks. `path` has one for each user message, which covers the earlier ones too.

    `replies` covers the other turns. `vocabulary` has a bit for each word of the system prompt.
    """

    path: tuple[str, ...]
    replies: str
    system: str
    vocabulary: int
    conversation_ids: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, asked: Question) -> "Outline":
        turns: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
        for turn in asked.messages or []:
            turns["system" if turn["role"] == "developer" else turn["role"]].append(turn)
        # The last user message may have been put into a template of ours, which the question has not.
        said = [*(turn["content"] for turn in turns.pop("user", [])[:-1]), asked.question]
        wordings = [*filter(None, map(_wording, said))] or [asked.question]
        system = _system_prompt(" ".join(turn["content"] for turn in turns.pop("system", [])))
        columns = short_columns(asked.columns).items()
        return cls(
            tuple(accumulate(wordings, digest, initial=""))[1:],
            digest(_wording(json.dumps(turns, sort_keys=True, default=str))),
            *system,
            tuple((name, value) for name, value in columns if value and _CONVERSATION_ID.fullmatch(name)),
        )

    def about_its_system_prompt(self) -> "Outline":
        return replace(self, path=tuple(digest(self.system, step) for step in self.path))


class Units(NamedTuple):
    """For each row, the place of the first that it nearly repeats, and of the first in its unit."""

    originals: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, outlines: Sequence[Outline]) -> "Units":
        outlines = told_apart(outlines)
        uses = Counter(each for outline in outlines for each in outline.conversation_ids)
        # An id that most rows share is that of a batch job or of a logger's session.
        links = (
            [opening, *(each for each in outline.conversation_ids if uses[each] <= max(len(outlines) / 2, 20))]
            for outline, opening in zip(outlines, openings(outlines), strict=True)
        )
        return cls(first_linked([(each.path[-1], each.replies)] for each in outlines), first_linked(links))


class Opening(NamedTuple):
    """The step of a row's path at which its conversation becomes its own. Nothing follows one that `is_shared`."""

    step: str
    is_shared: bool


def told_apart(outlines: Sequence[Outline]) -> list[Outline]:
    """A request such as "Summarise this" is another question for each document in the system prompt."""
    first: dict[str, int] = {}
    unlike: dict[str, set[str]] = defaultdict(set)
    for each in outlines:
        if (first.setdefault(each.path[-1], each.vocabulary) ^ each.vocabulary).bit_count() > _MOST_WORDS_FILLED_IN:
            unlike[each.path[-1]].add(each.system)
    generic = {step for step, systems in unlike.items() if len(systems) > _MOST_BRANCHES}
    return [each if generic.isdisjoint(each.path) else each.about_its_system_prompt() for each in outlines]


def repeated_share(outlines: Sequence[Outline]) -> float:
    """Of the rows, those that nearly repeat an earlier one."""
    return 1 - len({(each.path[-1], each.replies) for each in told_apart(outlines)}) / len(outlines) if outlines else 0


def openings(outlines: Sequence[Outline]) -> list[Opening]:
    edges = {edge for each in outlines for edge in zip(each.path, each.path[1:], strict=False)}
    shared = {step for step, count in Counter(step for step, _ in edges).items() if count > _MOST_BRANCHES}
    found = []
    for path in (each.path for each in outlines):
        place = max((place for place, step in enumerate(path[:-1], 1) if step in shared), default=0)
        found.append(Opening(path[place], path[place] in shared))
    return found


def first_linked(links: Iterable[Iterable[Hashable]]) -> np.ndarray:
    """For each row, the first that shares a link with it, directly or through other rows."""
    first: dict[Hashable, int] = {}
    pairs = [(place, first.setdefault(link, place)) for place, own in enumerate(links) for link in own]
    if not pairs:
        return np.zeros(0, dtype=int)
    count = pairs[-1][0] + 1
    graph = coo_array((np.ones(len(pairs)), tuple(np.array(pairs).T)), shape=(count, count))
    _, firsts, groups = np.unique(connected_components(graph, directed=False)[1], True, True)
    return firsts[groups]


def _words(text: str) -> list[str]:
    """Without letter case, spacing, punctuation, greetings, time stamps and UUIDs. Numbers and operators stay."""
    plain = _STAMP.sub(" ", unicodedata.normalize("NFKC", text).casefold())
    return [word for word in _WORD.findall(plain) if word not in _COURTESIES]


def _wording(text: str) -> str:
    return " ".join(_words(text))


@lru_cache(maxsize=256)
def _system_prompt(text: str) -> tuple[str, int]:
    words = _words(text)
    bits = {zlib.crc32(word.encode(errors="replace")) % _VOCABULARY_BITS for word in set(words)}
    return digest(*(word for word in words if ":" not in word[1:])), sum(1 << bit for bit in bits)
