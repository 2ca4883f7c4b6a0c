"""The grader for episodes that their environment scores."""

from collections.abc import Sequence

from crt_lightning.base.errors import require
from crt_lightning.core.transcript import Transcript
from crt_lightning.grading.functions import Function, name_for_workers
from crt_lightning.grading.interface import Attempt, Grader, Verdict


class EnvironmentGrader(Grader):
    """Marks an episode correct when its environment's `get_reward`, plus any function's score, is high enough.

    Both are called as the episode ends, in the process that has its environment. An episode has no answer unless
    the model ends it, with a last turn that is not empty.

    Args:
        function: A reward function in TRL's form, which may take `environments`, as FILE.py:NAME or a dotted path.
        threshold: The least reward of a correct episode. null is 1, and is refused where two rewards are added.
    """

    gold_form = "any"

    def __init__(self, function: Function | None = None, threshold: float | None = None) -> None:
        self.function, self.threshold = name_for_workers(function) if function else None, threshold
        self._remember(function=self.function)

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        require(all(each.transcript for each in attempts), "EnvironmentGrader needs episodes: give environment_factory")
        return [self._verdict(each.transcript) for each in attempts if each.transcript]

    def _verdict(self, episode: Transcript) -> Verdict:
        if episode.reward is None:
            return Verdict.ERROR if episode.is_finished else Verdict.NO_ANSWER
        return Verdict.CORRECT if episode.reward >= (1 if self.threshold is None else self.threshold) else Verdict.WRONG
