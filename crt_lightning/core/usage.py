"""What a response uses, and what that costs."""

from dataclasses import dataclass
from typing import Any

# A count for one response, or an array or a tensor with one for each of many.
Count = Any
ASSUMED_INPUT_PRICE = 0.25  # as a share of the price of output


@dataclass(frozen=True)
class Usage:
    """`output_tokens` include the reasoning and the end token. Each turn reads its input anew. `calls` are to tools."""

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

    @classmethod
    def in_output_tokens(cls, price_in: float | None, price_out: float | None, price_call: float | None) -> "Cost":
        """From the prices of a million input tokens, of a million output tokens and of one call."""
        if not price_out:
            return cls(input_token=ASSUMED_INPUT_PRICE)
        of_input = ASSUMED_INPUT_PRICE if price_in is None else price_in / price_out
        return cls(input_token=of_input, call=1e6 * (price_call or 0) / price_out)

    def __call__(self, usage: Usage) -> Count:
        return self.input_token * usage.input_tokens + self.output_token * usage.output_tokens + self.call * usage.calls
