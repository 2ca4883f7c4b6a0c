"""A candidate against the base, question by question: as measured, and on the worst reading of what is unknown.

A pass must hold on the worst reading, and a rejection on the best. docs/verdict.md has the table of readings.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crt_lightning.compare.gate import Changes, Rule, Sample, mean_change
from crt_lightning.results.loading import Evaluated, Subset
from crt_lightning.results.outcomes import Outcomes

# With fewer bytes of text to a token, a server has counted reasoning that it does not show.
_FEWEST_BYTES_A_TOKEN = 2.5
_PROMPT_SETTINGS = ("system_prompt", "user_prompt")


@dataclass(frozen=True)
class Pair:
    """The two models on one benchmark. Each property has a value for each question, unless it says otherwise."""

    base: Evaluated
    model: Evaluated
    benchmark: str
    rule: Rule

    @property
    def old(self) -> Outcomes:
        return self.base.outcomes[self.benchmark]

    @property
    def new(self) -> Outcomes:
        return self.model.outcomes[self.benchmark]

    def rise(self, table: str) -> np.ndarray:
        return getattr(self.new, table).mean(1) - getattr(self.old, table).mean(1)

    @cached_property
    def measured(self) -> np.ndarray:
        return self.rise("correct")

    @cached_property
    def at_best(self) -> np.ndarray:
        return self.measured + self.new.failed.mean(1) + self.rise("ungraded").clip(min=0)

    @cached_property
    def at_worst(self) -> np.ndarray:
        """A question that both models were refused, or on which the grader failed for both, is a tie."""
        unfair = (-self.rise("refused")).clip(min=0) + (-self.rise("ungraded")).clip(min=0)
        return self.measured - unfair - (self.old.failed | self.capped).mean(1)

    @cached_property
    def capped(self) -> np.ndarray:
        """[questions, samples]: the base's responses that production would have let go on."""
        has_room = self.old.lengths < self.most_tokens
        return self.old.truncated & ~self.old.correct & ~self.old.looped & has_room

    @cached_property
    def most_tokens(self) -> int:
        """That the base could give in production."""
        room = (self.base.folder.description.get("context_length") or math.inf) - self._inputs(self.old).max()
        return int(min(self.rule.production_cap, room))

    @cached_property
    def bills(self) -> tuple[np.ndarray, np.ndarray]:
        """The base's and the candidate's on the worst reading, in output tokens."""
        old_input, new_input = self._input_tokens
        old_output = np.where(self.old.has_count, self.old.lengths, 0).mean(1)
        new, longest = self.new, max(each.lengths.max() for each in (self.old, self.new))
        unknown = {
            "failed": new.settings["max_tokens"] or self.rule.production_cap,
            "refused": old_output[:, None],
            "uncounted": np.maximum(new.text_bytes, longest),
        }
        outputs = np.select(
            [getattr(new, kind) for kind in unknown], [*unknown.values()], new.lengths * self.undercount
        )
        new_output, price = (outputs + new.retried_lengths).mean(1), self.rule.input_price
        return price * old_input + old_output, price * new_input + new_output

    @cached_property
    def undercount(self) -> float:
        """How many times a server's count for the candidate its text would take, at the base's bytes to a token."""
        if self.new.settings.get("sampler") != "endpoint" or not (
            self.old.has_count.any() and self.new.has_count.any()
        ):
            return 1.0
        old, new = (each.text_bytes[each.has_count].sum() / each.lengths[each.has_count].sum() for each in self._both)
        return max(new / old, 1.0) if old >= _FEWEST_BYTES_A_TOKEN else 1.0

    @property
    def _both(self) -> tuple[Outcomes, Outcomes]:
        return self.old, self.new

    @property
    def _input_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """The same prompt is no saving, whatever a server counts. An uncounted instruction costs its bytes."""
        old, new = map(self._inputs, self._both)
        own, theirs = (each.shortcut.instruction or "" for each in (self.model, self.base))
        added = len(own.encode()) if own != theirs else 0
        old = np.where(old > 0, old, (new - added).clip(min=0))
        may_be_shorter = own != theirs and not own
        may_be_shorter |= any(self.old.settings.get(name) != self.new.settings.get(name) for name in _PROMPT_SETTINGS)
        return old, np.where(new > (0 if may_be_shorter else old), new, old + added)

    @staticmethod
    def _inputs(outcomes: Outcomes) -> np.ndarray:
        """A server may leave out the tokens that it had cached, so the highest count is taken. 0 is unknown."""
        return np.nan_to_num(outcomes.prompt_lengths).max(1)


@dataclass(frozen=True)
class Contrast:
    """The two models on every benchmark."""

    base: Evaluated
    model: Evaluated
    rule: Rule

    @cached_property
    def pairs(self) -> dict[str, Pair]:
        return {name: Pair(self.base, self.model, name, self.rule) for name in self.base.outcomes}

    def on(self, subset: Subset, read: Callable[[Pair], np.ndarray]) -> Changes:
        pairs = ((self.pairs[name], members) for name, members in subset.items())
        return [Sample(pair.old.merged(read(pair), members), pair.old.units_of(members)) for pair, members in pairs]

    def mean(self, subset: Subset, read: Callable[[Pair], np.ndarray]) -> float:
        return mean_change(self.on(subset, read))

    def bills(self, subset: Subset) -> tuple[float, float]:
        """Of a request to the base and of one to the candidate, in output tokens."""
        return self.mean(subset, lambda pair: pair.bills[0]), self.mean(subset, lambda pair: pair.bills[1])
