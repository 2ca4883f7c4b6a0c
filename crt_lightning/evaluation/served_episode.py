"""Plays one episode against a server: the tools run here, and each turn is one request."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from crt_lightning.core.calls import Call, Malformed, calls_in, tagged_json
from crt_lightning.core.problem import Problem
from crt_lightning.core.transcript import Turn
from crt_lightning.episodes.episode import Episode
from crt_lightning.results.rows import Reply

# Is given the problem with its messages so far, the turn's number, and the tokens that are used up.
Ask = Callable[[Problem, int, int], Reply]


def converse(ask: Ask, cap: int | None, tags: tuple[str, str], episode: Episode) -> Reply:
    """A request that is refused or that fails stands for the whole episode."""
    problem, replies = episode.session.submit(episode.begin).result(), list[Reply]()
    used = 0
    while not episode.ending:
        replies.append(reply := ask(problem, len(replies), used))
        if not reply.is_answered:
            return replace(reply, length=sum(each.length for each in replies))
        read, calls = reply.prompt_tokens or 0, _calls_of(reply, tags)
        used = max(read - (replies[0].prompt_tokens or 0), used) + reply.length
        episode.note(Turn(reply.text, read, reply.length), calls, reply.truncated)
        if calls and not episode.ending:
            uses = episode.session.submit(episode.run, calls).result()
            turn = _as_sent_back(reply.message or {}, calls, len(replies))
            results = (
                {"role": "tool", "tool_call_id": call["id"], "content": use.result}
                for call, use in zip(turn["tool_calls"], uses, strict=False)
            )
            problem = replace(problem, messages=[*problem.messages, turn, *results])
            if cap and used >= cap:
                episode.cut_off()

    def total(name: str) -> Any:
        values = [getattr(each, name) for each in replies]
        return None if None in values else sum(values)

    transcript = episode.session.submit(episode.transcript).result()
    return replace(
        reply,
        text=transcript.answer,
        truncated=transcript.is_cut_off,
        transcript=transcript,
        prompt_tokens=replies[0].prompt_tokens,
        retried_tokens=sum(each.retried_tokens or 0 for each in replies) or None,
        reasoning_is_estimated=any(each.reasoning_is_estimated for each in replies),
        **{name: total(name) for name in ("length", "reasoning_tokens", "seconds")},
    )


def _calls_of(reply: Reply, tags: tuple[str, str]) -> list[Call] | None:
    """None if the turn is malformed. So is a call that the server left in the text, since no client would run it."""
    try:
        calls = calls_in(reply.text, "", tagged_json(tags))
    except Malformed:
        return None
    return calls if len(calls) == len((reply.message or {}).get("tool_calls") or []) else None


def _as_sent_back(message: Mapping[str, Any], calls: list[Call], number: int) -> dict[str, Any]:
    """The server's own message, with its reasoning and any signature, and with an id for each call."""
    sent = [
        {"type": "function", **own, "id": own.get("id") or f"c{number:04}{place:04}"}
        | {"function": {"name": call.name, "arguments": call.arguments}}
        for place, (own, call) in enumerate(zip(message["tool_calls"], calls, strict=True))
    ]
    stated = {name: value for name, value in message.items() if value}
    return stated | {"role": "assistant", "content": message.get("content") or "", "tool_calls": sent}
