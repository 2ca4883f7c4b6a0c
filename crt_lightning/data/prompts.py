"""Turns questions into the model's own chat format, and into token ids."""

import datetime
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jinja2 import Environment, TemplateError
from transformers import PreTrainedTokenizerBase

from crt_lightning.base.console import warn
from crt_lightning.base.errors import CRTError, nearest, require
from crt_lightning.data.readers.logs import Messages
from crt_lightning.data.readers.rows import Row
from crt_lightning.rollouts import Problem

QUESTION = "{question}"
DEFAULT_SYSTEM_PROMPT = (
    "Work the problem out before you answer it. Write your reasoning between <think> and </think>, "
    "and then your answer between <answer> and </answer>."
)
DEFAULT_USER_PROMPT = QUESTION + "\n\nGo one step at a time, and put the final answer in \\boxed{}."
# Braces after a command, another brace or a script sign are LaTeX, as in \boxed{answer} and \frac{a}{b}.
_PLACEHOLDER = re.compile(r"(?<![\w\\}^])\{[A-Za-z_][\w.]*\}")


@dataclass(frozen=True)
class PromptFormat:
    """A template that prints the date prints `date`, or today's if that is None."""

    system_prompt: str | None
    user_prompt: str
    chat_template_kwargs: Mapping[str, Any]
    date: datetime.date | None = None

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
        read = {word for _, kind, word in Environment().lex(self.template(tokenizer)) if kind == "name"}
        read |= inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        for name in sorted(self.chat_template_kwargs.keys() - read):
            hint = f". Did you mean {near}?" if (near := nearest(name, sorted(read), ".")) else ""
            warn(f"chat_template_kwargs: the model's chat template never reads {name}, so it has no effect{hint}")

    def warn_if_ignored(self, chats: int) -> None:
        """`chats` is the number of rows that bring their own messages."""
        is_own = {
            "system_prompt": self.system_prompt not in (None, "", DEFAULT_SYSTEM_PROMPT),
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

    def rendered_with(
        self, arguments: Mapping[str, Any], problems: Sequence[Problem], tokenizer: PreTrainedTokenizerBase | None
    ) -> list[Problem]:
        """The problems' messages again, with further arguments for the chat template."""
        own = replace(self, chat_template_kwargs={**self.chat_template_kwargs, **arguments})
        chats, tools = [each.chat for each in problems], [each.tools for each in problems]
        prompts = zip(problems, own.render(chats, tokenizer, tools), strict=True)
        return [replace(problem, prompt=text, prompt_ids=ids) for problem, (text, ids) in prompts]

    def render(
        self,
        chats: Sequence[Messages],
        tokenizer: PreTrainedTokenizerBase | None,
        tools: Sequence[list[dict[str, Any]]] = (),
    ) -> list[tuple[str, list[int]]]:
        """With no tokenizer a server will apply the template, and a grader gets only the messages' text.

        `tools` has each chat's own, if any has some.
        """
        if tokenizer is None:
            return [("\n\n".join(turn["content"] for turn in chat), []) for chat in chats]
        self.template(tokenizer)
        # This hides the function of the same name that Transformers gives to templates.
        clock = {"strftime_now": self.date.strftime} if self.date and self.prints_date(tokenizer) else {}
        apply: Any = partial(
            tokenizer.apply_chat_template,
            add_generation_prompt=True,
            tokenize=False,
            **{**clock, **self.chat_template_kwargs},
        )
        prompts: Any
        try:
            if any(tools):
                prompts = [
                    apply(chat, tools=own) if own else apply(chat) for chat, own in zip(chats, tools, strict=True)
                ]
            else:
                prompts = apply(list(chats))
        except (TemplateError, TypeError) as error:
            hint = " If it takes no system message, set data.system_prompt to null." if self.system_prompt else ""
            raise CRTError(f"the model's chat template refuses the prompt: {error}.{hint}") from error
        # The template has written any BOS already.
        ids = tokenizer(prompts, add_special_tokens=False, verbose=False)["input_ids"]
        return list(zip(prompts, ids, strict=True))

    def messages(self, row: Row) -> Messages:
        """A row that brings its own is sent as it is."""
        if row.messages:
            return row.messages
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        # Not str.format: prompts hold braces of their own.
        return [*system, {"role": "user", "content": self.user_prompt.replace(QUESTION, row.question)}]


def parse_date(value: str | datetime.date | None, setting: str) -> datetime.date | None:
    try:
        return None if value is None else datetime.date.fromisoformat(str(value))
    except ValueError as error:
        raise CRTError(f"{setting} must be a date such as 2025-01-31, or null, not {value}") from error
