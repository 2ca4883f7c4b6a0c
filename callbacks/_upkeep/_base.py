from pathlib import Path

from lightning import Callback, LightningModule, Trainer

from crt_lightning._run_folder import RunFolder
from crt_lightning.module import GRPOModule


class Upkeep(Callback):
    """Gives its subclasses the run's folder and the module."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        assert isinstance(pl_module, GRPOModule)
        self.run, self.module = RunFolder(Path(trainer.default_root_dir)), pl_module


def is_due(step: int, every_n_steps: int | None) -> bool:
    return bool(every_n_steps and step % every_n_steps == 0)
