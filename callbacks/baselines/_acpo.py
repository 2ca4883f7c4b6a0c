import re

import torch
from torch import Tensor

from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.rollouts import Rollouts

_THINKING = re.compile(r"<(fast|slow)_think>(.*?)</\1_think>", re.DOTALL)
_LEAST_MAGNITUDE = 0.1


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
