"""The one parsed form of a response's tool calls, whether it was sampled here or by a server.

Transformers' response parser reads them, as a `response_template` tells it to.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

CALL_TAGS = ("<tool_call>", "</tool_call>")
ResponseTemplate = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


class Malformed(Exception):
    """The response begins a call that cannot be read."""


def tagged(function: Any) -> str:
    """A call as `tagged_json` reads it. A server's calls are stored in this form, whatever the model wrote."""
    return f"{CALL_TAGS[0]}\n{json.dumps(function, ensure_ascii=False)}\n{CALL_TAGS[1]}"


def tagged_json(reasoning_tags: tuple[str, str]) -> ResponseTemplate:
    """As Qwen3, SmolLM3 and the Hermes models call a tool."""
    return _with_reasoning(reasoning_tags, {"open": CALL_TAGS[0], "close": CALL_TAGS[1], "content": "json"})


def tagged_parameters(reasoning_tags: tuple[str, str]) -> ResponseTemplate:
    """As Qwen3.5 and Nemotron do, with each value as text in a tag of its own."""
    calls = {
        # The name is optional here, so that a call without one is seen, and is malformed.
        "open_pattern": CALL_TAGS[0] + r"\s*(?:<function=(?P<name>[^<>\s]+)>)?",
        "close": CALL_TAGS[1],
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    return _with_reasoning(reasoning_tags, calls)


def bare_json(reasoning_tags: tuple[str, str]) -> ResponseTemplate:
    """As Llama 3 does, whose whole turn is one object."""
    opening = r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{\s*"name")'
    return _with_reasoning(reasoning_tags, {"open_pattern": opening, "content": "json"})


def _with_reasoning(tags: tuple[str, str], calls: dict[str, Any]) -> ResponseTemplate:
    """A call that is only drafted in the reasoning is none. All of a prompt is skipped, but a tag that opens that."""
    return {
        "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(tags[0])}\s*)?\Z)",
        "fields": {"thinking": {"open": tags[0], "close": tags[1]}, "tool_calls": calls | {"repeats": True}},
    }


def calls_in(response: str, prompt: str, template: ResponseTemplate, tools: Sequence[Any] = ()) -> list[Call]:
    """It raises `Malformed`. `tools` are the schemas, which give their types to arguments that are written as text."""
    parse = _parser(json.dumps(template))
    has_own_types = (of_calls := template["fields"].get("tool_calls", {})).get("content") == "json"
    try:
        message = parse(response, prefix=prompt, tools=None if has_own_types else list(tools))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Malformed from error
    found = message.get("tool_calls", [])
    found = found if isinstance(found, list) else [found]
    calls = [*filter(None, map(call_of, found))]
    # The parser forgives a missing tag and another name for the arguments. A server may not.
    is_tagged = of_calls.get("close") == CALL_TAGS[1]
    if len(calls) < len(found) or (is_tagged and response.count(CALL_TAGS[1]) < len(calls)):
        raise Malformed
    if is_tagged and not all("arguments" in each.get("function", each) for each in found):
        raise Malformed
    return calls


@lru_cache(maxsize=16)
def _parser(template: str) -> Callable[..., dict[str, Any]]:
    """Loading a template takes longer than parsing a short turn."""
    # These load torch, which the other graders do without.
    from transformers.utils.chat_parsing import parse_response
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return partial(parse_response, response_template=load_response_template(json.loads(template)))


def call_of(value: Any) -> Call | None:
    """From OpenAI's form or from its `function` alone, with the arguments as an object. None if it is no call."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict):
        return None
    name, arguments = function.get("name"), function.get("arguments", function.get("parameters"))
    return Call(name, arguments) if name and isinstance(name, str) and isinstance(arguments, dict) else None


def with_arguments_decoded(function: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's API gives them as JSON text, which is empty for none. Text that is no JSON stays, and is malformed."""
    arguments = function.get("arguments")
    try:
        return {**function, "arguments": json.loads(arguments or "{}")} if isinstance(arguments, str) else {**function}
    except (ValueError, RecursionError):
        return {**function}
