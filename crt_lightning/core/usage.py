"""What a response uses, and what that costs."""

from dataclasses import dataclass
from typing import Any

# A count for one response, or an array or a tensor with one for each of many.
Count = Any


@dataclass(frozen=True)
class Usage:
    """`output_tokens` include the reasoning and the end token."""

    output_tokens: Count = 0
    input_tokens: Count = 0
    calls: Count = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + getattr(other, name) for name, count in vars(self).items()})


@dataclass(frozen=True)
class Cost:
    """The price of each thing in a `Usage`. The default counts output tokens."""

    output_token: float = 1.0
    input_token: float = 0.0
    call: float = 0.0

    def __call__(self, usage: Usage) -> Count:
        return self.input_token * usage.input_tokens + self.output_token * usage.output_tokens + self.call * usage.calls
