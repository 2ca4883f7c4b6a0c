import torch
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.rollouts import Rollouts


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
