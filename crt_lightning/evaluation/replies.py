"""Reads what a chat endpoint sent as one of four kinds of reply: answered, cut off, refused or failed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from crt_lightning.base.chat import text_of
from crt_lightning.base.redaction import redacted
from crt_lightning.core.calls import tagged, with_arguments_decoded
from crt_lightning.results.rows import Reply

_LOOPED = "repetition"
_CUT_OFF = {"length", "max_tokens", "model_length", "model_context_window_exceeded", _LOOPED}
_REFUSED = {"content_filter", "refusal", "safety", "recitation", "sensitive"}
# Any other reason, such as abort or error, is a failure.
_ENDED = {"", "stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence", "tool_use"}
_THOUGHT_FIELDS = ("reasoning", "reasoning_content", "thinking", "reasoning_details", "thinking_blocks")
_THOUGHT_PARTS = ("thinking", "reasoning")


def refused(cause: str) -> Reply:
    return Reply(text="", length=0, truncated=False, refusal=cause)


def failed(cause: str, status: int | None = 200, length: int = 0) -> Reply:
    return Reply(text="", length=length, truncated=False, failure=cause, status=status)


def read_reply(completion: Any, tags: tuple[str, str]) -> Reply:
    """Reasoning that came apart from the answer goes back between the tags, where the grader expects it."""
    try:
        choice, counts = completion["choices"][0], _counts(completion.get("usage") or {})
        message, finish = choice["message"], str(choice.get("finish_reason") or "").lower()
        text = _text(message, tags)
    except (LookupError, TypeError, ValueError, AttributeError):
        return failed(f"no chat completion: {completion}")
    if error := completion.get("error") or choice.get("error"):
        return failed(f"an error: {error}", length=counts["length"])
    if finish in _REFUSED or message.get("refusal"):
        return replace(refused(str(message.get("refusal") or f"finish_reason {finish}")), **counts)
    if finish not in _ENDED | _CUT_OFF:
        return failed(f"finish_reason {finish}", length=counts["length"])
    served_by = redacted(str(completion["model"])) if completion.get("model") else None
    ending: dict[str, Any] = {"truncated": finish in _CUT_OFF, "looped": finish == _LOOPED}
    reply = Reply(text=text, served_by=served_by, message=message, **ending, **counts)
    before, closed, _ = text.rpartition(tags[1])
    thought = before.split(tags[0], 1)[-1] if closed else text.partition(tags[0])[2]
    if thought and not reply.reasoning_tokens:
        estimate = round(reply.length * len(thought) / len(text))
        return replace(reply, reasoning_tokens=estimate, reasoning_is_estimated=True)
    return reply


def _counts(usage: Mapping[str, Any]) -> dict[str, Any]:
    """A count that is absent is 0."""

    def first(within: Mapping[str, Any], *names: str) -> int:
        return next((max(int(within[name]), 0) for name in names if within.get(name)), 0)

    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    prompt, length = first(usage, "prompt_tokens", "input_tokens"), first(usage, "completion_tokens", "output_tokens")
    reasoning = first(details, "reasoning_tokens") or first(usage, "reasoning_tokens", "thoughts_token_count")
    # Some servers leave the reasoning out of completion_tokens, although they bill it.
    length = max(length + reasoning * (reasoning > length), first(usage, "total_tokens") - prompt if prompt else 0)
    return {"length": length, "prompt_tokens": prompt, "reasoning_tokens": reasoning}


def _text(message: Mapping[str, Any], tags: tuple[str, str]) -> str:
    content = message.get("content")
    calls = (call.get("function") or call[call["type"]] for call in message.get("tool_calls") or [])
    answer = "\n".join(filter(None, [text_of(content), *(tagged(with_arguments_decoded(call)) for call in calls)]))
    parts = [part for part in content if part["type"] in _THOUGHT_PARTS] if isinstance(content, list) else []
    # A server may give the same thought in several fields.
    thoughts = ("".join(_strings(each)) for each in (*map(message.get, _THOUGHT_FIELDS), parts))
    if thought := next(filter(None, thoughts), ""):
        return f"{tags[0]}{thought}{tags[1]}{answer}" if answer else f"{tags[0]}{thought}"
    return answer


def _strings(thought: Any) -> Iterator[str]:
    if isinstance(thought, str):
        yield thought
    elif isinstance(thought, list | dict):
        keys = ("text", "summary", *_THOUGHT_PARTS)
        for inner in thought if isinstance(thought, list) else map(thought.get, keys):
            yield from _strings(inner)
