"""A chat template that can be tried on made-up chats, to see what it does with them."""

import datetime
import json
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


def on_day(tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any], day: datetime.date) -> dict[str, str]:
    """The further argument with which `apply_chat_template` takes this day for today."""
    template = tokenizer.get_chat_template(*map(arguments.get, ("chat_template", "tools")))
    return {"chat_template": _with_clock(template, day)}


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
            return apply(list(chat), **arguments | on_day(self.tokenizer, arguments, _ANY_DAY))
        except Exception:  # a template is a program, and may raise anything on a chat that it does not expect
            return ""
