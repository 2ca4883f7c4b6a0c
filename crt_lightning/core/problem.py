"""One question, ready to be put to a model."""

from dataclasses import dataclass, field
from typing import Any

from crt_lightning.core.calls import ResponseTemplate
from crt_lightning.core.condition import Condition


@dataclass(frozen=True)
class Problem:
    """`id` is a hash of the question and its gold answer, and `columns` is its data row.

    The prompt was rendered from `messages` and `tools`, under `condition`. `request` has the fields that a logged
    request set for itself, such as its temperature, which win over production's. Where `gold` is a pseudo-label,
    `has_no_majority` says that the original model's answers did not agree on it. `reasoning_tags` are those of the
    model that the prompt is for, and its `response_template` reads its calls to `tools`.
    """

    id: str
    source: str
    question: str
    gold: str
    prompt: str
    prompt_ids: list[int]
    columns: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list, repr=False)
    condition: Condition = Condition()
    tools: list[dict[str, Any]] = field(default_factory=list, repr=False)
    has_no_majority: bool = False
    reasoning_tags: tuple[str, str] | None = None
    request: dict[str, Any] = field(default_factory=dict)
    response_template: ResponseTemplate | None = field(default=None, repr=False)

    @property
    def chat(self) -> list[dict[str, Any]]:
        """The messages as they are sent."""
        if not (instruction := self.condition.instruction):
            return self.messages
        place = max(place for place, turn in enumerate(self.messages) if turn["role"] == "user")
        turn = self.messages[place] | {"content": f"{self.messages[place]['content']}\n\n{instruction}"}
        return [*self.messages[:place], turn, *self.messages[place + 1 :]]
