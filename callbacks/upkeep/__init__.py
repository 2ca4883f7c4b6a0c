"""What every run needs, whatever its method. Some have a config key of their own, and survive a swap of callbacks."""

from lightning import Callback, LightningModule, Trainer

from crt_lightning.module import GRPOModule
from crt_lightning.run.job import job_of


class Upkeep(Callback):
    """Gives its subclasses the job, its folder and the module."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, GRPOModule)
        self.job, self.run, self.module = job_of(trainer), job_of(trainer).folder, pl_module


def is_due(step: int, every_n_steps: int | None) -> bool:
    return bool(every_n_steps and step % every_n_steps == 0)
