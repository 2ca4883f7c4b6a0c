"""A chat template that can be tried on made-up chats, to see what it does with them."""

import datetime
import json
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import Environment, TemplateError
from transformers import PreTrainedTokenizerBase

# Words that no template holds, so that they can be found in what it prints.
QUESTION, THOUGHT, ANSWER = "zq-question", "zq-thought", "zq-answer"
ASKED = {"role": "user", "content": QUESTION}
ANSWERED = {"role": "assistant", "content": ANSWER}
# Two renderings must not differ because a template prints the time.
_ANY_DAY = datetime.date(2025, 1, 31)
_TESTS_FOR_NULL_CONTENT = re.compile(r"content\W* (?:is (?:not )?|[!=]= )none", re.IGNORECASE)
# Transformers 5.27 drops a message's null content, and these templates show a tool call only beside one.
_RESTORING_NULL_CONTENT = (
    "{% set crt = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set crt.turns = crt.turns + [dict(turn, content=turn.get('content'))] %}"
    "{% endfor %}{% set messages = crt.turns %}\n"
)


def pinned_template(
    tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any], day: datetime.date | None
) -> dict[str, str]:
    """The further argument with which `apply_chat_template` takes `day` for today, and keeps null content."""
    template = tokenizer.get_chat_template(*map(arguments.get, ("chat_template", "tools")))
    if _TESTS_FOR_NULL_CONTENT.search(template):
        template = _RESTORING_NULL_CONTENT + template
    return {"chat_template": _with_clock(template, day) if day else template}


@lru_cache(maxsize=16)
def _with_clock(template: str, day: datetime.date) -> str:
    """A macro hides the `strftime_now` of Transformers, which would turn a function among the arguments into text."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
    loop = "{% for code, value in " + json.dumps({code: day.strftime(code) for code in codes}) + ".items() %}"
    body = "{% set it = namespace(text=form) %}" + loop + "{% set it.text = it.text.replace(code, value) %}{% endfor %}"
    return "{% macro strftime_now(form) %}" + body + "{{ it.text }}{% endmacro %}\n" + template


@dataclass(frozen=True)
class Template:
    """`arguments` are the user's chat_template_kwargs, which may hold another template."""

    tokenizer: PreTrainedTokenizerBase
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        """Empty for a model that has none."""
        try:
            return self.tokenizer.get_chat_template(*map(self.arguments.get, ("chat_template", "tools"))) or ""
        except ValueError:
            return ""

    @cached_property
    def names(self) -> list[str]:
        """Every name in its code, in order. Its variables are among them."""
        try:
            return list(dict.fromkeys(word for _, kind, word in Environment().lex(self.text) if kind == "name"))
        except TemplateError:
            return []

    def prompt(self, chat: Sequence[Mapping[str, Any]] = (ASKED,), /, **further: Any) -> str:
        """What the model would continue. Empty if the template refuses the chat."""
        return self._rendered(chat, further | {"add_generation_prompt": True})

    def transcript(self, chat: Sequence[Mapping[str, Any]]) -> str:
        """The chat as the model was trained on it. Empty if the template refuses it."""
        return self._rendered(chat, {"add_generation_prompt": False})

    def _rendered(self, chat: Sequence[Mapping[str, Any]], further: dict[str, Any]) -> str:
        apply: Any = self.tokenizer.apply_chat_template
        arguments = {**self.arguments, **further, "tokenize": False}
        try:
            return apply(list(chat), **arguments | pinned_template(self.tokenizer, arguments, _ANY_DAY))
        except Exception:  # a template is a program, and may raise anything on a chat that it does not expect
            return ""
