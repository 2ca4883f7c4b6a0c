import torch
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.rollouts import Rollouts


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
