"""How a model's turns are joined in an episode: how it writes a call, and what comes before its next turn."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.core import calls
from crt_lightning.core.calls import Call, Malformed, ResponseTemplate
from crt_lightning.models.template import ASKED, QUESTION, Template
from crt_lightning.models.tool_calls import ARGUMENT, CALL, CALLED, TOOLS, ToolForm

_LOOKS_LIKE_A_TAG = re.compile(r"<\S+>|\[/?[A-Z_]+\]")


def response_template(template: Template, form: ToolForm, tags: tuple[str, str]) -> ResponseTemplate | None:
    """The tokenizer's own, or else the one of ours that reads a call back as the chat template writes it."""
    if own := getattr(template.tokenizer, "response_template", None):
        return own
    asked, called = (
        template.prompt(chat, tools=TOOLS).rpartition(QUESTION)[2] for chat in ([ASKED], form.applied_to(CALLED))
    )
    if called.removeprefix(asked).lstrip().startswith('{"name"'):
        return calls.bare_json(tags)
    for candidate in (calls.tagged_json(tags), calls.tagged_parameters(tags)):
        with suppress(Malformed):
            if calls.calls_in(called, "", candidate) == [Call(**CALL["function"])]:
                return candidate
    return None


def control_tokens(template: Template) -> list[str]:
    """The added tokens that are special, or that look like tags. Others are pieces of ordinary text."""
    added = template.tokenizer.added_tokens_decoder.values()
    return [
        each.content
        for each in added
        if each.content[1:] and (each.special or _LOOKS_LIKE_A_TAG.fullmatch(each.content))
    ]


class Bridge:
    """Gives the tokens to append after a turn that called tools, up to where the model goes on.

    The turn itself is never rendered, since a template may drop its reasoning or space its JSON differently. A made-up
    turn stands in for it, and what the template prints after that turn's end token is the bridge.
    """

    def __init__(self, template: Template, form: ToolForm, end_tokens: Sequence[int]) -> None:
        self._template, self._form = template, form
        endings = template.tokenizer.convert_ids_to_tokens(list(end_tokens))
        self._ending = re.compile("|".join(map(re.escape, endings)))

    def after(
        self, uses: Sequence[tuple[str, str]], chat: Sequence[Mapping[str, Any]], tools: Sequence[Any], **arguments: Any
    ) -> tuple[str, list[int]]:
        """As text and as tokens. `uses` are each call's tool and result.

        `chat` began the episode, and its system message may switch thinking off.
        """
        made_up: list[dict[str, Any]] = [
            {"id": f"zq{place:07}", "type": "function", "function": {"name": name, "arguments": {}}}
            for place, (name, _) in enumerate(uses)
        ]
        made_up[-1]["function"]["arguments"] = CALL["function"]["arguments"]
        results = (
            {"role": "tool", "name": name, "tool_call_id": call["id"], "content": result}
            for (name, result), call in zip(uses, made_up, strict=True)
        )
        system = [dict(turn) for turn in chat[:1] if turn["role"] == "system"]
        turns = [*system, ASKED, {"role": "assistant", "content": "", "tool_calls": made_up}, *results]
        rest = self._template.prompt(self._form.applied_to(turns), tools=tools, **arguments).partition(ARGUMENT)[2]
        ending = self._ending.search(rest)
        require(ending, "the model's chat template cannot show a tool's result after a call, so it cannot use tools")
        assert ending
        # With the end token before it, the text is split as it would be in the whole chat.
        ids = self._template.tokenizer.encode(rest[ending.start() :], add_special_tokens=False, verbose=False)
        return rest[ending.end() :], ids[1:]
