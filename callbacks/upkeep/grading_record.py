"""Keeps a resumed run from mixing the verdicts of two graders."""

from itertools import chain
from typing import Any

from lightning import Callback

from crt_lightning.base.errors import require
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.callbacks.constraints import Constraints
from crt_lightning.callbacks.crt_steady import AccuracyGuard
from crt_lightning.callbacks.reward import attached
from crt_lightning.core.transcript import Transcript
from crt_lightning.grading import Attempt, Verifier
from crt_lightning.grading.by_source import graders_within
from crt_lightning.grading.fingerprint import Fingerprints, edited, grading_fingerprints
from crt_lightning.run.job import job_of


class GradingRecord(Callback):
    """Each checkpoint gets the fingerprints of the user's grading code and of the columns that the run reads.

    It also keeps the responses by which each verifier is checked, so that an outage is still seen after a resume.
    `method` is the callbacks that may read columns too.
    """

    def __init__(self, method: list[Callback]) -> None:
        self.callbacks = method
        self._fingerprints: Fingerprints = {}
        self._verifiers: list[Verifier] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._regrade, grader = job_of(trainer).regrade, job_of(trainer).settings.model.grader
        scores = (each.functions.values() for each in attached(self, Constraints))
        guarded = [each.guard_by.partition(".")[0] for each in attached(self, AccuracyGuard) if each.guard_by]
        self._verifiers = [each for each in graders_within(grader) if isinstance(each, Verifier)]
        judges = [grader, *chain.from_iterable(scores), *job_of(trainer).tools.code_with(grader)]
        self._fingerprints = on_first_rank(lambda: grading_fingerprints(judges, trainer.datamodule.columns(), guarded))

    def state_dict(self) -> dict[str, Any]:
        known = [
            [(_as_plain(attempt), right) for pairs in verifier.known.values() for attempt, right in pairs]
            for verifier in self._verifiers
        ]
        return {"fingerprints": self._fingerprints, "known": known}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        changes = [] if self._regrade else edited(state_dict["fingerprints"], self._fingerprints)
        problem = (
            f"{' and '.join(changes)} changed after the checkpoint was saved, so old and new verdicts cannot be "
            "compared. Undo the edit, or accept it with --regrade"
        )
        on_first_rank(lambda: require(not changes, problem))
        for verifier, known in zip(self._verifiers, [] if self._regrade else state_dict["known"], strict=False):
            verifier.restore_known((_from_plain(**fields), right) for fields, right in known)


def _as_plain(attempt: Attempt) -> dict[str, Any]:
    transcript = attempt.transcript and attempt.transcript.to_stored()
    return vars(attempt) | {"token_ids": list(map(int, attempt.token_ids)), "transcript": transcript}


def _from_plain(transcript: dict[str, Any] | None = None, **fields: Any) -> Attempt:
    return Attempt(**fields, transcript=Transcript.from_stored(transcript) if transcript else None)
