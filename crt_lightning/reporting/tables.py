"""The paper's tables, for the models given."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

import numpy as np

from crt_lightning.compare.decision import NOT_REACHED
from crt_lightning.compare.selection import Candidate
from crt_lightning.core.measure import Measure
from crt_lightning.evaluation.judge import DIMENSIONS, TOP_SCORE, Judgements, read_judgements
from crt_lightning.reporting.page import Table
from crt_lightning.reporting.records import Record
from crt_lightning.results.loading import Results
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.results.statistics import in_brackets

UNDEFINED = "n/a"


def number(value: float | None, form: str, scale: float = 1) -> str:
    return UNDEFINED if value is None else f"{value * scale:{form}}"


def estimate(record: Record, name: str, form: str, scale: float = 1) -> str:
    """A figure and its interval. The base has neither."""
    if name not in record:
        return ""
    value, ends = number(record[name], form, scale), (record[f"{name}_low"], record[f"{name}_high"])
    return value if None in ends else f"{value} {in_brackets(ends, form, scale)}"


def change_header(measure: Measure) -> list[str]:
    return [f"{measure.heading} change, points", "Len change, %"]


def change_cells(record: Record) -> list[str]:
    return [estimate(record, name, "+z.1f", 100) for name in ("accuracy_change", "length_change")]


def candidates(title: str, found: Sequence[Candidate], measure: Measure) -> Table:
    rows = [
        [
            each.label,
            each.status,
            f"{each.length:,.1f}",
            f"{each.accuracy_change * 100:+z.1f}",
            f"{each.worst_change * 100:+z.1f}",
        ]
        for each in found
    ]
    note = f'They are tested in turn, until one fails. Those that are "{NOT_REACHED}" came after it.'
    header = ["Candidate", "Result", "Len", change_header(measure)[0], "At worst"]
    return Table(title, header, rows, note if any(each.status == NOT_REACHED for each in found) else "")


def overview(records: Mapping[str, Sequence[Record]], measure: Measure) -> Table:
    rows = [
        [model[0]["model"], *(f"{record['accuracy'] * 100:.2f} / {record['length']:.0f}" for record in model)]
        for model in zip(*records.values(), strict=True)
    ]
    return Table(f"{measure.heading}, % / Len", ["Model", *records], rows)


def comparison(title: str, records: Sequence[Record], measure: Measure, note: str) -> Table:
    rows = [
        [
            record["model"],
            number(record["accuracy"], ".2f", 100),
            number(record["length"], ".1f"),
            number(record["truncated"], ".1f", 100),
            *change_cells(record),
            *(estimate(record, name, "z.2f") for name in ("aes1", "aes2")),
        ]
        for record in records
    ]
    header = ["Model", f"{measure.heading}, %", "Len", "Cut off, %", *change_header(measure), "AES₁", "AES₂"]
    return Table(f"{title}: {records[0]['questions']:,} questions", header, rows, note)


def redundancy_and_stability(benchmark: str, records: Sequence[Record], measure: Measure) -> Table:
    rows = [
        [
            record["model"],
            *(number(record[f"gzip_ratio{group}"], ".3f") for group in ("", "_correct", "_wrong")),
            *(
                [f"{record['shorter']:,}", *(number(record[name], ".1f", 100) for name in ("ad", "ap", "ai"))]
                if place
                else [""] * 4
            ),
        ]
        for place, record in enumerate(records)
    ]
    header = [
        "Model",
        "Gzip ratio",
        f"Of {measure.passing}",
        f"Of {measure.failing}",
        "Questions shorter",
        "AD, %",
        "AP, %",
        "AI, %",
    ]
    return Table(benchmark, header, rows)


def judged(results: Results, benchmark: str) -> Table | None:
    columns, judges = {}, {}
    for model in results.models:
        settings, judgements = read_judgements(model.outcomes[benchmark].folder)
        if judgements:
            columns[model.label] = _judged_column(model.outcomes[benchmark], judgements, settings["labelled_by_model"])
            judges[model.label] = (settings, set(judgements))
    if not columns:
        return None
    titles = [
        "Judge",
        "Responses scored",
        "Unusable replies",
        "Median length",
        f"{results.measure.capitalize()} by the grader, %",
    ]
    titles += [f"{dimension.title}, %" for dimension in DIMENSIONS.values()]
    note = "Model-labelled: the share of responses to which the judge gave the top of four levels."
    if any(judge != next(iter(judges.values())) for judge in judges.values()):
        note += " These columns differ in judge, rubric or questions, so they are not like for like."
    return Table(benchmark, ["", *columns], [list(row) for row in zip(titles, *columns.values(), strict=True)], note)


def _judged_column(outcomes: Outcomes, judgements: Judgements, judge: str) -> list[str]:
    scored = {place: row["scores"] for place, row in judgements.items() if row["scores"]}
    counts = [judge, f"{len(scored):,}", f"{len(judgements) - len(scored):,}"]
    if not scored:
        return counts + [UNDEFINED] * (2 + len(DIMENSIONS))
    places = tuple(np.array(list(scored)).T)
    shares = [outcomes.correct[places].mean()]
    shares += [np.mean([scores[name] == TOP_SCORE for scores in scored.values()]) for name in DIMENSIONS]
    return [*counts, f"{np.median(outcomes.lengths[places]):.0f}", *(f"{share * 100:.1f}" for share in shares)]


def mean_and_spread(records: Sequence[Record], name: str, form: str, scale: float) -> str:
    if any(record[name] is None for record in records):
        return UNDEFINED
    values = [record[name] * scale for record in records]
    return f"{fmean(values):{form}}" + (f" ± {stdev(values):{form.lstrip('+')}}" if len(values) > 1 else "")
