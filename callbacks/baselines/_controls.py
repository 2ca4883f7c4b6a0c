"""Each of CRT's two rewards, with no controller."""

from torch import Tensor

from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.callbacks._rules import normalised_lengths
from crt_lightning.rollouts import Rollouts


class AccuracyOnly(RewardCallback):
    """Plain GRPO: 1 for a correct response."""

    def rewards(self, batch: Rollouts) -> Tensor:
        return batch.correct.double()


class LengthOnly(RewardCallback):
    """Rewards brevity, right or wrong."""

    def rewards(self, batch: Rollouts) -> Tensor:
        return -normalised_lengths(batch.lengths)
