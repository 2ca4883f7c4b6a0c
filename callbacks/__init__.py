"""The callbacks that make up a training method, and those that save and log a run. Their order does not matter."""

from crt_lightning.callbacks.constraints import Constraints
from crt_lightning.callbacks.crt import FreezeLengthStats, RectificationController, StageSwitch, normalised_lengths
from crt_lightning.callbacks.crt_effort import EffortLevels
from crt_lightning.callbacks.crt_exits import EarlyExits
from crt_lightning.callbacks.crt_plus import CorrectFirst, GuardMemory
from crt_lightning.callbacks.crt_steady import AccuracyGuard, Rehearsal, TokenPrice
from crt_lightning.callbacks.plateau import Plateau
from crt_lightning.callbacks.reward import RewardCallback
from crt_lightning.callbacks.upkeep.logs import Samples
from crt_lightning.callbacks.upkeep.progress import Progress
from crt_lightning.callbacks.upkeep.saving import Checkpoints, Export

__all__ = [
    "AccuracyGuard",
    "Checkpoints",
    "Constraints",
    "CorrectFirst",
    "EarlyExits",
    "EffortLevels",
    "Export",
    "FreezeLengthStats",
    "GuardMemory",
    "Plateau",
    "Progress",
    "RectificationController",
    "Rehearsal",
    "RewardCallback",
    "Samples",
    "StageSwitch",
    "TokenPrice",
    "normalised_lengths",
]
