"""Gives a run's problems their pseudo-labels, and says how that went. With gold answers it does nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

from transformers import PreTrainedTokenizerBase

from crt_lightning.base.console import timed
from crt_lightning.collect.models import Model
from crt_lightning.collect.pseudo_labels import for_a_vote, with_pseudo_labels
from crt_lightning.collect.responder import decoded
from crt_lightning.collect.scheduler import Draw, Scheduler
from crt_lightning.core.problem import Problem
from crt_lightning.grading.by_source import comparing_graders
from crt_lightning.grading.comparing import Comparing
from crt_lightning.rollouts import Rollouts
from crt_lightning.settings.decoding import IN_PLACE_OF_GREEDY
from crt_lightning.settings.run import ModelSettings

_NO_MAJORITY = "standard/split"  # the metric for the share of a step's problems that have no majority answer
_MOST_WITHOUT_MAJORITY = 0.5


class Labeller:
    """`is_needed` is false where every problem has a gold answer. One that `remembers` labels each problem once."""

    def __init__(
        self, settings: ModelSettings, scheduler: Scheduler, tokenizer: PreTrainedTokenizerBase, remembers: bool
    ) -> None:
        self._settings, self._scheduler, self._tokenizer = settings, scheduler, tokenizer
        self.is_needed = bool(comparing_graders(settings.grader))
        self._of_held_out: dict[str, str] = {}  # by the problem's id
        self._remembers = remembers
        self._known: dict[str, tuple[str, bool]] = {}  # likewise, with whether it has no majority

    def for_training(
        self, problems: Sequence[Problem], step: int, metrics: dict[str, float], purpose: str = "standard"
    ) -> list[Problem]:
        """It leaves out the problems on which the original model has no majority answer."""
        if not self.is_needed:
            return list(problems)
        known = self._known if self._remembers else {}
        new = self._labelled([each for each in problems if each.id not in known], purpose, step, metrics)
        known |= {each.id: (each.gold, each.has_no_majority) for each in new}
        labelled = [replace(each, gold=known[each.id][0], has_no_majority=known[each.id][1]) for each in problems]
        metrics[f"{purpose}/split"] = fmean(each.has_no_majority for each in labelled)
        # A batch cannot be empty. With no label nothing passes, so the guards see no evidence in what is left.
        return [each for each in labelled if not each.has_no_majority] or [replace(labelled[0], gold="")]

    def for_held_out(self, problems: Sequence[Problem], as_in_production: Sequence[Problem]) -> list[Problem]:
        """The labels are drawn once, as production asks, and serve before and after training."""
        known = self._of_held_out
        if not self.is_needed:
            return list(problems)
        if missing := {each.id: each for each in (*problems, *as_in_production) if each.id not in known}:
            known |= {each.id: each.gold for each in self._labelled([*missing.values()], "standard", 0, {})}
        return [replace(each, gold=known[each.id]) for each in problems]

    def forget_held_out(self) -> None:
        self._of_held_out.clear()

    def as_floor(self, of_original: Rollouts) -> Rollouts:
        """The original model's rollouts, as the policy is held to them."""
        return of_original.with_errors_accepted() if self.is_needed else of_original

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"held_out_standards": self._of_held_out, "pseudo_labels": self._known}
        return {name: labels for name, labels in state.items() if labels}

    def load_state_dict(self, state: Mapping[str, Any], is_regraded: bool) -> None:
        self._of_held_out.update(state.get("held_out_standards", {}))
        self._known = {} if is_regraded else dict(state.get("pseudo_labels", {}))

    def _labelled(
        self, problems: Sequence[Problem], purpose: str, step: int, metrics: dict[str, float]
    ) -> list[Problem]:
        def answers(grader: Comparing, some: list[Problem], counts: list[int]) -> list[list[str]]:
            served = self._settings.served_decoding
            decoding = replace(served, temperature=grader.temperature or served.temperature or IN_PLACE_OF_GREEDY)
            title = f"{f'step {step}' if step else 'held out'}: sampling the original's answers"
            asked = [for_a_vote(each, grader) for each in some]
            draw = Draw(Model.ORIGINAL, purpose, step, asked, counts, decoding, title, is_as_served=True)
            drawn = [each for group in self._scheduler.result(draw).groups for each in group]
            texts = zip(drawn, decoded(self._tokenizer, drawn), strict=True)
            for name, count in {"responses": len(drawn), "tokens": sum(len(each.token_ids) for each in drawn)}.items():
                metrics[f"standard/{name}"] = metrics.get(f"standard/{name}", 0) + count
            return [["" if each.truncated else text for each, text in islice(texts, count)] for count in counts]

        with timed(metrics, f"time/{purpose}"):
            return with_pseudo_labels(problems, self._settings.grader, answers) if problems else []


def step_words(metrics: Mapping[str, float]) -> Iterator[str]:
    """For the terminal's line."""
    if _NO_MAJORITY in metrics:
        yield f"split {metrics[_NO_MAJORITY]:3.0%}"
    if "judge/calls" in metrics:
        yield f"{metrics['judge/calls']:,} judge calls"


def step_warning(metrics: Mapping[str, float]) -> str | None:
    if metrics.get(_NO_MAJORITY) == 1:
        return "the original model has no clear answer to any of this step's problems, so none was rewarded"
    return None


def trial_findings(batches: Sequence[Rollouts]) -> tuple[str, list[str]]:
    """For `check`: a line of its report, and any concerns."""
    if not (shares := [batch.metrics[_NO_MAJORITY] for batch in batches if _NO_MAJORITY in batch.metrics]):
        return "", []
    line = f"  split        {fmean(shares):.0%} of problems have no clear answer from it, and are not trained on\n"
    concern = (
        "the model is split on most problems, so little can be guarded. Lower the vote's temperature, or for free "
        "text take PairwiseJudge"
    )
    return line, [concern] * (fmean(shares) > _MOST_WITHOUT_MAJORITY)
