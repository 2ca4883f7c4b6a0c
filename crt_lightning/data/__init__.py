"""Problems: where they come from, how they become prompts, and the order in which training meets them."""

from crt_lightning.data._datamodule import ProblemDataModule

__all__ = ["ProblemDataModule"]
