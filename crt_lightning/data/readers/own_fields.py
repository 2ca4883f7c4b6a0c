"""Reads what a logged request or a row says of how it is to be answered. That wins over production, for that row."""

from collections.abc import Mapping
from typing import Any

from crt_lightning.data.readers.json_text import decoded, unwrapped
from crt_lightning.settings.decoding import DECODING_FIELDS, is_valid

TEMPLATE_ARGUMENTS = "chat_template_kwargs"
_EFFORT = "reasoning_effort"
_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# An endpoint is sent these. A sampler cannot follow them.
_FOR_SERVERS = (
    "response_format", "structured_outputs", "guided_json", "guided_choice", "guided_regex", "guided_grammar",
    "tool_choice", "parallel_tool_calls", "stop", "logit_bias", "thinking_token_budget", "verbosity",
)  # fmt: skip
# Transformers would take these as its own arguments, and data must not bring a template, which is a program.
_NO_VARIABLES = (
    "chat_template", "conversation", "messages", "add_generation_prompt", "continue_final_message", "tokenize",
    "padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
    "tokenizer_kwargs",
)  # fmt: skip
_WITHOUT_EFFECT = {"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}}


def of_request(body: Any, record: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names of the chat API. Where `body` is only the messages, the fields lie beside them in the row."""
    holders = [body] if isinstance(body, dict) else [record, *map(record.get, ("request", "body", "model_parameters"))]
    given: dict[str, Any] = {}
    for holder in (each for each in map(unwrapped, holders) if isinstance(each, dict)):
        given |= _stated(holder) | _stated(_object(holder.get("extra_body")))
    given = _of_responses_api(given) | given
    given["max_tokens"] = next((given[name] for name in _CAPS if name in given), None)
    numbers = {name: _number(given.get(name)) for name in DECODING_FIELDS}
    found = {name: value for name, value in numbers.items() if is_valid(name, value)}
    found |= {_EFFORT: given[_EFFORT]} if isinstance(given.get(_EFFORT), str) else {}
    found |= {name: decoded(given[name]) for name in _FOR_SERVERS if name in given}
    if (choice := _object(found.get("tool_choice"))).keys() == {"type", "name"}:
        found["tool_choice"] = {"type": choice["type"], choice["type"]: {"name": choice["name"]}}
    return found | of_row(given)


def of_row(record: Mapping[str, Any]) -> dict[str, Any]:
    """For a plain question, beside which a column such as `temperature` is more likely the task's own."""
    given = _stated(_object(record.get(TEMPLATE_ARGUMENTS)))
    arguments = {name: value for name, value in given.items() if name not in _NO_VARIABLES}
    return {TEMPLATE_ARGUMENTS: arguments} if arguments else {}


def template_arguments(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What vLLM gives the chat template for a request with these fields."""
    effort = {_EFFORT: fields[_EFFORT], "enable_thinking": fields[_EFFORT] != "none"} if _EFFORT in fields else {}
    return effort | fields.get(TEMPLATE_ARGUMENTS, {})


def only_for_servers(fields: Mapping[str, Any]) -> list[str]:
    return [name for name in _FOR_SERVERS if name in fields and fields[name] != _WITHOUT_EFFECT.get(name)]


def _of_responses_api(given: Mapping[str, Any]) -> dict[str, Any]:
    text = _object(given.get("text"))
    form = _object(text.get("format"))
    if form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": {name: each for name, each in form.items() if name != "type"}}
    effort = _object(given.get("reasoning")).get("effort")
    return _stated({_EFFORT: effort, "response_format": form, "verbosity": text.get("verbosity")})


def _stated(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def _object(value: Any) -> dict[str, Any]:
    return found if isinstance(found := decoded(value), dict) else {}


def _number(value: Any) -> Any:
    """A table may hold a number as text, and a count as a float."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return int(number) if number.is_integer() else number
