import torch
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.grpo import standardised
from crt_lightning.rollouts import Rollouts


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
