"""The section that opens a report: the decision, the figures behind it, and responses to look at."""

from collections.abc import Sequence
from itertools import groupby
from statistics import fmean

import numpy as np

from crt_lightning.compare.decision import Standing
from crt_lightning.compare.gate import Rule
from crt_lightning.compare.selection import Selection, candidate
from crt_lightning.core.measure import Measure
from crt_lightning.grading.interface import Verdict
from crt_lightning.reporting.cost import quantile
from crt_lightning.reporting.page import Section, SideBySide, Table
from crt_lightning.reporting.records import comparison_record, subset_records
from crt_lightning.reporting.tables import candidates, change_cells, change_header
from crt_lightning.results.loading import Evaluated, Results, Subset
from crt_lightning.results.outcomes import Outcomes

_REGRESSIONS = 3
_MOST_CHARACTERS = 20_000


def verdict(results: Results, selection: Selection, rule: Rule) -> Section:
    base, model, subset = results.base, selection.subject.model, selection.tested
    before, after = subset_records(base, model, subset)
    questions = f"{after['questions']:,} questions"
    basis = f"the {questions} that were kept for the test" if selection.used_separate_test_set else f"all {questions}"
    tails = [quantile(each, subset, "lengths", 0.95) for each in (base, model)]
    figures = (
        f"On {basis}, {results.measure} goes from {before['accuracy']:.1%} to {after['accuracy']:.1%} at "
        f"{results.decoding}, a change of {change_cells(after)[0]} points. Mean tokens go from "
        f"{before['length']:,.1f} to {after['length']:,.1f}, and the 95th percentile from "
        f"{tails[0]:,.0f} to {tails[1]:,.0f}."
    )
    medians, slowest = ([quantile(each, subset, "seconds", share) for each in (base, model)] for share in (0.5, 0.95))
    if None not in medians:
        figures += (
            f" Median latency goes from {medians[0]:.2f} to {medians[1]:.2f} seconds, and its 95th percentile from "
            f"{slowest[0]:.2f} to {slowest[1]:.2f}."
        )
        loads = [quantile(each, subset, "concurrency", 0.5) for each in (base, model)]
        if loads[0] != loads[1]:
            figures += (
                f" Those are not like for like: they were timed with {loads[0]:g} and {loads[1]:g} requests at once."
            )
    tables = slice_tables(selection.subject, rule, results.measure)
    if len(results.others) > 1:
        found = [candidate(each) for each in selection.standings]
        tables.append(candidates(f"The candidates, on {questions}", found, results.measure))
    notes = (note for note in results.notes if note not in selection.explanation)
    return Section("Verdict", [selection.explanation, figures, *notes], tables)


def slice_tables(standing: Standing, rule: Rule, measure: Measure) -> list[Table]:
    tables, note = [], f"On every question. A slice may lose {rule.slice_margin * 100:g} points."
    shown = {each.column for each in standing.slices if each.is_named or each.has_lost}
    for column, slices in groupby((each for each in standing.slices if each.column in shown), lambda each: each.column):
        rows = []
        for each in slices:
            new = comparison_record([(each.before, each.after)], is_base=False)
            accuracy = f"{fmean(each.before['accuracy']) * 100:.1f} → {new['accuracy'] * 100:.1f}"
            length = f"{fmean(each.before['length']):.1f} → {new['length']:.1f}"
            rows.append([each.value, each.status, f"{new['questions']:,}", accuracy, length, *change_cells(new)])
        header = [column, "Result", "Questions", f"{measure.heading}, %", "Len", *change_header(measure)]
        tables.append(Table(f"By {column}: {standing.model.label}", header, rows, note))
    return tables


def regressions(base: Evaluated, model: Evaluated, subset: Subset) -> list[SideBySide]:
    changes = [
        (fmean(model.outcomes[name].correct[index]) - fmean(base.outcomes[name].correct[index]), name, int(index))
        for name, members in subset.items()
        for index in np.flatnonzero(members)
    ]
    worst = [(name, index) for change, name, index in sorted(changes)[:_REGRESSIONS] if change < 0]
    return [side_by_side("Among the worst regressions", [base, model], *place, (True, False)) for place in worst]


def side_by_side(
    title: str, models: Sequence[Evaluated], benchmark: str, index: int, correct: Sequence[bool] = ()
) -> SideBySide:
    """`correct` is the verdict to show for each model. By default it is the commoner one."""
    shown = correct or [model.outcomes[benchmark].correct[index].mean() >= 0.5 for model in models]
    question = models[0].outcomes[benchmark].folder.questions[index]
    return SideBySide(
        f"{title}: {benchmark}, question {index}",
        _clipped(f"{question.question}\n\n{question.answer_title}: {question.answer}"),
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
    return _median(best, outcomes[-1].lengths.mean(1) / outcomes[0].lengths.mean(1).clip(1))


def _typical_response(label: str, outcomes: Outcomes, index: int, right: bool) -> tuple[str, str]:
    """The one of median length among those with that verdict."""
    correct = outcomes.correct[index]
    sample = _median(np.flatnonzero(correct == right), outcomes.lengths[index])
    row, measure = next(outcomes.folder.responses(start=index * len(correct) + sample)), outcomes.measure
    words = {Verdict.CORRECT: measure.passing, Verdict.WRONG: measure.failing, Verdict.NO_ANSWER: "no answer"}
    facts = f"{row.reply.length:,} tokens, {'cut off' if row.reply.truncated else words.get(row.verdict, row.verdict)}"
    text = row.reply.transcript.in_words() if row.reply.transcript else row.reply.text
    return f"{label}: {facts} ({correct.sum()} of {len(correct)} {measure.passing})", _clipped(text)


def _median(places: np.ndarray, values: np.ndarray) -> int:
    return int(places[np.argsort(values[places], kind="stable")[len(places) // 2]])


def _clipped(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n\n[{len(text) - 2 * half:,} characters are left out here]\n\n{text[-half:]}"
