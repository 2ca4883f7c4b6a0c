from torch import Tensor

from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.grpo import centred, standardised
from crt_lightning.rollouts import Rollouts


class DLER(RewardCallback):
    """DLER (2025): correctness within `model.budget`, standardised over the batch's tokens, not within each group."""

    def rewards(self, batch: Rollouts) -> Tensor:
        return batch.correct.double()

    def advantages(self, rewards: Tensor, batch: Rollouts) -> Tensor:
        deviations = centred(rewards)
        varies = deviations.any(1, keepdim=True)
        return standardised(deviations, batch.lengths * varies)
