"""The callbacks that make up a training method. They go in `trainer.callbacks`, in any order."""

from crt_lightning.callbacks._constraints import Constraints
from crt_lightning.callbacks._controller import RectificationController
from crt_lightning.callbacks._correct_first import CorrectFirst
from crt_lightning.callbacks._freeze_length_stats import FreezeLengthStats
from crt_lightning.callbacks._guard_memory import GuardMemory
from crt_lightning.callbacks._reward import RewardCallback
from crt_lightning.callbacks._rules import normalised_lengths
from crt_lightning.callbacks._stage_switch import StageSwitch

__all__ = [
    "Constraints",
    "CorrectFirst",
    "FreezeLengthStats",
    "GuardMemory",
    "RectificationController",
    "RewardCallback",
    "StageSwitch",
    "normalised_lengths",
]
