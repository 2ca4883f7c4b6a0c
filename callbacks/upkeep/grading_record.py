"""Keeps a resumed run from mixing the verdicts of two graders."""

from itertools import chain
from typing import Any

from lightning import Callback

from crt_lightning.base.errors import require
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.callbacks.constraints import Constraints
from crt_lightning.callbacks.crt_steady import AccuracyGuard
from crt_lightning.callbacks.reward import attached
from crt_lightning.grading.fingerprint import Fingerprints, edited, grading_fingerprints


class GradingRecord(Callback):
    """Each checkpoint gets the fingerprints of the user's grading code and of the columns that the run reads.

    `regrade` accepts a change in them. `method` is the callbacks that may read columns too.
    """

    def __init__(self, method: list[Callback], regrade: bool = False) -> None:
        self.callbacks, self.regrade = method, regrade
        self._fingerprints: Fingerprints = {}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        scores = (each.functions.values() for each in attached(self, Constraints))
        guarded = [each.guard_by.partition(".")[0] for each in attached(self, AccuracyGuard) if each.guard_by]
        judges = [pl_module.grader, *chain.from_iterable(scores)]
        self._fingerprints = on_first_rank(lambda: grading_fingerprints(judges, trainer.datamodule.columns(), guarded))

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprints": self._fingerprints}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        changes = [] if self.regrade else edited(state_dict["fingerprints"], self._fingerprints)
        problem = (
            f"{' and '.join(changes)} changed after the checkpoint was saved, so old and new verdicts cannot be "
            "compared. Undo the edit, or accept it with --regrade"
        )
        on_first_rank(lambda: require(not changes, problem))
