"""Whether each level of effort kept its promise, and how its tokens follow the difficulty of the question."""

import numpy as np

from crt_lightning.base.text import in_natural_order
from crt_lightning.compare.promise import judge_level, level_evidence, verdict_in_words
from crt_lightning.reporting.cost import mean
from crt_lightning.reporting.page import Section, Table
from crt_lightning.reporting.tables import number
from crt_lightning.results.loading import Evaluated, Results, Subset

_DIFFICULTY_COLUMNS = ("difficulty", "level")
_MOST_BANDS = 12
_NOTE = "The budget follows the question where a row grows from left to right."


def levels_section(results: Results) -> Section:
    models = [model for model in results.models if model.condition.effort]
    if not models:
        return Section("Levels of effort")
    shown, everything = [*([] if results.base.condition.effort else [results.base]), *models], results.every_question
    rows, evidence, measure = [], [], results.measure
    for model in shown:
        promise, verdict = "", ""
        if level := model.description.level:
            promise, verdict = level.promise_in(measure), "needs the original"
            if not results.base.condition.effort:
                judged = judge_level(level, results.base.scores(everything), model.scores(everything))
                verdict = verdict_in_words(judged)
                evidence.append(f"{model.label}: {level_evidence(judged, measure)}.")
        accuracy, length = (mean(model, everything, name) for name in ("correct", "lengths"))
        rows.append([model.label, verdict, promise, number(accuracy, ".1f", 100), number(length, ",.1f")])
    note = " ".join(["Each is judged on all the questions, at 95% confidence.", *evidence] if evidence else [])
    promises = Table("Promises", ["Model", "Result", "Promise", f"{measure.heading}, %", "Len"], rows, note)
    return Section("Levels of effort", tables=[promises, _by_difficulty(results, shown)])


def _by_difficulty(results: Results, models: list[Evaluated]) -> Table:
    title, bands = _bands(results)
    rows = [
        [model.label, *(number(mean(model, subset, "lengths"), ",.1f") for subset in bands.values())]
        for model in models
    ]
    return Table(f"Mean tokens by {title}", ["Model", *bands], rows, _NOTE)


def _bands(results: Results) -> tuple[str, dict[str, Subset]]:
    """By the data's own column if there is one, with the band on which the base does best first."""
    outcomes = results.base.outcomes

    def subsets(values: dict[str, np.ndarray]) -> dict[str, Subset]:
        names = sorted({str(value) for own in values.values() for value in own}, key=in_natural_order)
        bands = {name: {key: own == name for key, own in values.items() if name in own} for name in names}
        return dict(sorted(bands.items(), key=lambda band: -(mean(results.base, band[1], "correct") or 0)))

    for column in _DIFFICULTY_COLUMNS:
        values = {name: [row.columns.get(column) for row in each.folder.questions] for name, each in outcomes.items()}
        distinct = {value for own in values.values() for value in own}
        if None not in distinct and 1 < len(distinct) <= _MOST_BANDS:
            return column, subsets({name: np.array(own, dtype=str) for name, own in values.items()})
    rates = {name: each.correct.mean(1) for name, each in outcomes.items()}
    named = {name: np.select([rate == 1, rate > 0], ["always", "sometimes"], "never") for name, rate in rates.items()}
    return f"how often the base is {results.measure.passing}", subsets(named)
