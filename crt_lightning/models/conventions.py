"""How a model marks its reasoning, switches it off and ends its turn.

Each is found by trying the chat template on made-up chats, so a family needs no entry here.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import permutations, takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from crt_lightning.core.calls import ResponseTemplate
from crt_lightning.models.template import ANSWER, ANSWERED, ASKED, QUESTION, THOUGHT, Template
from crt_lightning.models.tool_calls import CALL, ToolForm
from crt_lightning.models.turns import response_template

_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_NEGATED = re.compile("(?:no|non|disable|skip)_", re.IGNORECASE)
# Such as <think>, <|channel>, [/THINK] and Kimi's tags, which are triangles.
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\u25c1/?\w+\u25b7")
_SPLIT_AT = re.compile(rf"""split\(\s*['"]({_TAG.pattern})['"]""")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")


class Conventions:
    """A model's own ways, as its tokenizer and chat template show them. Each is found when it is first read.

    Args:
        tokenizer: The model's, with its chat template.
        chat_template_kwargs: Those that the template is given, which may hold another template.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.template = Template(tokenizer, chat_template_kwargs or {})

    @cached_property
    def reasoning_tags(self) -> tuple[str, str] | None:
        """What opens and what closes its reasoning, or None if nothing shows that it has any."""
        plain = self.template.transcript([ASKED, ANSWERED])
        header = self.template.prompt().removeprefix(self.template.transcript([ASKED])).strip()
        for turn in _turns_with_a_thought():
            if tags := _tags_around_thought(self.template.transcript([ASKED, turn]), plain, header):
                return tags
        # Many templates never print earlier reasoning. They name its tags or cut it out, or the vocabulary has them.
        added = list(self.template.tokenizer.get_added_vocab())
        return _named_pair(_TAG.findall(self.template.text)) or self._pair_cut_out() or _named_pair(added)

    @cached_property
    def thinking_switch(self) -> tuple[str, bool | int] | None:
        """The template's variable that switches thinking off, and the value that does it."""
        for name in filter(_THINKING.search, self.template.names):
            on, off = _values(name)
            when_on, when_off = (self.template.prompt(**{name: value}) for value in (on, off))
            # A variable such as reasoning_effort takes words, and the template only prints what it is given.
            is_printed = isinstance(on, bool) and any(
                each.count(str(value)) > self.template.prompt().count(str(value))
                for each, value in ((when_on, on), (when_off, off))
            )
            if when_on and when_off and when_on != when_off and not is_printed:
                return name, off
        return None

    @cached_property
    def tool_form(self) -> ToolForm:
        return ToolForm.of(self.template)

    @cached_property
    def response_template(self) -> ResponseTemplate | None:
        """What reads its tool calls, or None if their form is not known."""
        return response_template(self.template, self.tool_form, self.reasoning_tags or ("<think>", "</think>"))

    def heeds_switch(self, chat: Sequence[Mapping[str, Any]]) -> bool:
        """A word in the chat, such as /think in its system message, may override the variable."""
        switch = self.thinking_switch
        return bool(
            switch and len({self.template.prompt(chat, **{switch[0]: each}) for each in _values(switch[0])}) > 1
        )

    def end_tokens(self, listed: Collection[int]) -> list[int]:
        """Those that the model's files list, and the one that ends its turn if they leave that out."""
        last = self._special_tokens_after_answer([ASKED, ANSWERED])
        # With nothing after its last turn, the model stops by beginning the user's next.
        earlier = self._special_tokens_after_answer([ASKED, ANSWERED, ASKED])
        spelt = self.template.tokenizer.convert_ids_to_tokens
        reasoning = "".join(self.reasoning_tags or ())
        ending = [token for token in last or earlier if str(spelt(token)) not in reasoning][:1]
        # The first token may only close the answer, as </answer> does, and a listed one then ends every turn.
        is_listed = set(listed) & {*ending, *(set(last) & set(earlier))}
        return [*listed, *([] if is_listed else ending)]

    def _pair_cut_out(self) -> tuple[str, str] | None:
        """Two tags between which the template drops the text of an earlier answer."""
        for opening, closing in permutations(dict.fromkeys(_SPLIT_AT.findall(self.template.text)), 2):
            turn = ANSWERED | {"content": f"{opening}{THOUGHT}{closing}{ANSWER}"}
            if ANSWER in (prompt := self.template.prompt([ASKED, turn, ASKED])) and THOUGHT not in prompt:
                return opening, closing
        return None

    def _special_tokens_after_answer(self, chat: Sequence[Mapping[str, Any]]) -> list[int]:
        tokenizer = self.template.tokenizer
        after = self.template.transcript(chat).partition(ANSWER)[2].partition(QUESTION)[0].lstrip()
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        special -= {tokenizer.unk_token_id}
        return list(takewhile(special.__contains__, tokenizer.encode(after, add_special_tokens=False)))


def _values(switch: str) -> tuple[bool | int, bool | int]:
    """Those that a variable of this name takes for on and for off."""
    if "budget" in switch:
        return -1, 0
    return (False, True) if _NEGATED.match(switch) else (True, False)


def _turns_with_a_thought() -> Iterator[dict[str, Any]]:
    """Templates differ in where they look for it, and some print it only before a tool call."""
    fields = dict.fromkeys(_REASONING_FIELDS, THOUGHT)
    yield ANSWERED | fields
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    yield {"role": "assistant", "content": parts}
    yield {"role": "assistant", "content": "", "tool_calls": [CALL]} | fields


def _tags_around_thought(transcript: str, plain: str, header: str) -> tuple[str, str] | None:
    """The shortest texts on either side that mark nothing else.

    `plain` is the same chat with no thought, and `header` is what begins the model's turn in a prompt.
    One tag is not always enough. In Harmony, every message begins with <|message|> and ends with <|end|>.
    """
    before, found, after = transcript.partition(THOUGHT)
    before, after = before.rpartition(QUESTION)[2].rstrip(), after.lstrip()
    # A template that knows no parts prints the whole list, as Python does.
    if not found or before.endswith(("'", '"')) or not (first := _TAG.match(after)):
        return None
    before_others = [plain.partition(word)[0].rstrip() for word in (QUESTION, ANSWER)]
    openings = (before[tag.start() :] for tag in reversed(list(_TAG.finditer(before))))
    opening = next((each for each in openings if not any(other.endswith(each) for other in before_others)), None)
    if opening and opening != header:  # a response never has the part that its prompt ends with
        opening = opening.removeprefix(header).lstrip()
    between, is_answered, _ = after.partition(ANSWER)
    ends_a_message = plain.partition(QUESTION)[2].lstrip().startswith(first[0]) or (header and header in between)
    closing = between.rstrip() if ends_a_message and is_answered else first[0]
    return (opening, closing) if opening and opening != closing else None


def _named_pair(tags: Sequence[str]) -> tuple[str, str] | None:
    """Two tags with a word for thinking in them, which differ only by the closing one's slash."""
    closings = (tag for tag in tags if "/" in tag and _THINKING.search(tag))
    return next(((tag.replace("/", ""), tag) for tag in closings if tag.replace("/", "") in tags), None)
