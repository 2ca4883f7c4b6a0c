"""The limits on an episode with tools, and the prices of what it uses."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crt_lightning.base.errors import require
from crt_lightning.core.usage import Cost
from crt_lightning.settings.fields import setting

# Python takes the functions and classes themselves. The parser reads the annotations at run time.
if TYPE_CHECKING:
    Code = str | Callable[..., Any]
    Tools = Code | Sequence[Code]
    Factories = Code | Mapping[str, Code]
else:
    Tools = list[str] | str
    Factories = dict[str, str] | str


@dataclass(frozen=True)
class EpisodeSettings:
    """They matter only with `tools` or an `environment_factory`."""

    max_turns: int = setting(20, "The model's turns in an episode. Calls in the last one are not run.")
    max_result_length: int = setting(4000, "A tool's result is cut at this many characters.")
    timeout: float = setting(30.0, "Seconds that one call may take.", changeable=True)
    workers: int = setting(4, "Processes that run tools, on each rank. Each runs one call at a time.", changeable=True)
    price_in: float | None = setting(
        None, "The price of a million input tokens. With no prices, a quarter of output's."
    )
    price_out: float | None = setting(None, "The price of a million output tokens.")
    price_call: float | None = setting(None, "The price of one tool call. null is none.")

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_result_length", "workers"):
            require(getattr(self, name) >= 1, f"model.episodes.{name} must be at least 1")
        require(0 < self.timeout <= 86400, "model.episodes.timeout is in seconds, above 0 and up to a day")
        prices = (self.price_in, self.price_out, self.price_call)
        require(all(each is None or 0 <= each < math.inf for each in prices), "model.episodes: a price is 0 or more")
        require(
            (self.price_out and self.price_in is not None) or prices == (None, None, None),
            "model.episodes: with any price, give price_in, and a price_out above 0",
        )

    @property
    def cost(self) -> Cost:
        return Cost.in_output_tokens(self.price_in, self.price_out, self.price_call)
