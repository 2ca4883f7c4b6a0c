"""Levels of effort, and the chat template through which `reasoning_effort` reaches the model.

Training and serving render prompts with this one template, so they cannot differ. An export lists its levels in
effort_levels.json, in format version 1.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.core.measure import ACCURACY, Measure

VARIABLE = "reasoning_effort"
LEVELS_FILE = "effort_levels.json"
# What an OpenAI client may send, from least to most.
API_NAMES = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_DEFAULT_NAME = "medium"
# vLLM sets the first from reasoning_effort, and a model's own template may read the second.
_PINNED = ("enable_thinking", VARIABLE)
_NOT_VARIABLES = ("chat_template", "tools", "documents")
_PREAMBLE = """\
{#- crt-lightning: this part passes the level of effort on. The model's own template follows. -#}
{%- set crt_markers = MARKERS -%}
{%- set crt_effort = reasoning_effort | default("medium", true) -%}
{%- if crt_effort not in crt_markers -%}
  {{- raise_exception("reasoning_effort must be one of " ~ crt_markers | join(", ")) -}}
{%- endif -%}
"""
_ADDING_THE_MARKER = """\
{%- set crt_roles = messages | map(attribute="role") | list -%}
{%- if "user" in crt_roles -%}
  {%- set crt_at = crt_roles | length - 1 - crt_roles[::-1].index("user") -%}
  {%- set crt_text, crt_marker = messages[crt_at]["content"], crt_markers[crt_effort] -%}
  {%- if crt_text is string -%}
    {%- set crt_text = crt_text ~ crt_marker -%}
  {%- elif crt_text and "text" in crt_text[-1] -%}
    {%- set crt_text = crt_text[:-1] + [dict(crt_text[-1], text=crt_text[-1]["text"] ~ crt_marker)] -%}
  {%- else -%}
    {%- set crt_text = crt_text + [{"type": "text", "text": crt_marker}] -%}
  {%- endif -%}
  {%- set crt_turn = dict(messages[crt_at], content=crt_text) -%}
  {%- set messages = messages[:crt_at] + [crt_turn] + messages[crt_at + 1:] -%}
{%- endif -%}
"""


@dataclass(frozen=True)
class Level:
    """It has one constraint. Under `max_loss` its aim is the fewest tokens, and under the others the best accuracy.

    `length_ratio` is of its mean length to the original model's. `marker` tells the model the level.
    """

    name: str
    marker: str
    max_loss: float | None = None
    length_ratio: float | None = None
    mean_tokens: float | None = None

    def __post_init__(self) -> None:
        is_word = isinstance(self.name, str) and re.fullmatch(r"\w[\w.-]*", self.name)
        require(is_word, f"a level's name must be one word, and not {self.name!r}")
        require(isinstance(self.marker, str) and self.marker.strip(), f"the level {self.name} needs text as its marker")
        limits = [each for each in (self.max_loss, self.length_ratio, self.mean_tokens) if each is not None]
        require(
            len(limits) == 1 and isinstance(limits[0], int | float),
            f"the level {self.name} needs a number for exactly one of max_loss, length_ratio and mean_tokens",
        )
        if self.max_loss is None:
            require(0 < limits[0] < float("inf"), f"the level {self.name} needs a length above 0")
        else:
            require(0 <= self.max_loss < 1, f"the level {self.name}: max_loss is a fraction, and 0.05 is five points")

    def allowed_length(self, original: Any) -> Any:
        """For a level with a constraint on length, given the original model's."""
        return original * (self.length_ratio or 0) + (self.mean_tokens or 0)

    @property
    def promise(self) -> str:
        return self.promise_in(ACCURACY)

    def promise_in(self, measure: Measure) -> str:
        if self.max_loss is not None:
            return f"lose at most {100 * self.max_loss:g} points" if self.max_loss else f"lose no {measure}"
        if self.mean_tokens:
            return f"use at most {self.mean_tokens:,g} tokens on average"
        share = "no more tokens than" if self.length_ratio == 1 else f"at most {self.length_ratio:.0%} of the tokens of"
        return f"use {share} the original"


def levels_from(entries: Sequence[Mapping[str, Any]], marker: str) -> list[Level]:
    """From a config. In `marker`, {level} stands for the name."""
    try:
        levels = [Level(**{"marker": marker.replace("{level}", str(each.get("name"))), **each}) for each in entries]
    except (TypeError, AttributeError) as error:
        raise CRTError(f"each level has a name, one constraint and perhaps a marker: {error}") from error
    require(len(levels) > 1, "give at least two levels. For one, use methods/crt_steady")
    for part in ("name", "marker"):
        require(len({getattr(each, part) for each in levels}) == len(levels), f"each level needs a {part} of its own")
    ranks = [API_NAMES.index(each.name) for each in levels if each.name in API_NAMES]
    require(ranks == sorted(ranks), "list the levels from the least effort to the most")
    return levels


def nearest_levels(levels: Sequence[Level]) -> dict[str, Level]:
    """For each name that a client may send. The user's own names lie around medium. A tie goes to more effort."""
    places: list[float] = [API_NAMES.index(each.name) for each in levels if each.name in API_NAMES]
    if len(places) < len(levels):
        reach = min(max(len(levels) - 1, 2), len(API_NAMES) - 1)
        places = [API_NAMES.index(_DEFAULT_NAME) + reach * (at / (len(levels) - 1) - 0.5) for at in range(len(levels))]
    nearest = {
        name: levels[min(range(len(levels)), key=lambda at: (abs(places[at] - rank), -at))]
        for rank, name in enumerate(API_NAMES)
    }
    return nearest | {each.name: each for each in levels}


def default_level(levels: Sequence[Level]) -> Level:
    return nearest_levels(levels)[_DEFAULT_NAME]


def chat_template(own: str, levels: Sequence[Level], arguments: Mapping[str, Any], is_native: bool = False) -> str:
    """`own` is the model's, and `arguments` are those that training gave it. They become its defaults.

    If `is_native`, the model's own template is told the level's name, and no marker is added.
    """
    require(
        "crt_markers" not in own, "the model has levels of effort already. Name the original, and warm start from this"
    )
    markers = {name: level.name if is_native else level.marker for name, level in nearest_levels(levels).items()}
    pinned = {name: repr(arguments[name]) if name in arguments else "crt_undefined" for name in _PINNED}
    if is_native:
        pinned[VARIABLE] = "crt_markers[crt_effort]"
    lines = [f"{{%- set {name} = {value} -%}}\n" for name, value in pinned.items()]
    for name in sorted(arguments.keys() - {*_PINNED, *_NOT_VARIABLES}):
        lines.append(f"{{%- set {name} = {name} | default({arguments[name]!r}) -%}}\n")
    # The last tag must leave any space with which the model's own template begins.
    preamble = _PREAMBLE.replace("MARKERS", repr(markers)) + ("" if is_native else _ADDING_THE_MARKER)
    return preamble + "".join(lines) + '{{- "" }}' + own


def as_file(levels: Sequence[Level]) -> bytes:
    return (json.dumps({"format_version": 1, "levels": list(map(asdict, levels))}, indent=2) + "\n").encode()


def from_file(contents: bytes) -> list[Level]:
    try:
        found = json.loads(contents)
        require(found["format_version"] == 1, f"{LEVELS_FILE} is in a format that this release cannot read")
        return [Level(**each) for each in found["levels"]]
    except (ValueError, LookupError, TypeError) as error:
        raise CRTError(f"cannot read {LEVELS_FILE}: {error}") from error
