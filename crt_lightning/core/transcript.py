"""What happened in an episode: the model's turns, the tools that each of them called, and how it ended."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from crt_lightning.core.calls import CALL_TAGS
from crt_lightning.core.usage import Usage


class Ending(StrEnum):
    ANSWERED = "answered"
    CUT_OFF = "cut off"
    OUT_OF_TURNS = "out of turns"
    MALFORMED = "malformed call"
    CRASHED = "crashed its environment"


@dataclass(frozen=True)
class ToolUse:
    """`result` is the text that the model was shown. A failure that `may_pass` may be no fault of the model's."""

    name: str
    arguments: dict[str, Any]
    result: str
    has_failed: bool = False
    may_pass: bool = False


@dataclass(frozen=True)
class Turn:
    """One request to the model. `input_tokens` are all that it read, the earlier turns included."""

    text: str
    input_tokens: int
    output_tokens: int
    uses: list[ToolUse] = field(default_factory=list)


@dataclass(frozen=True)
class Transcript:
    """`opening` is what the environment's `reset` added to the prompt. `reward` is its score of the episode, if any."""

    turns: list[Turn]
    ending: Ending
    opening: str = ""
    reward: float | None = None

    @property
    def answer(self) -> str:
        """The text that a grader reads. It is never a tool's, and never that of a turn which called one."""
        has_one = self.ending in (Ending.ANSWERED, Ending.CUT_OFF) and not self.turns[-1].uses
        return self.turns[-1].text if has_one else ""

    @property
    def is_cut_off(self) -> bool:
        return self.ending is Ending.CUT_OFF

    @property
    def is_finished(self) -> bool:
        """Whether the model ended it, with something to say."""
        return self.ending is Ending.ANSWERED and bool(self.answer.strip())

    @property
    def is_troubled(self) -> bool:
        return any(use.may_pass for use in self.uses)

    @property
    def is_forfeit(self) -> bool:
        """Such an episode is wrong whatever it had achieved, or breaking it off would be the cheapest way to end."""
        return self.ending in (Ending.MALFORMED, Ending.CRASHED)

    @property
    def uses(self) -> list[ToolUse]:
        return [use for turn in self.turns for use in turn.uses]

    @property
    def failed_calls(self) -> int:
        return sum(use.has_failed for use in self.uses)

    @property
    def usage(self) -> Usage:
        outputs, inputs = zip(*((turn.output_tokens, turn.input_tokens) for turn in self.turns), strict=True)
        return Usage(sum(outputs), sum(inputs), len(self.uses))

    @property
    def span(self) -> int:
        """The tokens from the first turn to the end of the last, with the results between them. A cap limits these."""
        return self.turns[-1].input_tokens + self.turns[-1].output_tokens - self.turns[0].input_tokens

    @property
    def messages(self) -> list[dict[str, Any]]:
        """As TRL gives a completion to a reward function."""
        found: list[dict[str, Any]] = []
        for turn in self.turns:
            calls = [
                {"type": "function", "function": {"name": use.name, "arguments": use.arguments}} for use in turn.uses
            ]
            own = {"content": turn.text.partition(CALL_TAGS[0])[0], "tool_calls": calls} if calls else {}
            found.append({"role": "assistant", "content": turn.text} | own)
            found += [{"role": "tool", "name": use.name, "content": use.result} for use in turn.uses]
        return found[: len(found) - len(self.turns[-1].uses)]  # the model never read those results

    def in_words(self) -> str:
        """A result is indented, so that it cannot pass for one of the headings."""

        def part(title: str, text: str) -> str:
            return "\n".join([title, *(f"    {line}" for line in text.strip().splitlines())])

        parts = [part("The environment adds:", self.opening)] if self.opening else []
        for number, turn in enumerate(self.turns, 1):
            parts.append(part(f"Turn {number}, {turn.output_tokens:,} tokens:", turn.text))
            parts += [
                part(f"{use.name!r:.80} {'fails' if use.has_failed else 'returns'}:", use.result) for use in turn.uses
            ]
        return "\n".join([*parts, *[f"The episode ends: {self.ending}."] * (self.ending is not Ending.ANSWERED)])

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Transcript":
        turns = [Turn(**turn | {"uses": [ToolUse(**use) for use in turn["uses"]]}) for turn in stored["turns"]]
        return cls(turns, Ending(stored["ending"]), stored["opening"], stored["reward"])

    def to_stored(self) -> dict[str, Any]:
        return asdict(self) | {"ending": self.ending.value}
