"""The labels by which problems fall into slices: the data's own small columns, the source and the prompt's length."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from crt_lightning.data.readers.columns import NO_VALUE, short_columns
from crt_lightning.data.units import Question

PROMPT_LENGTH = "prompt_length"
MOST_VALUES = 100
_SHORTEST_BAND = 128
_PRIVATE_NAME = re.compile(
    r"(?:^|_)(?:(?:api)?keys?|token|secrets?|passw(?:or)?d|auth|authorization|bearer|cookies?|credentials?|signature"
    r"|headers?|e?mail|phone|ip|address|host(?:name)?|ur[il]|path|file(?:name)?|user|username|session)(?:_|$)"
)
# A key or a hash, a scheme for one, an address, and a path.
_PRIVATE_VALUE = re.compile(
    r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16}|[A-Za-z0-9]{28}|\b[srp]k[-_]\w|\bhf_\w|(?i:\b(?:bearer|basic) \S{12})"
    r"|\w@\w|://|\b\d+(?:\.\d+){3}\b|(?:^|[\s=:])(?:[~.]{0,2}/\w|[A-Za-z]:\\)|(?:^|\s)\\\\\w+\\"
)


class Sourced(Question, Protocol):
    @property
    def source(self) -> str: ...


def labels_of(problem: Sourced) -> dict[str, str]:
    others = [turn["content"] or "" for turn in problem.messages or [] if turn["role"] != "user"]
    earlier = [turn["content"] for turn in problem.messages or [] if turn["role"] == "user"][:-1]
    band = length_band(sum(map(len, [problem.question, *others, *earlier])))
    return {PROMPT_LENGTH: band} | short_columns(problem.columns) | {"source": problem.source}


def length_band(characters: int) -> str:
    """The bands double in width. They do not depend on the data, so training and evaluation have the same ones."""
    low = 2 ** (characters.bit_length() - 1) if characters >= _SHORTEST_BAND else 0
    return f"{low} to {max(2 * low, _SHORTEST_BAND) - 1} characters"


def shareable(labels: Sequence[Mapping[str, str]], asked_for: Collection[str] = ()) -> list[dict[str, str]]:
    """A log's other columns may hold anything, so only those that could make slices are kept unasked."""
    kept = {"source", PROMPT_LENGTH, *asked_for}
    for name, values in small_columns(labels, MOST_VALUES).items():
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
        if not (_PRIVATE_NAME.search(words) or any(map(_PRIVATE_VALUE.search, {name, *values}))):
            kept.add(name)
    return [{name: value for name, value in own.items() if name in kept} for own in labels]


def small_columns(labels: Sequence[Mapping[str, Any]], most_values: int) -> dict[str, list[str]]:
    """Those that divide the problems into a few groups, with each problem's value."""
    found = {}
    for name in dict.fromkeys(name for own in labels for name in own):
        values = [str(own.get(name, NO_VALUE)) for own in labels]
        distinct = set(values) - {NO_VALUE}
        if len(set(values)) > 1 and len(distinct) <= min(most_values, (len(values) - values.count(NO_VALUE)) / 2):
            found[name] = values
    return found
