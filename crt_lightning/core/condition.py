"""A way of asking that departs from production's: a level of effort, or a setting that saves tokens for free."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from crt_lightning.core.effort import API_NAMES, VARIABLE

CONCISE_PROMPT = "Be concise: reason in as few words as you can, and do not check your work again."
LAST_RESULT = "\n\nYou can call no more tools. Give your final answer now."
_USUAL_SWITCH = ("enable_thinking", False)
RECHECK = re.compile(
    r"\s*\b(?:but )?(?:wait|hmm+|alternatively|let(?: me|'s) (?:double.check|re.?check|check|verify))\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Condition:
    """At most one of the first five and `max_turns` is set.

    `thinking_end` is the text that is forced, if not the closing tag alone.
    `switch` is the template's variable and value that switch thinking off, if not enable_thinking false.
    Under `max_turns`, the result before an episode's last turn ends with `LAST_RESULT`.
    """

    instruction: str | None = None
    switches_thinking_off: bool = False
    thinking_budget: int | None = None
    stops_at_recheck: bool = False
    effort: str | None = None
    thinking_end: str | None = None
    switch: tuple[str, bool | int] | None = None
    max_turns: int | None = None

    @classmethod
    def no_thinking(cls, switch: tuple[str, bool | int] | None) -> "Condition":
        return cls(switches_thinking_off=True, switch=None if switch == _USUAL_SWITCH else switch)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Condition":
        return cls(**{**stored, "switch": tuple(stored.get("switch") or ()) or None})

    def to_stored(self) -> dict[str, Any]:
        stored = {name: value for name, value in asdict(self).items() if name != "max_turns" or value}
        return stored | {"switch": self.switch and list(self.switch)} if self else {}

    def __bool__(self) -> bool:
        return self != Condition()

    @property
    def template_arguments(self) -> dict[str, Any]:
        if self.effort:
            return {VARIABLE: self.effort}
        return dict([self.switch or _USUAL_SWITCH]) if self.switches_thinking_off else {}

    def request_fields(self, template_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """What to send to a chat endpoint, given the template's arguments in production. None is not to be sent."""
        fields: dict[str, Any] = {}
        if self.thinking_budget is not None:
            fields["thinking_token_budget"] = self.thinking_budget
        arguments = {**template_arguments, **self.template_arguments}
        if self.effort:  # the export's own template takes the place of any that training was given
            arguments.pop("chat_template", None)
        if self.effort in API_NAMES:  # as an OpenAI client sends it. Other names can only go to the template
            fields[VARIABLE] = arguments.pop(VARIABLE)
        return fields | {"chat_template_kwargs": arguments or None}

    @property
    def point_on_curve(self) -> str | None:
        """Its label, if a figure joins it by a line to the same model's other conditions."""
        return self.effort

    @property
    def cuts_thinking(self) -> bool:
        return self.thinking_budget is not None or self.stops_at_recheck

    @property
    def name(self) -> str:
        if self.instruction:
            return "concise instruction"
        if self.effort:
            return f"effort {self.effort}"
        if self.max_turns:
            return f"at most {self.max_turns} turns"
        if self.stops_at_recheck:
            return "stop at first re-check"
        return f"thinking budget {self.thinking_budget}" if self.thinking_budget else "no thinking"

    def label(self, model: str, step: int | None) -> str:
        """What a model that uses it is called."""
        return model + ("" if step is None else f" step {step}") + (f", {self.name}" if self else "")

    @property
    def how_to_use(self) -> str:
        if self.instruction:
            return f'end each user message with "{self.instruction}"'
        if self.effort:
            return f"send {VARIABLE} {self.effort}" + " in chat_template_kwargs" * (self.effort not in API_NAMES)
        if self.max_turns:
            return f'allow {self.max_turns} turns, and end the result before the last with "{LAST_RESULT.strip()}"'
        if self.switches_thinking_off:
            name, off = self.switch or _USUAL_SWITCH
            return f"send chat_template_kwargs with {name} {str(off).lower()}"
        ending = f'with "{self.thinking_end}"' if self.thinking_end else "with its closing tag"
        if self.stops_at_recheck:
            return (
                f'stop the reasoning at its first re-check, such as "wait", end it {ending}, and let the model answer'
            )
        return f"end the reasoning at {self.thinking_budget} tokens {ending}, which vLLM does for thinking_token_budget"
