"""Turns questions into the model's own chat format, and into token ids."""

import datetime
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import CRTError, nearest, require
from crt_lightning.core.condition import Condition
from crt_lightning.core.problem import Problem
from crt_lightning.data.readers.chats import with_one_system_message
from crt_lightning.data.readers.own_fields import template_arguments
from crt_lightning.data.readers.table import Row
from crt_lightning.data.readers.text import Messages
from crt_lightning.grading.interface import THINK_TAGS
from crt_lightning.models.conventions import Conventions
from crt_lightning.models.logged_turns import TurnForm
from crt_lightning.models.template import ANSWER, ASKED, pinned_template
from crt_lightning.models.tool_calls import ToolForm, uses_tools
from crt_lightning.settings.production import (
    ASKING_FOR_TAGS,
    DEFAULT_SYSTEM_PROMPT,
    DEFAULT_USER_PROMPT,
    QUESTION,
    Production,
)

_NAMING_NO_TAGS = "Work the problem out before you answer it. Write your answer between <answer> and </answer>."
_DEFAULT_IN_ANY_WORDING = re.compile(ASKING_FOR_TAGS.format(r"\S+", r"\S+") + f"|{_NAMING_NO_TAGS}")
# Braces after a command, another brace or a script sign are LaTeX, as in \boxed{answer} and \frac{a}{b}.
_PLACEHOLDER = re.compile(r"(?<![\w\\}^])\{[A-Za-z_][\w.]*\}")
_CLOSING_TAG = re.compile(r"[^\w\s]/[\w:]+[^\w\s]")

_Offered = Callable[[Mapping[str, Any]], list[dict[str, Any]]]


@dataclass(frozen=True)
class PromptFormat:
    """A template that prints the date prints `date`, or today's if that is None.

    One that `adapts` puts tool calls into the form that the template shows, and lets `suited_to` reword the default.
    `offered` gives the schemas of the tools that will be run for a row, from its columns.
    """

    system_prompt: str | None
    user_prompt: str
    chat_template_kwargs: Mapping[str, Any]
    date: datetime.date | None = None
    adapts: bool = True
    offered: _Offered | None = None

    @classmethod
    def of(cls, production: Production, offered: _Offered | None = None) -> "PromptFormat":
        arguments, date = production.chat_template_kwargs or {}, parse_date(production.date, "data.date")
        return cls(production.system_prompt, production.user_prompt, arguments, date, production.adapt_prompts, offered)

    def conventions(self, tokenizer: PreTrainedTokenizerBase) -> Conventions:
        return Conventions(tokenizer, self.chat_template_kwargs)

    def suited_to(self, tokenizer: PreTrainedTokenizerBase) -> "PromptFormat":
        """The default system prompt names the model's own tags, or none where naming them would do harm."""
        if not self.adapts or self.system_prompt != DEFAULT_SYSTEM_PROMPT:
            return self
        conventions = self.conventions(tokenizer)
        opening, closing = conventions.reasoning_tags or THINK_TAGS
        named = ASKING_FOR_TAGS.format(opening, closing)
        # Other delimiters are the chat format's control tokens, which have no place inside a message.
        are_plain = closing.replace("/", "") == opening
        is_safe = are_plain and not _garbled_tags(named, conventions)
        return replace(self, system_prompt=named if is_safe else _NAMING_NO_TAGS)

    def tool_form(self, chats: Iterable[Messages], tokenizer: PreTrainedTokenizerBase | None) -> ToolForm:
        is_needed = self.adapts and any(map(uses_tools, chats))
        return self.conventions(tokenizer).tool_form if is_needed and tokenizer is not None else ToolForm()

    def describe_conventions(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Says what a user might not expect of this model, and warns where its template defeats a setting."""
        conventions = self.conventions(tokenizer)
        if (tags := conventions.reasoning_tags) and tags != THINK_TAGS:
            say(f"The model reasons between {tags[0]} and {tags[1]}")
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        if garbled := _garbled_tags(self.system_prompt or "", conventions):
            warn(
                f"the model's chat template alters {', '.join(garbled)} in the system_prompt, and may take it for a "
                "switch. Reword the system_prompt"
            )
        if not conventions.thinking_switch:
            return
        name, off = conventions.thinking_switch
        if name not in self.chat_template_kwargs:
            if conventions.template.prompt() == conventions.template.prompt(**{name: off}):
                say(f"The chat template has thinking off. {name} in chat_template_kwargs is its switch")
        elif conventions.template.prompt(chat := [*system, ASKED]) and not conventions.heeds_switch(chat):
            warn(f"chat_template_kwargs: the system_prompt overrides {name}, so that has no effect")

    def prints_date(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return "strftime_now" in f"{tokenizer.chat_template} {self.chat_template_kwargs.get('chat_template')}"

    def warn_of_unused_parts(self, tokenizer: PreTrainedTokenizerBase) -> None:
        texts = {"system_prompt": self.system_prompt or "", "user_prompt": self.user_prompt.replace(QUESTION, "")}
        for setting, text in texts.items():
            if unknown := ", ".join(dict.fromkeys(_PLACEHOLDER.findall(text))):
                warn(
                    f"the {setting} is sent with {unknown} as it stands. The only placeholders are {QUESTION} in "
                    "user_prompt and {budget} in budget_prompt"
                )
        if not (
            self.chat_template_kwargs and (tokenizer.chat_template or "chat_template" in self.chat_template_kwargs)
        ):
            return
        read = set(self.conventions(tokenizer).template.names)
        read |= inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        for name in sorted(self.chat_template_kwargs.keys() - read):
            hint = f". Did you mean {near}?" if (near := nearest(name, sorted(read), ".")) else ""
            warn(f"chat_template_kwargs: the model's chat template never reads {name}, so it has no effect{hint}")

    def warn_if_ignored(self, chats: int) -> None:
        """`chats` is the number of rows that bring their own messages."""
        is_own = {
            "system_prompt": bool(self.system_prompt)
            and not _DEFAULT_IN_ANY_WORDING.fullmatch(self.system_prompt or ""),
            "user_prompt": self.user_prompt not in (QUESTION, DEFAULT_USER_PROMPT),
        }
        if chats and (ignored := " or ".join(setting for setting in is_own if is_own[setting])):
            warn(f"{chats:,} rows are chats, which are sent with their own messages and ignore the {ignored}")

    def template(self, tokenizer: PreTrainedTokenizerBase) -> str:
        require(
            tokenizer.chat_template or "chat_template" in self.chat_template_kwargs,
            "the model has no chat template. Name a chat model, or give a template as the chat_template of "
            "data.chat_template_kwargs (--chat_template_kwargs in evaluate); docs/models.md has one",
        )
        return tokenizer.get_chat_template(*map(self.chat_template_kwargs.get, ("chat_template", "tools")))

    def under(
        self, condition: Condition, problems: Sequence[Problem], tokenizer: PreTrainedTokenizerBase | None
    ) -> list[Problem]:
        """The same problems, asked in another way."""
        asked = [replace(problem, condition=condition) for problem in problems]
        changes_prompts = condition.instruction or condition.template_arguments
        return self.rendered(asked, tokenizer) if changes_prompts else asked

    def rendered(self, problems: Sequence[Problem], tokenizer: PreTrainedTokenizerBase | None) -> list[Problem]:
        """With their prompts made anew from their messages. A condition wins over a row's own template arguments."""
        arguments = [template_arguments(each.request) | each.condition.template_arguments for each in problems]
        prompts = self.render([each.chat for each in problems], tokenizer, [each.tools for each in problems], arguments)
        return [replace(each, prompt=text, prompt_ids=ids) for each, (text, ids) in zip(problems, prompts, strict=True)]

    def render(
        self,
        chats: Sequence[Messages],
        tokenizer: PreTrainedTokenizerBase | None,
        tools: Sequence[list[dict[str, Any]]] = (),
        own_arguments: Sequence[Mapping[str, Any]] = (),
    ) -> list[tuple[str, list[int]]]:
        """With no tokenizer a server will apply the template, and a grader gets only the messages' text.

        `tools` and `own_arguments` have an entry for each chat, or are empty. The latter are for the template.
        """
        if tokenizer is None:
            return [("\n\n".join(turn["content"] for turn in chat), []) for chat in chats]
        self.template(tokenizer)
        chats = list(map(self.tool_form(chats, tokenizer).applied_to, chats))

        def apply(chat: Any, further: Mapping[str, Any]) -> Any:
            arguments = {**self.chat_template_kwargs, **further}
            arguments |= pinned_template(tokenizer, arguments, self.date)
            arguments |= {"add_generation_prompt": True, "tokenize": False}
            return tokenizer.apply_chat_template(chat, **arguments)

        further = [
            {**(own or {}), **({"tools": offered} if offered else {})}
            for _, own, offered in zip_longest(chats, own_arguments, tools)
        ]
        try:
            if all(each == further[0] for each in further):
                prompts = apply(list(chats), further[0] if further else {})
            else:
                prompts = [*map(apply, chats, further)]
        except (TemplateError, TypeError) as error:
            hint = " If it takes no system message, set data.system_prompt to null." if self.system_prompt else ""
            raise CRTError(f"the model's chat template refuses the prompt: {error}.{hint}") from error
        # The template has written any BOS already.
        ids = tokenizer(prompts, add_special_tokens=False, verbose=False)["input_ids"]
        return list(zip(prompts, ids, strict=True))

    def chats(self, rows: Sequence[Row], tokenizer: PreTrainedTokenizerBase | None) -> list[Messages]:
        """Each row's messages. With no tokenizer they stay as they were logged, and a server adapts them."""
        chats = [self._messages(row) for row in rows]
        if tokenizer is None or not any(row.is_adaptable for row in rows):
            return chats
        form = TurnForm.of(self.conventions(tokenizer).template, self.conventions(tokenizer).tool_form)
        return [_adapted(chat, form) if row.is_adaptable else chat for row, chat in zip(rows, chats, strict=True)]

    def _messages(self, row: Row) -> Messages:
        """A row that brings its own is sent without the prompts."""
        if row.messages:
            return row.messages
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        # Not str.format: prompts hold braces of their own.
        return [*system, {"role": "user", "content": self.user_prompt.replace(QUESTION, row.question)}]


def _adapted(chat: Messages, form: TurnForm) -> Messages:
    needs_merging = not form.shows_later_system_messages and any(turn["role"] == "system" for turn in chat[1:])
    return [*map(form.with_reasoning, with_one_system_message(chat) if needs_merging else chat)]


def _garbled_tags(system_prompt: str, conventions: Conventions) -> list[str]:
    """The closing tags that a template breaks by taking a switch such as /think out of the system message."""
    prompt = conventions.template.prompt([{"role": "system", "content": system_prompt}, ASKED])
    plain = conventions.template.prompt([{"role": "system", "content": ANSWER}, ASKED])
    tags = dict.fromkeys(_CLOSING_TAG.findall(system_prompt)) if prompt and ANSWER in plain else {}
    return [tag for tag in tags if prompt.count(tag) <= plain.count(tag)]


def parse_date(value: str | datetime.date | None, setting: str) -> datetime.date | None:
    try:
        return None if value is None else datetime.date.fromisoformat(str(value))
    except ValueError as error:
        raise CRTError(f"{setting} must be a date such as 2025-01-31, or null, not {value}") from error
