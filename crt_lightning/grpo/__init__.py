"""GRPO's arithmetic, as functions on tensors."""

from crt_lightning.grpo._advantages import group_advantages
from crt_lightning.grpo._loss import LossSettings

__all__ = ["LossSettings", "group_advantages"]
