"""Finds how a chat template takes the parts of a logged chat that servers adapt: system messages and reasoning."""

from dataclasses import dataclass
from typing import Any

from crt_lightning.models.template import ANSWER, ANSWERED, ASKED, THOUGHT, Template
from crt_lightning.models.tool_calls import CALL, TOOLS, ToolForm

_Turn = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
_FIRST, _LATER = "zq-first", "zq-later"


@dataclass(frozen=True)
class TurnForm:
    """`reasoning_field` is the one that the template shows in a tool loop, or None.

    Some templates refuse a turn that has both reasoning and text.
    """

    shows_later_system_messages: bool
    reasoning_field: str | None
    takes_reasoning_with_text: bool

    @classmethod
    def of(cls, template: Template, tool_form: ToolForm) -> "TurnForm":
        def prompt(**turn: str) -> str:
            call = {"role": "assistant", "content": "", "tool_calls": [CALL]} | turn
            result = {"role": "tool", "tool_call_id": CALL["id"], "content": ANSWER}
            return template.prompt(tool_form.applied_to([ASKED, call, result]), tools=TOOLS)

        first, later = ({"role": "system", "content": text} for text in (_FIRST, _LATER))
        shown = template.prompt([first, ASKED, ANSWERED, later, ASKED])
        field = next((name for name in _REASONING_FIELDS if THOUGHT in prompt(**{name: THOUGHT})), None)
        with_text = bool(field and prompt(**{field: THOUGHT, "content": ANSWER}))
        return cls(_FIRST in shown and _LATER in shown, field, with_text)

    def with_reasoning(self, turn: _Turn) -> _Turn:
        """The turn with its reasoning in the template's own field. The template decides which turns' it shows."""
        thought = next((turn[name] for name in _REASONING_FIELDS if name in turn), None)
        rest = {name: value for name, value in turn.items() if name not in _REASONING_FIELDS}
        if thought and self.reasoning_field and (self.takes_reasoning_with_text or not turn["content"]):
            return rest | {self.reasoning_field: thought}
        return rest
