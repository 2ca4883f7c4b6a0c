import torch
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.grpo import leave_one_out, standardised
from crt_lightning.rollouts import Rollouts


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
