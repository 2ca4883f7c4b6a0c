"""Methods to compare CRT with. docs/methods.md says where each departs from its original."""

import re
from typing import Any

import torch
from torch import Tensor

from crt_lightning.base.errors import require
from crt_lightning.callbacks.crt import accuracy_gap, normalised_lengths
from crt_lightning.callbacks.reward import Guard, RewardCallback, has_evidence
from crt_lightning.grpo import centred, leave_one_out, standardised
from crt_lightning.rollouts import Rollouts

__all__ = [
    "ACPO",
    "DLER",
    "AccuracyOnly",
    "AroraZanette",
    "Laser",
    "LengthOnly",
    "O1Pruner",
    "PrimalDual",
    "ShorterBetter",
]
_THINKING = re.compile(r"<(fast|slow)_think>(.*?)</\1_think>", re.DOTALL)
_LEAST_MAGNITUDE = 0.1


class AccuracyOnly(RewardCallback):
    """Plain GRPO: 1 for a correct response."""

    def rewards(self, batch: Rollouts) -> Tensor:
        return batch.correct.double()


class LengthOnly(RewardCallback):
    """Rewards brevity, right or wrong."""

    def rewards(self, batch: Rollouts) -> Tensor:
        return -normalised_lengths(batch.lengths)


class PrimalDual(Guard, RewardCallback):
    """CRT's Stage I constraint, met by a Lagrange multiplier that blends the two rewards.

    Args:
        initial_multiplier: The weight of accuracy at the start.
        step_size: The multiplier moves by this times the accuracy gap after each batch.
        epsilon: The accuracy that may be given up, as a fraction.
    """

    def __init__(self, initial_multiplier: float = 1.0, step_size: float = 0.5, epsilon: float = 0.0) -> None:
        require(initial_multiplier >= 0 and step_size >= 0, "PrimalDual: the multiplier and its step must be 0 or more")
        require(0 <= epsilon <= 1, "PrimalDual: epsilon is a fraction, from 0 to 1")
        self.multiplier, self.step_size, self.epsilon = initial_multiplier, step_size, epsilon

    def rewards(self, batch: Rollouts) -> Tensor:
        rewards = self.multiplier * batch.correct.double() - normalised_lengths(batch.lengths)
        gap = float(accuracy_gap(batch.correct, batch.reference.correct, self.epsilon))
        batch.metrics |= {"pd/multiplier": self.multiplier, "pd/gap": gap}
        if not has_evidence(batch):
            return batch.correct.double()
        self.multiplier = max(0.0, self.multiplier + self.step_size * gap)
        return rewards

    def state_dict(self) -> dict[str, Any]:
        return {"multiplier": self.multiplier}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.multiplier = state_dict["multiplier"]


class AroraZanette(RewardCallback):
    """Arora and Zanette (2025): a correct response pays for its length among the group's correct ones.

    Args:
        alpha: The most that length can take from a reward of 1.
    """

    def __init__(self, alpha: float = 0.1) -> None:
        require(0 <= alpha <= 1, "AroraZanette: alpha must be from 0 to 1")
        self.alpha = alpha

    def rewards(self, batch: Rollouts) -> Tensor:
        correct = batch.correct & ~batch.truncated
        lengths = batch.lengths.double().where(correct, torch.nan)
        offsets = lengths - lengths.nanmean(1, keepdim=True)
        scores = offsets / (offsets.square().nanmean(1, keepdim=True).sqrt() + 1e-7)
        return (1 - self.alpha * torch.sigmoid(scores)).where(correct, 0.0)

    def advantages(self, rewards: Tensor, batch: Rollouts) -> Tensor:
        return standardised(leave_one_out(rewards), batch.lengths)


class O1Pruner(RewardCallback):
    """The reward of Luo et al. (2025), online: length and accuracy against the frozen reference's means.

    Args:
        accuracy_weight: Their lambda.
    """

    def __init__(self, accuracy_weight: float = 4.0) -> None:
        require(accuracy_weight >= 0, "O1Pruner: accuracy_weight must be 0 or more")
        self.accuracy_weight = accuracy_weight

    def rewards(self, batch: Rollouts) -> Tensor:
        reference = batch.reference
        brevity = reference.lengths.double().mean(1, keepdim=True) / batch.lengths - 1
        gain = batch.correct.double() - reference.correct.double().mean(1, keepdim=True)
        return (brevity + self.accuracy_weight * gain).clamp(-2, 4)

    def advantages(self, rewards: Tensor, batch: Rollouts) -> Tensor:
        # Their loss weighs each response the same, and ours each token.
        return standardised(rewards, torch.ones_like(rewards)) * batch.lengths.mean() / batch.lengths


class ShorterBetter(RewardCallback):
    """Yi et al. (2025): every response pays for its distance from the group's shortest correct length.

    Args:
        alpha: The reward for a correct response.
        beta: The price of each token of distance.
    """

    def __init__(self, alpha: float = 2.0, beta: float = 0.001) -> None:
        require(alpha >= 0 and beta >= 0, "ShorterBetter: alpha and beta must be 0 or more")
        self.alpha, self.beta = alpha, beta

    def rewards(self, batch: Rollouts) -> Tensor:
        lengths = batch.lengths.double()
        shortest = lengths.where(batch.correct, torch.inf).amin(1, keepdim=True)
        target = shortest.where(shortest.isfinite(), lengths.mean(1, keepdim=True))
        return self.alpha * batch.correct - self.beta * (lengths - target).abs()


class Laser(RewardCallback):
    """LASER (2025): 1 for a correct response and a bonus if it is short, -0.5 for a wrong one, -1 for no answer.

    Args:
        target: The most tokens that earn the bonus.
        bonus: Its size.
    """

    def __init__(self, target: int = 2048, bonus: float = 0.5) -> None:
        require(target >= 1, "Laser: target must be at least 1")
        self.target, self.bonus = target, bonus

    def rewards(self, batch: Rollouts) -> Tensor:
        failure = torch.where(batch.answered, -0.5, -1.0)
        return torch.where(batch.correct, 1 + self.bonus * (batch.lengths <= self.target), failure)


class DLER(RewardCallback):
    """DLER (2025): correctness within `model.budget`, standardised over the batch's tokens, not within each group."""

    def rewards(self, batch: Rollouts) -> Tensor:
        return batch.correct.double()

    def advantages(self, rewards: Tensor, batch: Rollouts) -> Tensor:
        deviations = centred(rewards)
        varies = deviations.any(1, keepdim=True)
        return standardised(deviations, batch.lengths * varies)


class ACPO(RewardCallback):
    """The reward of Cheng et al. (2025): short when right and long when wrong, against each group's own budget.

    Args:
        accuracy_weight: Of +1 for a correct response and -1 for a wrong one.
        length_weight: Of the length against the budget.
        thinking_weight: Of fast thinking on easy problems and slow on hard ones. It needs a model that tags them.
    """

    def __init__(self, accuracy_weight: float = 1.0, length_weight: float = 0.2, thinking_weight: float = 0.1) -> None:
        self.accuracy_weight, self.length_weight, self.thinking_weight = accuracy_weight, length_weight, thinking_weight

    def rewards(self, batch: Rollouts) -> Tensor:
        lengths, correct = batch.lengths.double(), batch.correct
        solved, sign = correct.double().mean(1, keepdim=True), 2.0 * correct - 1
        # The success rate times the mean correct length is the mean of the lengths with the wrong ones as 0.
        budget = (lengths * correct).mean(1, keepdim=True) + (1 - solved) * lengths.amax(1, keepdim=True)
        fast = torch.tensor([[_fast_share(response.text) for response in group] for group in batch.responses])
        total = (
            self.accuracy_weight * sign
            - self.length_weight * sign * torch.tanh(lengths / budget - 1)
            + self.thinking_weight * torch.where(solved > 0.5, fast, 1 - fast).nan_to_num(0)
        )
        return (sign * (sign * total).clamp(min=_LEAST_MAGNITUDE)).where(solved > 0, -1.0)


def _fast_share(text: str) -> float:
    """NaN for a response with no tagged thinking."""
    characters = {"fast": 0, "slow": 0}
    for mode, thought in _THINKING.findall(text):
        characters[mode] += len(thought)
    return characters["fast"] / sum(characters.values()) if any(characters.values()) else torch.nan
