"""GRPO's arithmetic, as functions on tensors."""

from crt_lightning.grpo.advantages import centred, group_advantages, leave_one_out, standardised
from crt_lightning.settings.update import LossSettings

__all__ = ["LossSettings", "centred", "group_advantages", "leave_one_out", "standardised"]
