"""The guard's evidence: stored thoughts, replayed at the policy's chances of stopping, and real samples beside."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

import numpy as np

from crt_lightning.exits.reading import closing_in
from crt_lightning.exits.stopping import SHARPNESS, expected, odds_of_stopping
from crt_lightning.exits.thought import Thought
from crt_lightning.rollouts import Rollouts

_CONFIDENCE = NormalDist().inv_cdf(0.9)
# The changes in the log of the price that are tried. It rises more slowly, since the model lags behind it.
_TRIED = np.linspace(-1.4, 0.35, 36)
_SHARE_MOVED = 0.5  # the model swings from step to step, and a price that went all the way would swing it further
_MOST_LET_PASS = 0.005  # in accuracy
_LEAST_EFFECT = 0.01  # of the original's length


@dataclass(frozen=True)
class Estimate:
    """A mean over `questions`, each of which counts once however often it was asked."""

    mean: float
    error: float
    questions: int

    @classmethod
    def of(cls, ids: Sequence[str], values: Iterable[float] | np.ndarray) -> "Estimate":
        _, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
        if len(counts) < 2:
            return cls(0.0, math.inf, 1)
        means = np.bincount(places, np.fromiter(values, float)) / counts
        return cls(float(means.mean()), float(means.std(ddof=1) / math.sqrt(len(means))), len(means))

    @property
    def high(self) -> float:
        return self.mean + _CONFIDENCE * self.error


@dataclass(frozen=True)
class Residual:
    """One real response of the policy, less what the replay expected of it at that time."""

    problem_id: str
    slice: str
    accuracy: float
    length: float
    answer_length: float  # from the closing on, less the original's


class Replay:
    """`log_probs` are the policy's, of closing at each boundary. `chances` turns log-odds into chances as served."""

    def __init__(
        self, thoughts: Sequence[Thought], log_probs: Sequence[np.ndarray], chances: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self._thoughts, self._log_probs, self._chances = thoughts, log_probs, chances
        most = max(len(each.boundaries) for each in thoughts)

        def table(rows: Iterable[np.ndarray], width: int, padding: float = 0.0) -> np.ndarray:
            """Padded on the left, with boundaries at which it never stops."""
            return np.stack([np.concatenate([np.full(width - len(row), padding), row]) for row in rows])

        self._odds = table(map(odds_of_stopping, thoughts, log_probs), most, -np.inf)
        self._worth, correct, self._all_lengths = (
            table((getattr(each, name) for each in thoughts), most + 1) for name in ("worth", "correct", "lengths")
        )
        original = chances(table((odds_of_stopping(each, each.original) for each in thoughts), most, -np.inf))
        self._floor, self._usual_length = expected(original, self._worth), expected(original, self._all_lengths).mean()
        self._lengths = expected(chances(self._odds), self._all_lengths)
        # A real response is not handed the answer's form, and is taken to lose by that what the original's did.
        self._accuracies = (
            expected(chances(self._odds), correct) - correct[:, -1] + [each.was_right for each in thoughts]
        )

    def in_slice(self, name: str) -> "Replay":
        members = [place for place, each in enumerate(self._thoughts) if each.slice == name]
        return Replay([self._thoughts[at] for at in members], [self._log_probs[at] for at in members], self._chances)

    def residuals(self, batch: Rollouts, closing: list[int]) -> list[Residual]:
        """The batch has one real response to each problem, from the policy that is being replayed."""
        places, residuals = {each.problem_id: place for place, each in enumerate(self._thoughts)}, []
        for problem, (response,), (is_right,) in zip(
            batch.problems, batch.responses, batch.correct.tolist(), strict=True
        ):
            if (place := places.get(problem.id)) is not None:
                ids, thought = response.token_ids.tolist(), self._thoughts[place]
                answer_length = len(ids) - closing_in(ids, closing) or thought.answer_length
                accuracy, length = float(is_right - self._accuracies[place]), float(len(ids) - self._lengths[place])
                residuals.append(
                    Residual(problem.id, thought.slice, accuracy, length, answer_length - thought.answer_length)
                )
        return residuals

    def length_ratio(self, residuals: Sequence[Residual] = ()) -> float:
        """To the original's, corrected by any real responses."""
        return float((self._lengths.mean() + fmean([each.length for each in residuals] or [0])) / self._usual_length)

    def gain(self, price_change: float = 0.0) -> Estimate:
        """In accuracy, over the original."""
        accuracies = expected(self._chances_after(price_change), self._worth)
        return Estimate.of([each.problem_id for each in self._thoughts], accuracies - self._floor)

    def price_change(self, allowance: float, independent_share: float = 1.0) -> float:
        """A move of the log of the price, towards the highest at which the loss in accuracy is within `allowance`.

        The questions are worth `independent_share` as many independent ones. Where stopping can only lose, any price
        loses a little, so part of one question is let pass.
        """

        def holds(gain: Estimate) -> bool:
            low = gain.mean - _CONFIDENCE * gain.error / math.sqrt(independent_share)
            return low + allowance + min(1 / gain.questions, _MOST_LET_PASS) >= 0

        change = _SHARE_MOVED * float(_TRIED[max([*map(holds, map(self.gain, _TRIED)), False].index(False) - 1, 0)])
        # A model that has yet to learn to stop holds any price, and would overshoot once it had.
        saved = (self._lengths - expected(self._chances_after(_TRIED[-1]), self._all_lengths)).mean()
        return change if saved >= _LEAST_EFFECT * self._usual_length else min(change, 0.0)

    def _chances_after(self, price_change: float) -> np.ndarray:
        """A change in the log of the price moves every log-odds alike, or nearly."""
        return self._chances(self._odds + SHARPNESS * price_change)


def flattery(residuals: Sequence[Residual]) -> float:
    """The accuracy by which the replay is too high, as far as the real responses show that beyond their own luck."""
    return max(-Estimate.of([each.problem_id for each in residuals], (each.accuracy for each in residuals)).high, 0.0)


def spill(residuals: Sequence[Residual]) -> float:
    """The mean number of tokens that the policy has added after its thought."""
    return max(fmean([each.answer_length for each in residuals] or [0]), 0)
