"""The grader for answers that are JSON or tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from crt_lightning.core.calls import Call, Malformed, call_of, calls_in, tagged, tagged_json, with_arguments_decoded
from crt_lightning.grading.interface import THINK_TAGS, AfterReasoning, Attempt, GoldStatus, Verdict, chosen_tags

_FENCED = re.compile(r"^```(?:json)?[ \t]*\n?(.*?)```", re.DOTALL | re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class _Answer:
    """Either `calls`, or else a `value`."""

    calls: Sequence[Call] = ()
    value: Any = None

    def __str__(self) -> str:
        return "\n".join(tagged(asdict(call)) for call in self.calls) or json.dumps(self.value, ensure_ascii=False)


class JsonGrader(AfterReasoning):
    """Marks a response correct when its JSON, or its tool calls, have the gold answer's value. See docs/agents.md.

    Args:
        allow_unclosed_reasoning: Look for JSON in reasoning that was opened and never closed.
        reasoning_tags: What opens and what closes the reasoning. At the default, the model's own tags count too.
    """

    gold_form = "json"

    def __init__(self, allow_unclosed_reasoning: bool = False, reasoning_tags: tuple[str, str] = THINK_TAGS) -> None:
        super().__init__(allow_unclosed_reasoning, reasoning_tags)

    def extract(self, attempt: Attempt) -> str | None:
        try:
            return str(answer) if (answer := self._answer(attempt)) else None
        except Malformed:
            return None

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [*map(self._verdict, attempts)]

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        return [GoldStatus.PARSED if _gold(each) else GoldStatus.UNUSABLE for each in golds]

    def is_structured(self, attempt: Attempt) -> bool:
        """Whether the response is calls, an object or an array, as opposed to text or a bare number."""
        return (self.extract(attempt) or "").startswith(("<", "{", "["))

    def _verdict(self, attempt: Attempt) -> Verdict:
        try:
            if not (answer := self._answer(attempt)):
                return Verdict.NO_ANSWER
            return Verdict.CORRECT if _matches(answer, _gold(attempt.gold), bool(attempt.tools)) else Verdict.WRONG
        except (Malformed, RecursionError):
            return Verdict.WRONG

    def _answer(self, attempt: Attempt) -> _Answer | None:
        template = attempt.response_template or tagged_json(chosen_tags(self) or attempt.reasoning_tags or THINK_TAGS)
        if calls := calls_in(attempt.response, attempt.prompt, template, attempt.tools):
            return _Answer(calls)
        return _value_in(self._final_part(attempt))


def _gold(text: str) -> _Answer | None:
    try:
        return _Answer(calls) if (calls := calls_in(text, "", tagged_json(THINK_TAGS))) else _value_in(text)
    except Malformed:
        return None


def _value_in(text: str) -> _Answer | None:
    """The whole text, or else its last <answer> tags or fenced block. Other text stands for itself, as a string."""
    inside = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    for candidate in (text, inside, *_FENCED.findall(inside)[-1:]):
        try:
            return _Answer(value=json.loads(candidate, parse_constant=int))  # int refuses NaN, which is not JSON
        except (ValueError, RecursionError):
            continue
    if candidate.lstrip().startswith(("{", "[")):
        raise Malformed
    return _Answer(value=inside) if inside else None


def _matches(answer: _Answer, gold: _Answer | None, had_tools: bool) -> bool:
    """Where tools were offered, JSON that a server would not take for a call is none, although it is shorter."""
    if not gold:
        return False
    wanted = gold.calls or _as_calls(gold.value)
    if answer.calls or gold.calls or (wanted and had_tools):
        return bool(wanted) and _are_same_calls(answer.calls, wanted)
    return is_same_value(answer.value, gold.value)


def _as_calls(value: Any) -> list[Call]:
    """A gold answer may be a call, a list of them or an assistant's message, as OpenAI's API has those."""
    listed = value.get("tool_calls", [value]) if isinstance(value, dict) else value
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        return []
    functions = (each.get("function", each) for each in listed)
    calls = [call_of(with_arguments_decoded(each)) if isinstance(each, dict) else None for each in functions]
    return [*filter(None, calls)] if all(calls) else []


def _are_same_calls(given: Sequence[Call], wanted: Sequence[Call]) -> bool:
    """One to one, in any order. Those that want the fewest floats choose first, since fewer calls can match them."""
    left = sorted(given, key=lambda call: -_floats_in(call.arguments))
    for call in sorted(wanted, key=lambda call: _floats_in(call.arguments)):
        fits = (
            at
            for at, each in enumerate(left)
            if each.name == call.name and is_same_value(each.arguments, call.arguments)
        )
        if (place := next(fits, None)) is None:
            return False
        del left[place]
    return not left


def _floats_in(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, float) + sum(map(_floats_in, inner))


def is_same_value(given: Any, wanted: Any) -> bool:
    """Types must agree, except that an integer may stand for a float. Python's == would take true for 1."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(is_same_value(given[key], wanted[key]) for key in wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(is_same_value, given, wanted))
    return (type(given) is type(wanted) or (type(given), type(wanted)) == (int, float)) and given == wanted
