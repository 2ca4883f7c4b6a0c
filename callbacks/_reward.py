from abc import ABC, abstractmethod

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning._errors import require
from crt_lightning.rollouts import Rollouts


class RewardCallback(Callback, ABC):
    """A training method. Define `rewards`; GRPO then moves the policy towards each group's better responses."""

    @abstractmethod
    def rewards(self, batch: Rollouts) -> Tensor:
        """One reward for each response, [problems, samples]."""

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Rollouts, batch_idx: int
    ) -> None:
        name, shape = type(self).__name__, batch.lengths.shape
        rewards = self.rewards(batch)
        require(
            isinstance(rewards, Tensor) and rewards.shape == shape,
            f"{name}.rewards must return a tensor of shape {list(shape)}, one reward for each response",
        )
        require(rewards.isfinite().all(), f"{name}.rewards returned a reward that is not finite")
        batch.rewards = rewards.detach().cpu()
