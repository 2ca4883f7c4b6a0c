"""What could make a verdict untrue of the model in production."""

from collections.abc import Iterator

from crt_lightning.compare.promise import on_unjudged_promises
from crt_lightning.results.loading import LEFT_OUT, Evaluated, Results
from crt_lightning.results.measures import MOST_CUT_OFF
from crt_lightning.settings.decoding import ROWS_DECODE, decoding_in_words

_UNEVEN = 4


def why_void(results: Results) -> str | None:
    """What makes the comparison worthless, however it came out."""
    if results.was_all_trained_on:
        return "every question was in the training data. Evaluate on others."
    if not any(outcomes.correct.any() for each in results.models for outcomes in each.outcomes.values()):
        advice = "Check the grader with `grade`."
        return f"no model gets any question right, so equal {results.measure} shows nothing. {advice}"
    return None


def on_uneven_benchmarks(results: Results) -> list[str]:
    sizes = {name: int(members.sum()) for name, members in results.every_question.items()}
    if _UNEVEN * sizes[smallest := min(sizes, key=lambda name: sizes[name])] > max(sizes.values()):
        return []
    return [
        f"Each benchmark must grow in proportion, and {smallest}, with only {sizes[smallest]:,}, weighs as much as any "
        "other. --benchmarks can leave it out."
    ]


def cautions(results: Results, model: Evaluated) -> Iterator[str]:
    """Sentences about the base and this model."""
    yield from (note for note in results.notes if LEFT_OUT in note)
    cut_off = {benchmark: outcomes.truncated.mean() for benchmark, outcomes in model.outcomes.items()}
    worst = max(cut_off, key=lambda benchmark: cut_off[benchmark])
    cap, settings = model.description.production_cap, model.outcomes[worst].settings
    if cut_off[worst] > MOST_CUT_OFF and not (cap and cap == settings["max_tokens"]):
        yield (
            f"The cap cut off {cut_off[worst]:.0%} of its responses on {worst}. Unless production has that cap, raise "
            "--max_tokens."
        )
    if model.decoding != results.base.decoding:
        yield f"It was sampled at {model.decoding}, and the base at {results.base.decoding}."
    elif settings["temperature"] is None and model.description.weights != results.base.description.weights:
        yield "Each was sampled at its server's own temperature, and those may differ. --temperature sets it for both."
    yield from on_unjudged_promises(results.base)
    if strangers := [each.label for each in results.others if each.folder.is_in_sweep and not each.is_free]:
        yield f"{strangers[0]}, and the rest of its sweep, are of another model than the base, and so are not free."
    rows = {ROWS_DECODE: settings.get(ROWS_DECODE)}
    if model.run and (trained := decoding_in_words(**model.run["decoding"], **rows)) != model.decoding:
        yield f"This is at {model.decoding}, whereas the run judged its promise at {trained}."
