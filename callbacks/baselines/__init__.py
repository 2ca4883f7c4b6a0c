"""Methods to compare CRT with. docs/baselines.md says where each departs from its original."""

from crt_lightning.callbacks.baselines._acpo import ACPO
from crt_lightning.callbacks.baselines._arora_zanette import AroraZanette
from crt_lightning.callbacks.baselines._controls import AccuracyOnly, LengthOnly
from crt_lightning.callbacks.baselines._dler import DLER
from crt_lightning.callbacks.baselines._laser import Laser
from crt_lightning.callbacks.baselines._o1_pruner import O1Pruner
from crt_lightning.callbacks.baselines._primal_dual import PrimalDual
from crt_lightning.callbacks.baselines._shorter_better import ShorterBetter

__all__ = [
    "ACPO",
    "DLER",
    "AccuracyOnly",
    "AroraZanette",
    "Laser",
    "LengthOnly",
    "O1Pruner",
    "PrimalDual",
    "ShorterBetter",
]
