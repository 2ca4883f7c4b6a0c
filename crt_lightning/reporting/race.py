"""On the testbed's race, measures models against the best trade that is possible."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from statistics import fmean

import numpy as np

from crt_lightning.reporting.figures import as_png, new_figure, styled
from crt_lightning.reporting.page import Picture, Section, Table
from crt_lightning.reporting.records import Record
from crt_lightning.reporting.tables import mean_and_spread
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.testbed import race

_READING = (
    "Expected accuracy is each response's exact chance of being right from where it stopped, which takes the luck of "
    "the unread moves out. A response whose trace has a slip counts by its verdict. Excess tokens are the mean length "
    "less the fewest with which any model that cannot add ahead reaches the same expected accuracy."
)
_COLUMNS = {
    "Expected accuracy, %": ("expected_accuracy", ".2f", 100),
    "Change, points": ("expected_change", "+z.2f", 100),
    "Len": ("length", ".1f", 1),
    "Excess tokens": ("excess_tokens", ".2f", 1),
}


def is_race(outcomes: Outcomes) -> bool:
    """A response with a slip counts by its verdict, so the verdicts must come from gold answers."""
    return outcomes.measure.has_gold and all(
        race.is_question(question.question) for question in outcomes.folder.questions
    )


def expected_accuracies(outcomes: Outcomes) -> np.ndarray:
    """One for each question."""
    questions, chances = outcomes.folder.questions, []
    for row in outcomes.folder.responses():
        chance = race.expected_accuracy(questions[row.question].question, row.reply.text, row.correct)
        chances.append(row.correct if row.reply.truncated else chance)
    return np.reshape(chances, outcomes.correct.shape).mean(1)


def race_record(base: Outcomes, model: Outcomes, questions: np.ndarray | None = None) -> Record:
    questions = base.questions.unseen if questions is None else questions
    before, after = (fmean(expected_accuracies(each)[questions]) for each in (base, model))
    return standing(before, after, float(model.lengths[questions].mean()))


def standing(before: float, after: float, length: float) -> Record:
    """`before` and `after` are expected accuracies."""
    return {
        "length": length,
        "expected_accuracy": after,
        "expected_change": after - before,
        "excess_tokens": race.excess_tokens(after, length),
    }


def race_section(base: Record, models: Mapping[str, Sequence[Record]]) -> Section:
    """A model with several records has one for each seed."""
    rows = [
        [name, *(mean_and_spread(records, *column) for column in _COLUMNS.values())]
        for name, records in {"base": [base], **models}.items()
    ]
    table = Table("Against the optimal frontier", ["Model", *_COLUMNS], rows)
    return Section("The race", [_READING], [table], [_picture(base, models)])


@styled
def _picture(base: Record, models: Mapping[str, Sequence[Record]]) -> Picture:
    figure = new_figure(4.6)
    axes = figure.add_subplot(xlabel="Mean tokens", ylabel="Expected accuracy, %")
    accuracies, lengths = np.array(race.frontier()).T
    handles = {"the optimal frontier": axes.plot(lengths, 100 * accuracies, color="black", linewidth=1)[0]}
    axes.axhline(100 * base["expected_accuracy"], color="grey", linewidth=0.7, linestyle=":")
    handles["base"] = axes.plot(base["length"], 100 * base["expected_accuracy"], "k*", markersize=13)[0]
    for place, ((name, records), marker) in enumerate(zip(models.items(), cycle("osD^vPX"))):
        points = np.array([(record["length"], 100 * record["expected_accuracy"]) for record in records])
        axes.plot(*points.T, marker, color=f"C{place % 10}", markersize=3, alpha=0.4)
        handles[name] = axes.plot(*points.mean(0), marker, color=f"C{place % 10}", markersize=7)[0]
    figure.legend(handles.values(), handles, loc="outside right center")
    note = "Nothing can lie to the left of the frontier except by chance, or by adding ahead."
    return Picture("The race and its optimal frontier", as_png(figure), note)
