"""Puts logged messages and tools into the one form that chat templates take. It follows vLLM where that has a rule."""

from collections.abc import Mapping
from typing import Any

from crt_lightning.data.readers.json_text import decoded
from crt_lightning.data.readers.text import Messages, UnusableRow

MALFORMED = "messages that are not in OpenAI's form"

_NOT_TEXT = "an image or another part that is not text"
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# Each kind of part that is text, and the key that the text is under.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THINKING_PARTS = ("thinking", "redacted_thinking")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Templates know only functions. So a custom tool, which takes free text, becomes a function of one string.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def unusable(flaw: str) -> UnusableRow:
    return UnusableRow(flaw, flaw)


def turns_of(items: Messages) -> Messages:
    """One for each turn. The Responses API lists a turn's reasoning, its text and each of its calls as items."""
    # A user makes no calls, so this key shows that the file once went through Arrow, which pads objects with nulls.
    if any(item.get("role") == "user" and "tool_calls" in item for item in items):
        items = without_nulls(items)
    turns: Messages = []
    for item in items:
        turn = _turn_of(item)
        if turns and _continues(turns[-1], turn, is_item="role" not in item):
            calls = [*(turns[-1].get("tool_calls") or []), *(turn.get("tool_calls") or [])]
            turns[-1] = turn | {name: value for name, value in turns[-1].items() if value} | {"tool_calls": calls}
        else:
            turns.append(turn)
    return turns


def messages_of(turns: Messages) -> Messages:
    messages = [*map(_message, turns)]
    return with_one_system_message(messages) if any(turn["role"] == "developer" for turn in turns) else messages


def with_one_system_message(messages: Messages) -> Messages:
    texts = [turn["content"] for turn in messages if turn["role"] == "system"]
    others = [turn for turn in messages if turn["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def reasoning_of(turn: Mapping[str, Any]) -> dict[str, str]:
    """Under the name that it was logged with, which is the one that its server takes. Empty if it has none."""
    for name in _REASONING_FIELDS:
        if isinstance(turn.get(name), str) and turn[name]:
            return {name: turn[name]}
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    thoughts = [part["thinking"] for part in parts if isinstance(part, dict) and part["type"] == "thinking"]
    return {_REASONING_FIELDS[0]: "\n".join(map(text_of, thoughts))} if thoughts else {}


def text_of(content: Any) -> str:
    """Parts are joined by line breaks."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise unusable(MALFORMED)
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    parts = [part for part in parts if part["type"] not in _THINKING_PARTS]
    if any(part["type"] not in _TEXT_PARTS for part in parts):
        raise unusable(_NOT_TEXT)
    return "\n".join(part[_TEXT_PARTS[part["type"]]] for part in parts)


def tool_of(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Chat Completions has its fields under the name of its type, and the Responses API has them at the top."""
    kind = tool.get("type") or "function"
    if kind not in ("function", "custom"):
        raise unusable("a tool that only the server can run")
    given = _without_padding(tool.get(kind) or tool)
    function = {"parameters" if name == "input_schema" else name: given[name] for name in given if name != "type"}
    if not function.get("name"):
        raise unusable(MALFORMED)
    if kind == "custom" and "parameters" not in function:
        function = {name: function[name] for name in ("name", "description") if name in function}
        function["parameters"] = _CUSTOM_PARAMETERS
    return {"type": "function", "function": function}


def without_nulls(value: Any) -> Any:
    """Less the keys whose value is null, at any depth. JSON text stays as it is, since nothing has padded that."""
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def _without_padding(schema: Any) -> Any:
    """In a schema, null means something only as a default or a constant."""
    if not isinstance(schema, dict):
        return schema
    kept = (name for name, each in schema.items() if each is not None or name in ("default", "const"))
    return {name: _without_padding(schema[name]) for name in kept}


def _turn_of(item: dict[str, Any]) -> dict[str, Any]:
    if "role" in item:
        return item
    if item["type"] in ("function_call", "custom_tool_call"):
        kind = "function" if item["type"] == "function_call" else "custom"
        return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "type": kind, kind: item}]}
    if item["type"] in ("function_call_output", "custom_tool_call_output"):
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item["output"]}
    if item["type"] == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        return {"role": "assistant", _REASONING_FIELDS[0]: "\n".join(part["text"] for part in parts)}
    if item["type"] == "item_reference":
        raise unusable("earlier turns or a prompt that only the server has")
    # Such as web_search_call.
    raise unusable("a tool that only the server can run" if item["type"].endswith("_call") else MALFORMED)


def _continues(earlier: Mapping[str, Any], turn: Mapping[str, Any], is_item: bool) -> bool:
    """Two whole messages from the assistant were sent as two, unless the first still waits for its calls' results."""
    if not earlier["role"] == turn["role"] == "assistant":
        return False
    would_lose_a_part = (earlier.get("content") and turn.get("content")) or (
        reasoning_of(earlier) and reasoning_of(turn)
    )
    return not would_lose_a_part and bool(is_item or earlier.get("tool_calls") or not earlier.get("content"))


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    if turn.get("images") or turn.get("audio"):
        raise unusable(_NOT_TEXT)
    message = {"role": ROLES[turn["role"]], "content": text_of(turn.get("content") or turn.get("refusal"))}
    message |= {name: turn[name] for name in ("name", "tool_call_id") if turn.get(name)}
    calls = turn.get("tool_calls") or ([{"function": turn["function_call"]}] if turn.get("function_call") else [])
    return message | reasoning_of(turn) | ({"tool_calls": [*map(_tool_call, calls)]} if calls else {})


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    if call.get("type") == "custom":
        name, arguments = call["custom"]["name"], {"input": call["custom"].get("input") or ""}
    else:
        name, arguments = call["function"]["name"], decoded(call["function"].get("arguments") or {})
    if not isinstance(arguments, dict):
        raise unusable("a tool call whose arguments are not JSON")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}
