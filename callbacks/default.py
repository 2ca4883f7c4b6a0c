"""The method of a run that names none."""

from collections.abc import Iterable

from lightning import Callback

from crt_lightning.base.console import say
from crt_lightning.callbacks.constraints import Constraints
from crt_lightning.callbacks.crt import FreezeLengthStats, RectificationController, StageSwitch
from crt_lightning.callbacks.crt_plus import CorrectFirst, GuardMemory
from crt_lightning.callbacks.crt_steady import AccuracyGuard, Rehearsal, TokenPrice
from crt_lightning.callbacks.reward import RewardCallback

_STEADY: tuple[type[Callback], ...] = (TokenPrice, AccuracyGuard, Rehearsal)
_PAPER: tuple[type[Callback], ...] = (RectificationController, StageSwitch, FreezeLengthStats)
_ONLY_WITH_THE_PAPERS = (*_PAPER, CorrectFirst, GuardMemory, Constraints)


def missing_from_method(given: Iterable[type], named: Iterable[str] = ()) -> list[type[Callback]]:
    """Where no callback sets the rewards, the callbacks of crt_steady that are not yet given.

    A callback that works only in the paper's method asks for that one, whether it is `given` or `named` in a flag.
    """
    kinds, names = list(given), set(named)
    if any(issubclass(kind, RewardCallback) for kind in kinds):
        return []
    is_papers = any(
        part.__name__ in names or any(issubclass(kind, part) for kind in kinds) for part in _ONLY_WITH_THE_PAPERS
    )
    if kinds or is_papers:  # a later config's list replaces an earlier one's, so the user may have meant another method
        method = "the paper's CRT" if is_papers else "the default, crt_steady"
        say(f"No callback sets the rewards, so the method is {method}.")
    return [part for part in (_PAPER if is_papers else _STEADY) if not any(issubclass(kind, part) for kind in kinds)]
