"""Ways to shorten a model's responses without training it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from crt_lightning.effort import API_NAMES, VARIABLE
from crt_lightning.evaluation.store import FORMAT_VERSION, read_json, write_json

CONCISE_PROMPT = "Be concise: reason in as few words as you can, and do not check your work again."
_USUAL_SWITCH = ("enable_thinking", False)
RECHECK = re.compile(
    r"\s*\b(?:but )?(?:wait|hmm+|alternatively|let(?: me|'s) (?:double.check|re.?check|check|verify))\b", re.IGNORECASE
)
# The budgets keep about these shares of the base model's reasoning tokens.
_SHARES_KEPT = (0.25, 0.5, 0.75, 0.9)


@dataclass(frozen=True)
class Shortcut:
    """At most one of the first five is set. `thinking_end` is the text that is forced, if not the closing tag alone.

    `switch` is the template's variable and value that switch thinking off, if not enable_thinking false.
    """

    instruction: str | None = None
    switches_thinking_off: bool = False
    thinking_budget: int | None = None
    stops_at_recheck: bool = False
    effort: str | None = None
    thinking_end: str | None = None
    switch: tuple[str, bool | int] | None = None

    @classmethod
    def no_thinking(cls, switch: tuple[str, bool | int] | None) -> "Shortcut":
        return cls(switches_thinking_off=True, switch=None if switch == _USUAL_SWITCH else switch)

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> "Shortcut":
        """That of a stored model."""
        fields = description.get("shortcut", {})
        return cls(**fields | {"switch": tuple(fields.get("switch") or ()) or None})

    def __bool__(self) -> bool:
        return self != Shortcut()

    @property
    def description(self) -> dict[str, Any]:
        return {"shortcut": asdict(self) | {"switch": self.switch and list(self.switch)}} if self else {}

    @property
    def template_arguments(self) -> dict[str, Any]:
        if self.effort:
            return {VARIABLE: self.effort}
        return dict([self.switch or _USUAL_SWITCH]) if self.switches_thinking_off else {}

    @property
    def cuts_thinking(self) -> bool:
        return self.thinking_budget is not None or self.stops_at_recheck

    @property
    def name(self) -> str:
        if self.instruction:
            return "concise instruction"
        if self.effort:
            return f"effort {self.effort}"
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
        if self.switches_thinking_off:
            name, off = self.switch or _USUAL_SWITCH
            return f"send chat_template_kwargs with {name} {str(off).lower()}"
        ending = f'with "{self.thinking_end}"' if self.thinking_end else "with its closing tag"
        if self.stops_at_recheck:
            return (
                f'stop the reasoning at its first re-check, such as "wait", end it {ending}, and let the model answer'
            )
        return f"end the reasoning at {self.thinking_budget} tokens {ending}, which vLLM does for thinking_token_budget"


def typical_budgets(reasoning_lengths: Iterable[int], record: Path) -> list[int]:
    """The first choice is kept in `record`, so that a benchmark that is added later gets the same budgets."""
    if not record.exists():
        lengths = np.sort([length for length in reasoning_lengths if length])
        kept = (lengths.cumsum() + lengths * np.arange(len(lengths))[::-1]) / lengths.sum()
        # A length that the model chose itself is likelier to fall between two steps of its reasoning.
        nearest = (int(lengths[np.abs(kept - share).argmin()]) for share in _SHARES_KEPT)
        budgets = set(nearest) - {lengths[-1]} or {max(int(lengths[-1] * share), 1) for share in _SHARES_KEPT}
        write_json(record, {"format_version": FORMAT_VERSION, "budgets": sorted(budgets)})
    return read_json(record)["budgets"]
