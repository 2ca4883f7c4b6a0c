"""GRPO's arithmetic, as functions on tensors."""

from crt_lightning.grpo._advantages import centred, group_advantages, leave_one_out, standardised
from crt_lightning.grpo._loss import LossSettings

__all__ = ["LossSettings", "centred", "group_advantages", "leave_one_out", "standardised"]
