"""The arithmetic of when to stop: what a stop gains, and the loss that teaches it."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from crt_lightning.exits.thought import Excerpt, Thought
from crt_lightning.settings.decoding import Decoding

# The log-odds of stopping become this many times the log of the gains over the losses. Soft chances would add up over
# the boundaries, and stop too soon.
SHARPNESS = 5.0
# Every stop is taken to risk this much, so that at the lowest price the model keeps the original's ways.
_IMAGINED_LOSS = 0.005
# A thought's drift weighs as much as this many of its tokens' would, and each token's no less than the second. At a
# weight of 1, that of a few hundred tokens outweighs all that stopping can gain, and a real model never learns to stop.
_TOKENS_OF_DRIFT, _LEAST_DRIFT_WEIGHT = 80, 0.1
_NEAREST_TO_ZERO = -1e-5  # a log-probability in float32 says nothing nearer to 0
_HIGHEST_ODDS = 8.0  # to which a stop is pushed. Much beyond it, a wrong one would have no gradient to come back by


def log_of_the_rest(log_probs: Tensor) -> Tensor:
    return (-log_probs.clamp(max=_NEAREST_TO_ZERO).expm1()).log()


def odds_of_stopping(thought: Thought, log_probs: np.ndarray) -> np.ndarray:
    """The log-odds at each boundary, from log-probabilities that end with those of closing there."""
    log_probs = log_probs[len(log_probs) - len(thought.boundaries) :]
    return log_probs - np.log(-np.expm1(np.minimum(log_probs, _NEAREST_TO_ZERO)))


def chances_as_served(odds: np.ndarray, temperature: float, served: Decoding) -> np.ndarray:
    """From log-odds at `temperature`, as if the choice were between the closing and one other token."""
    if not served.temperature:
        return (odds > 0).astype(float)
    chances = (1 + np.tanh(odds * temperature / served.temperature / 2)) / 2
    rarer = np.minimum(chances, 1 - chances)
    is_cut = (rarer <= 1 - served.top_p) | (rarer < served.min_p * (1 - rarer)) | (served.top_k == 1)
    return np.where(is_cut, chances.round(), chances)


def expected(chances: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Along the last axis, `values` has one for a stop at each boundary, and then one for no stop."""
    reached = np.cumprod(np.concatenate([np.ones_like(values[..., :1]), 1 - chances], -1), -1)
    return (reached * np.concatenate([chances, np.ones_like(values[..., :1])], -1) * values).sum(-1)


def gains_from_stopping(chances: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """At each boundary, the reward of stopping less that of going on with these chances of stopping later."""
    gains, going_on = np.empty(len(chances)), rewards[-1]
    for place in reversed(range(len(chances))):
        gains[place] = rewards[place] - going_on
        going_on += chances[place] * gains[place]
    return gains


def gains_in_hindsight(rewards: np.ndarray) -> np.ndarray:
    """At each boundary, the reward of stopping less that of the best later ending."""
    return rewards[:-1] - np.maximum.accumulate(rewards[::-1])[::-1][1:]


def stop_loss(odds: Tensor, gains: Tensor) -> Tensor:
    """A binary loss with each side weighted by its gain. It is least at odds over even just where stopping pays."""
    to_stop = gains.clamp(min=0) * softplus(-odds.clamp(max=_HIGHEST_ODDS) / SHARPNESS)
    to_go_on = (_IMAGINED_LOSS - gains.clamp(max=0)) * softplus(odds / SHARPNESS)
    return SHARPNESS * (to_stop + to_go_on)


def divergence(log_probs: Tensor, original: Tensor) -> Tensor:
    """The KL divergence from the original, over two outcomes: the token that it drew, and any other."""
    of_others = log_of_the_rest(original) - log_of_the_rest(log_probs)
    return original.exp() * (original - log_probs) - original.expm1() * of_others


def losses(log_probs: Tensor, excerpts: Sequence[Excerpt], gains: np.ndarray) -> dict[str, Tensor]:
    """The loss and its KL part, summed over the thoughts. `log_probs` are those of the excerpts' `targets`."""
    is_stop, after_boundary = (torch.as_tensor(each, device=log_probs.device) for each in _kinds_of_targets(excerpts))

    def joined(parts: Iterable[np.ndarray]) -> Tensor:
        return log_probs.new_tensor(np.concatenate([np.zeros(0), *parts]))

    def given_no_stop(values: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each response token if the thought goes on, and that of going on at each boundary."""
        going_on = log_of_the_rest(values[is_stop])
        return values[~is_stop].index_add(0, after_boundary, -going_on).clamp(max=0), going_on

    tokens, going_on = given_no_stop(log_probs)
    # What follows a boundary counts as far as it would be drawn. Where it would not, rounding swamps its probability.
    counts = joined(each.counts for each in excerpts).index_copy(0, after_boundary, going_on.detach().exp())
    drift = counts * divergence(tokens, given_no_stop(joined(each.original for each in excerpts))[0])
    drift_weights = joined(
        np.full(len(each.tokens), max(_TOKENS_OF_DRIFT / each.thought.response_length, _LEAST_DRIFT_WEIGHT))
        for each in excerpts
    )
    stopping = stop_loss(log_probs[is_stop] - going_on, log_probs.new_tensor(gains)).sum()
    return {"drift": drift.sum(), "loss": stopping + (drift_weights * drift).sum()}


def _kinds_of_targets(excerpts: Sequence[Excerpt]) -> tuple[np.ndarray, np.ndarray]:
    """Which of the targets are closings at a boundary, and which of the others was drawn in the place of each."""
    is_stop, after_boundary, earlier = [np.zeros(0, bool)], [np.zeros(0, np.int64)], 0
    for each in excerpts:
        is_stop.append(np.arange(len(each.targets)) >= len(each.tokens))
        after_boundary.append(earlier + each.tokens.searchsorted(each.thought.boundaries - each.thought.prompt_length))
        earlier += len(each.tokens)
    return np.concatenate(is_stop), np.concatenate(after_boundary)
