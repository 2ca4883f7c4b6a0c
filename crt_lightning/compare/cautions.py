"""What could make a verdict untrue of the model in production."""

from collections.abc import Iterator
from statistics import fmean

import numpy as np

from crt_lightning.results.loading import LEFT_OUT, Evaluated, Results
from crt_lightning.results.measures import MOST_CUT_OFF
from crt_lightning.settings.decoding import decoding_in_words

_UNEVEN = 4
_MOST_SAVED_UNCHECKED = 0.5


def why_void(results: Results) -> str | None:
    """What makes the comparison worthless, however it came out."""
    if results.was_all_trained_on:
        return "every question was in the training data. Evaluate on others."
    if not any(outcomes.correct.any() for each in results.models for outcomes in each.outcomes.values()):
        return "no model gets any question right, so equal accuracy shows nothing. Check the grader with `grade`."
    return None


def why_unchecked(results: Results, model: Evaluated, margin: float) -> str | None:
    """Where the original is split, both models fail whatever they say, so giving up there looks like a tie."""
    is_split, saved, change = _by_question(results, model)
    if not is_split.any():
        return None
    advice = "Labels can settle it: see `report --disagreements`."
    if saved[is_split].sum() > _MOST_SAVED_UNCHECKED * saved.sum() > 0:
        return f"most of the saving is on questions to which the original has no clear answer to compare with. {advice}"
    if is_split.all() or change[~is_split].mean() < -margin:
        return f"the questions to which the original has a clear answer do not show that the margin holds. {advice}"
    return None


def _by_question(results: Results, model: Evaluated) -> tuple[np.ndarray, ...]:
    """Whether the original is split on it, the tokens that are saved, and the change in the share that passes."""
    parts = []
    for name, old in results.base.outcomes.items():
        new, is_split = model.outcomes[name], np.array([bool(row.get("is_split")) for row in old.folder.questions])
        own = is_split, old.lengths.mean(1) - new.lengths.mean(1), new.correct.mean(1) - old.correct.mean(1)
        parts.append([each[old.questions.unseen] for each in own])
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def on_uneven_benchmarks(results: Results) -> list[str]:
    sizes = {name: int(members.sum()) for name, members in results.every_question.items()}
    if _UNEVEN * sizes[smallest := min(sizes, key=lambda name: sizes[name])] > max(sizes.values()):
        return []
    return [
        f"Each benchmark must grow in proportion, and {smallest}, with only {sizes[smallest]:,}, weighs as much as any "
        "other. --benchmarks can leave it out."
    ]


def on_missing_gold(results: Results, model: Evaluated) -> list[str]:
    questions = (row for outcomes in results.base.outcomes.values() for row in outcomes.folder.questions)
    if not (split := [row["is_split"] for row in questions if "is_split" in row]):
        return []
    is_split, saved, _ = _by_question(results, model)
    share = f", which give {saved[is_split].sum() / saved.sum():z.0%} of the saving" if saved.sum() > 0 else ""
    unclear = (
        f" The original has no clear answer to {fmean(split):.0%} of those questions{share}." if any(split) else ""
    )
    return [f"With no gold answers, this shows {results.measure} and not accuracy.{unclear}"]


def cautions(results: Results, model: Evaluated) -> Iterator[str]:
    """Sentences about the base and this model."""
    yield from (note for note in results.notes if LEFT_OUT in note)
    cut_off = {benchmark: outcomes.truncated.mean() for benchmark, outcomes in model.outcomes.items()}
    if cut_off[worst := max(cut_off, key=lambda benchmark: cut_off[benchmark])] > MOST_CUT_OFF:
        yield (
            f"The cap cut off {cut_off[worst]:.0%} of its responses on {worst}. Unless production has that cap, raise "
            "--max_tokens."
        )
    if model.decoding != results.base.decoding:
        yield f"It was sampled at {model.decoding}, and the base at {results.base.decoding}."
    if results.base.shortcut.effort:
        yield f"The base here is {results.base.label}. To judge the promises, give the original model's results first."
    if strangers := [each.label for each in results.others if each.is_in_sweep and not each.is_free]:
        yield f"{strangers[0]}, and the rest of its sweep, are of another model than the base, and so are not free."
    if model.run and (trained := decoding_in_words(**model.run["decoding"])) != model.decoding:
        yield f"This is at {model.decoding}, whereas the run judged its promise at {trained}."
