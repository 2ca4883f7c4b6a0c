"""Finds the request in a row of a log, and reads it: OpenAI-style messages, or a body for either of OpenAI's APIs."""

import json
import re
from collections.abc import Mapping
from typing import Any

from crt_lightning.base.text import SURROGATE
from crt_lightning.data.readers import chats, cuts, replies
from crt_lightning.data.readers.columns import find_column
from crt_lightning.data.readers.json_text import decoded, unwrapped
from crt_lightning.data.readers.table import REQUEST_COLUMNS, Exchange
from crt_lightning.data.readers.text import Messages, OtherEvent, UnusableRow

NO_REQUEST = ""

_NOT_WHOLE = "a request or chat messages as text that is not whole JSON"
# A request that was cut, or printed in Python's notation. nginx writes a quote as \x22 unless told otherwise.
_QUOTE = r"""(?:\\*["']|\\x22)"""
_BROKEN_REQUEST = re.compile(
    rf"""\s*"?(?:\[\s*\{{\s*{_QUOTE}(?:role|content){_QUOTE}|\{{\s*{_QUOTE}model{_QUOTE}"""
    rf"""|\{{.*?{_QUOTE}(?:messages|role|instructions){_QUOTE})\s*:""",
    re.DOTALL,
)
_OPENS_JSON = re.compile(rf"""\s*"?(?:\[\s*)?\{{\s*(?:{_QUOTE}|$)""")
# What a web server logs as `request`: the request line, a part of it, or a dash for none.
_REQUEST_LINE = re.compile(r"(?:(?:[A-Z]{3,7} )?(?:https?:/)?/\S*|[A-Z]{3,7} \S+(?= HTTP/))(?: HTTP/[\d.]+)?|-")
_ROUTE_COLUMNS = (
    "url",
    "path",
    "uri",
    "request_uri",
    "endpoint",
    "call_type",
    "request",
    "request.url",
    "request.path",
)
_OTHER_ROUTE = re.compile(r"(?:(?:[A-Z]+ )?\S*/|a)?(?:embeddings?|moderations?|rerank|speech)(?:\?\S*)?(?: HTTP/\S+)?")
_OTHER_MODEL = re.compile(r"(?i)embed|moderation|rerank|\btts\b")


def has_request_column(record: Mapping[str, Any], where: str) -> bool:
    """`body` does not count, since a table may have a passage there."""
    return bool(find_column(record, REQUEST_COLUMNS[:-1], where)[0])


def is_from_proxy(record: Mapping[str, Any], where: str) -> bool:
    request = decoded(find_column(record, ["request"], where)[1])
    is_http = isinstance(request, dict) or _REQUEST_LINE.fullmatch(str(request).strip())
    return bool(is_http or find_column(record, ["request_body"], where)[0])


def holds_request(value: Any) -> bool:
    """Messages or a request's body, which may be JSON text, and need not be whole."""
    body = unwrapped(value)
    if isinstance(body, str):
        return bool(_BROKEN_REQUEST.match(body))
    if not isinstance(body, dict):
        return isinstance(body, list) and any(map(_is_message, body))
    if body.get("messages") is not None or _is_message(body) or isinstance(body.get("contents"), list):
        return True
    # A question may itself be JSON that has an `input`, and a tracer may have wrapped a request in its own fields.
    is_for_responses = body.keys() & {"model", "instructions", "tools"} or body.keys() == {"input"}
    inner = (each for each in body.values() if isinstance(each, dict | list))
    return bool("input" in body and is_for_responses) or any(map(holds_request, inner))


def request_of(record: Mapping[str, Any], where: str, takes_text: bool) -> Any:
    """From whichever of its columns holds one, or None. Only `request` may be plain text."""
    found = {name: cell[1] for name in REQUEST_COLUMNS if (cell := find_column(record, [name], where))[0]}
    if whole := [value for value in found.values() if holds_request(value) and not isinstance(unwrapped(value), str)]:
        return whole[0]
    for name, value in found.items():
        body = unwrapped(value)
        is_torn = isinstance(body, str) and name != "body" and _OPENS_JSON.match(body)
        is_chat = name != "body" and isinstance(body, list) and body
        if holds_request(value) or is_torn or is_chat or (isinstance(body, dict) and "input" in body):
            return value
    text = found.get("request")
    if not (takes_text and isinstance(decoded(text), str)) or "request_body" in found:
        return None
    return None if _REQUEST_LINE.fullmatch(str(text).strip()) else text


def exchange_of(request: Any, record: Mapping[str, Any], where: str) -> Exchange:
    """`request` is one of the record's values. Raises `UnusableRow` if the prompt cannot be had as it was sent."""
    try:
        return _exchange(unwrapped(request), record, where)
    except UnusableRow as error:
        raise type(error)(f"{where} has {error.flaw}", error.flaw) from None
    except (LookupError, TypeError, AttributeError):
        raise UnusableRow(f"{where} has {chats.MALFORMED}", chats.MALFORMED) from None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and ("content" in value or str(value["role"]) in chats.ROLES)


def _exchange(body: Any, record: Mapping[str, Any], where: str) -> Exchange:
    items, system = _items_of(body, record, where), _part("system", body, record, where)
    if system and isinstance(system, str | list) and items[0].get("role") not in ("system", "developer"):
        items.insert(0, {"role": "system", "content": system})
    turns, ending = chats.turns_of(items), []
    while turns and turns[-1]["role"] == "assistant":
        ending.append(turns.pop())
    messages = chats.messages_of(turns)
    offered = _part("tools", body, record, where) or _part("functions", body, record, where)
    tools = [chats.tool_of(each) for each in decoded(offered) or []]
    if SURROGATE.search(sent := json.dumps([messages, tools], ensure_ascii=False)):
        raise chats.unusable("half of an escaped character")
    cuts.require_whole(sent, where)
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in messages):
        raise chats.unusable("no message from the user")
    reply, remark = _reply(ending, record, where)
    return Exchange(messages, tools, reply, remark=remark or cuts.remark_on(messages))


def _reply(ending: Messages, record: Mapping[str, Any], where: str) -> tuple[str, str]:
    """With any remark on the row. `ending` has the assistant's turns at the end of the messages, the last first."""
    own = replies.text_of(ending[0]) if ending and replies.is_whole(record) else ""
    if not replies.has_response(record, where):
        return own, ""
    reply = replies.logged_reply(record, where)
    # Beside another response, the assistant's message was only the beginning of one, and the response is the rest.
    if own and reply and own.strip() not in reply:
        return "", "without the beginning of a reply that its request supplied"
    return reply, ""


def _part(name: str, body: Any, record: Mapping[str, Any], where: str) -> Any:
    """One that goes beside the messages, in the request or in the row."""
    if isinstance(body, dict):
        return body.get(name)
    outer = (unwrapped(find_column(record, [each], where)[1]) for each in ("request", "body", "model_parameters"))
    found = (find_column(each, [name], where)[1] for each in (record, *outer) if isinstance(each, dict))
    return next(filter(None, found), None)


def _items_of(body: Any, record: Mapping[str, Any], where: str) -> Messages:
    """Messages, among which the Responses API has tool calls, their results and reasoning as items of their own."""
    if not body:
        raise OtherEvent("", "no request")
    if isinstance(body, str):
        if _BROKEN_REQUEST.match(body) or _OPENS_JSON.match(body):
            raise chats.unusable(_NOT_WHOLE)
        return [{"role": "user", "content": body}]
    if not isinstance(body, dict):
        return list(body)
    if "role" in body:
        return [body]
    if (messages := decoded(body.get("messages"))) is not None:
        if isinstance(messages, str):
            raise chats.unusable(_NOT_WHOLE)
        return list(messages)
    if body.get("previous_response_id") or body.get("conversation") or isinstance(body.get("prompt"), dict):
        raise chats.unusable("earlier turns or a prompt that only the server has")
    if _is_for_another_route(body, record, where):
        raise OtherEvent("", "a request for embeddings or something else that is no chat")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    given = body["input"]
    return system + ([{"role": "user", "content": given}] if isinstance(given, str) else list(given))


def _is_for_another_route(body: Mapping[str, Any], record: Mapping[str, Any], where: str) -> bool:
    """Embeddings, moderation and speech take an `input`, as the Responses API does."""
    routes = (find_column(record, [name], where)[1] for name in _ROUTE_COLUMNS)
    response = replies.response_of(record, where)
    return bool(
        _OTHER_MODEL.search(str(body.get("model")))
        or body.keys() & {"encoding_format", "dimensions", "voice"}
        or (isinstance(body["input"], list) and not any(isinstance(item, dict) for item in body["input"]))
        or any(isinstance(route, str) and _OTHER_ROUTE.fullmatch(route) for route in routes)
        or (isinstance(response, dict) and response.keys() & {"data", "results"})
    )
