"""Responses to one question, side by side."""

from collections.abc import Sequence

import numpy as np

from crt_lightning.evaluation._report.page import SideBySide
from crt_lightning.evaluation._results import Evaluated, Outcomes

_MOST_CHARACTERS = 20_000


def side_by_side(
    title: str, models: Sequence[Evaluated], benchmark: str, index: int, correct: Sequence[bool] = ()
) -> SideBySide:
    """`correct` is the verdict to show for each model. By default it is the commoner one."""
    shown = correct or [model.outcomes[benchmark].correct[index].mean() >= 0.5 for model in models]
    question = models[0].outcomes[benchmark].folder.questions[index]
    return SideBySide(
        f"{title}: {benchmark}, question {index}",
        _clipped(f"{question['question']}\n\nAnswer: {question['answer']}"),
        [
            _typical_response(model.label, model.outcomes[benchmark], index, right)
            for model, right in zip(models, shown, strict=True)
        ],
    )


def typical_question(models: Sequence[Evaluated], benchmark: str) -> int:
    """Of the questions that are most often answered rightly, the one with the median change in length."""
    outcomes = [model.outcomes[benchmark] for model in models]
    accuracy = sum(outcome.correct.mean(1) for outcome in outcomes)
    best = np.flatnonzero(accuracy == np.max(accuracy))
    return _median(best, outcomes[-1].lengths.mean(1) / outcomes[0].lengths.mean(1))


def _typical_response(label: str, outcomes: Outcomes, index: int, right: bool) -> tuple[str, str]:
    """The one of median length among those with that verdict."""
    correct = outcomes.correct[index]
    sample = _median(np.flatnonzero(correct == right), outcomes.lengths[index])
    row = outcomes.folder.response(index * len(correct) + sample)
    facts = f"{row['length']:,} tokens, {'cut off' if row['truncated'] else row['verdict'].replace('_', ' ')}"
    return f"{label}: {facts} ({correct.sum()} of {len(correct)} correct)", _clipped(row["response"])


def _median(places: np.ndarray, values: np.ndarray) -> int:
    return int(places[np.argsort(values[places], kind="stable")[len(places) // 2]])


def _clipped(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters are left out here]\n\n{text[-half:]}"
