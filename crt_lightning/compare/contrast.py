"""A candidate against the base, question by question: as measured, and on the worst reading of what is unknown.

A pass must hold on the worst reading, and a rejection on the best. docs/evaluation.md has the table of readings.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from crt_lightning.compare.gate import Changes, Rule, Sample, mean_change
from crt_lightning.core.usage import Usage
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
        return (
            self.measured
            + self.new.failed.mean(1)
            + (self.rise("ungraded").clip(min=0) + self.rise("troubled").clip(min=0))
        )

    @cached_property
    def at_worst(self) -> np.ndarray:
        """A question that both models were refused, or on which the grader or a tool failed for both, is a tie."""
        unfair = sum((-self.rise(table)).clip(min=0) for table in ("refused", "ungraded", "troubled"))
        return self.measured - unfair - (self.old.failed | self.capped).mean(1)

    @cached_property
    def capped(self) -> np.ndarray:
        """[questions, samples]: the base's responses that production would have let go on."""
        has_room = self.old.spans < self._production_caps[:, None]
        return self.old.truncated & ~self.old.correct & ~self.old.looped & has_room

    @cached_property
    def most_tokens(self) -> int:
        """The longest response that the base could give in production, to any question."""
        return int(self._production_caps.max())

    @cached_property
    def _production_caps(self) -> np.ndarray:
        """A logged request's own cap can lower production's, and so can the model's context."""
        room = (self.base.description.context_length or math.inf) - self._inputs(self.old).max()
        cap = min(self.rule.production_cap, room)
        return np.minimum([row.max_tokens or cap for row in self.old.folder.questions], cap)

    @cached_property
    def bills(self) -> tuple[np.ndarray, np.ndarray]:
        """The cost of each of `usages`, in output tokens."""
        old, new = map(self.rule.cost, self.usages)
        return old, new

    @cached_property
    def usages(self) -> tuple[Usage, Usage]:
        """Of a request to the base and of one to the candidate, on the worst reading for the candidate."""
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
        new_output = (outputs + new.retried_lengths).mean(1)
        (old_later, new_later), (old_calls, new_calls) = map(self._of_episodes, ("later_inputs", "calls"))
        return Usage(old_output, old_input + old_later, old_calls), Usage(new_output, new_input + new_later, new_calls)

    def _of_episodes(self, table: str) -> tuple[np.ndarray, np.ndarray]:
        """An episode with no credible count is nothing for the base, and for the candidate the dearest of any."""
        old, new = (np.nan_to_num(getattr(each, table)) for each in self._both)
        return np.where(self.old.has_count, old, 0).mean(1), np.where(
            self.new.has_count, new, max(old.max(), new.max())
        ).mean(1)

    @cached_property
    def undercount(self) -> float:
        """The factor by which a server counts too few of the candidate's tokens, by the base's bytes to a token."""
        if not self.new.folder.was_served or not (self.old.has_count.any() and self.new.has_count.any()):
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
        own, theirs = (each.condition.instruction or "" for each in (self.model, self.base))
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

    def usages(self, subset: Subset) -> tuple[Usage, Usage]:
        """Of the mean request to the base, and of that to the candidate."""

        def mean_usage(side: int) -> Usage:
            return Usage(
                output_tokens=self.mean(subset, lambda pair: pair.usages[side].output_tokens),
                input_tokens=self.mean(subset, lambda pair: pair.usages[side].input_tokens),
                calls=self.mean(subset, lambda pair: pair.usages[side].calls),
            )

        return mean_usage(0), mean_usage(1)

    def bills(self, subset: Subset) -> tuple[float, float]:
        """The cost of each of `usages`, in output tokens."""
        old, new = map(self.rule.cost, self.usages(subset))
        return old, new
