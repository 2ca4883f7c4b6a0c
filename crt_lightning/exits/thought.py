"""One response of the original model, with what closing its thought at each boundary would have been worth."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

# Of a thought, in one update. With adapters on the top blocks, scoring every token would be over half of the work.
_MOST_SAMPLED = 192


@dataclass(frozen=True, eq=False)
class Thought:
    """`token_ids` begin with the `prompt_length` of the prompt. At each of `boundaries`, `closing` could come next.

    `correct` and `lengths` are those of the whole response if it closes at each boundary, and lastly if at none.
    `original` has the original model's log-probability of each of `targets`.
    """

    problem_id: str
    slice: str
    is_for_guard: bool
    is_cut_off: bool
    was_right: bool  # as it was drawn. Its last `correct` also holds if an answer forced at its own closing is right
    prompt_length: int
    closing: int
    answer_length: int  # the tokens from the closing on
    token_ids: np.ndarray
    boundaries: np.ndarray
    correct: np.ndarray
    lengths: np.ndarray
    original: np.ndarray

    @property
    def input_ids(self) -> np.ndarray:
        return self.token_ids[:-1]

    @property
    def width(self) -> int:
        return len(self.token_ids) - 1

    @property
    def response_length(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @cached_property
    def trained(self) -> np.ndarray:
        return np.concatenate([np.arange(self.prompt_length, len(self.token_ids)), self.boundaries])

    @cached_property
    def targets(self) -> np.ndarray:
        """The response's own tokens, and then the closing at each boundary."""
        return np.concatenate([self.token_ids[self.prompt_length :], np.full(len(self.boundaries), self.closing)])

    @property
    def worth(self) -> np.ndarray:
        """As `correct`, but a response that our cap cut off counts as right, so that giving up on it gains nothing."""
        return np.append(self.correct[:-1], 1.0) if self.is_cut_off else self.correct

    @cached_property
    def stored(self) -> str:
        """As one text, since a callback's state is copied after every step."""
        return json.dumps({each.name: getattr(self, each.name) for each in fields(self)}, default=np.ndarray.tolist)

    @classmethod
    def from_stored(cls, text: str) -> "Thought":
        values, whole_numbers = json.loads(text), ("token_ids", "boundaries")
        for name, value in values.items():
            if isinstance(value, list):
                values[name] = np.array(value, np.int64 if name in whole_numbers else np.float64)
        return cls(**values)


class Excerpt:
    """A thought as a row whose targets are only some of its response's `tokens`, and then its closings.

    Each of those tokens stands for as many as `counts` says. The output head is spared the others.
    """

    def __init__(self, thought: Thought, counts: np.ndarray) -> None:
        self.thought, self.input_ids, self.width = thought, thought.input_ids, thought.width
        self.tokens = np.flatnonzero(counts)
        self.counts = counts[self.tokens]
        kept = np.append(self.tokens, np.arange(thought.response_length, len(thought.targets)))
        self.trained, self.targets = thought.trained[kept], thought.targets[kept]
        self.original = thought.original[kept]

    @classmethod
    def of_closings(cls, thought: Thought) -> "Excerpt":
        return cls(thought, np.zeros(0))

    @classmethod
    def to_train_on(cls, thought: Thought, random: np.random.Generator) -> "Excerpt":
        """It has the token at each boundary, and a sample of the others."""
        counts, at_boundaries = np.zeros(thought.response_length), thought.boundaries - thought.prompt_length
        counts[at_boundaries] = 1
        others = np.flatnonzero(counts == 0)
        counts[random.permutation(others)[:_MOST_SAMPLED]] = max(len(others) / _MOST_SAMPLED, 1)
        return cls(thought, counts)


def share_needed(thoughts: Sequence[Thought]) -> float:
    """The share of their tokens that right responses would use, by closing once all their later exits are right."""
    right = [each for each in thoughts if each.correct[-1]]
    needed = sum(each.lengths[np.flatnonzero(each.correct == 0).max(initial=-1) + 1] for each in right)
    return float(needed / sum(each.lengths[-1] for each in right)) if right else 1.0
