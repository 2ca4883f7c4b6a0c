"""What a verdict must allow for where responses were graded against the original model's answers."""

from statistics import fmean

import numpy as np

from crt_lightning.results.loading import Evaluated, Results

_MOST_SAVED_UNCHECKED = 0.5


def why_unchecked(results: Results, model: Evaluated, margin: float) -> str | None:
    """Where the original has no majority answer both models fail, so a model that gives up there looks no worse."""
    has_no_majority, saved, change = _by_question(results, model)
    if not has_no_majority.any():
        return None
    advice = "Labels can settle it: see `report --disagreements`."
    if saved[has_no_majority].sum() > _MOST_SAVED_UNCHECKED * saved.sum() > 0:
        return f"most of the saving is on questions to which the original has no clear answer to compare with. {advice}"
    if has_no_majority.all() or change[~has_no_majority].mean() < -margin:
        return f"the questions to which the original has a clear answer do not show that the margin holds. {advice}"
    return None


def on_missing_gold(results: Results, model: Evaluated) -> list[str]:
    """The sentence that says what was measured in the place of accuracy, if anything was."""
    questions = (row for outcomes in results.base.outcomes.values() for row in outcomes.folder.questions)
    if not (unclear := [bool(row.has_no_majority) for row in questions if row.is_pseudo_labelled]):
        return []
    sentences = [f"With no gold answers, this shows {results.measure} and not accuracy."]
    if any(unclear):
        has_no_majority, saved, _ = _by_question(results, model)
        share = (
            f", which give {saved[has_no_majority].sum() / saved.sum():z.0%} of the saving" if saved.sum() > 0 else ""
        )
        sentences.append(f"The original has no clear answer to {fmean(unclear):.0%} of those questions{share}.")
    return sentences


def _by_question(results: Results, model: Evaluated) -> tuple[np.ndarray, ...]:
    """Whether the original has no majority answer, the tokens saved, and the change in the share that passes."""
    parts = []
    for name, old in results.base.outcomes.items():
        new = model.outcomes[name]
        has_no_majority = np.array([bool(row.has_no_majority) for row in old.folder.questions])
        own = has_no_majority, old.lengths.mean(1) - new.lengths.mean(1), new.correct.mean(1) - old.correct.mean(1)
        parts.append([each[old.questions.unseen] for each in own])
    return tuple(map(np.concatenate, zip(*parts, strict=True)))
