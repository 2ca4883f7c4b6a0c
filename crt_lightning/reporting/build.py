"""`report`: puts the page together from its sections."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.base.files import read_log
from crt_lightning.compare.gate import Rule
from crt_lightning.compare.selection import Selection, candidate, select_among
from crt_lightning.core.measure import ACCURACY
from crt_lightning.reporting import figures, tables
from crt_lightning.reporting.cost import Traffic, money_section, usage_record, usage_table
from crt_lightning.reporting.files import ReportFiles
from crt_lightning.reporting.labelled import with_labels
from crt_lightning.reporting.levels import levels_section
from crt_lightning.reporting.page import Page, Section, SideBySide, Table, as_text
from crt_lightning.reporting.race import is_race, race_record, race_section
from crt_lightning.reporting.records import Record, averages, build_records
from crt_lightning.reporting.verdict import regressions, side_by_side, slice_tables, typical_question, verdict
from crt_lightning.results.loading import Evaluated, Folders, Results, load_results
from crt_lightning.results.store import TIMELINE
from crt_lightning.results.verdict import evidence_of
from crt_lightning.settings.decoding import decoding_in_words

_READING = (
    "Acc is pass@1 and Len is generated tokens, each averaged over a question's responses and then over questions. "
    "Changes are from the first model. Brackets hold 95% intervals from a paired bootstrap over questions."
)
_PRINTED = ("Verdict", "Levels of effort", "Money", "Notes", "Comparison", "The race")
_MEASURES = (
    "A higher gzip ratio means less repetition. Of the questions that got shorter, AD is the share whose accuracy "
    "decreased, AP the share where it was preserved, and AI the share where it improved."
)


@dataclass(frozen=True)
class Report:
    """`text` is the verdict and the main tables, and `records` are the rows of the CSV file.

    `decision` is "ship this", "do not ship" or "cannot tell yet". It and `verdict` are None for a single model.
    """

    files: list[Path]
    verdict: str | None
    text: str = field(repr=False)
    records: list[Record] = field(repr=False)
    decision: str | None = None


def report(
    results: Folders,
    out: str | Path = "report.html",
    *,
    by: str | Sequence[str] = (),
    question: str | None = None,
    benchmarks: str | Sequence[str] | None = None,
    margin: float = Rule.margin,
    confidence: float = Rule.confidence,
    reserve: float = Rule.reserve,
    slice_margin: float = Rule.slice_margin,
    production_cap: int = Rule.production_cap,
    allow_different_settings: bool = False,
    price_in: float | None = None,
    price_out: float | None = None,
    requests_per_day: float | None = None,
    price_gpu_hour: float | None = None,
    gpu_hours: float | None = None,
    disagreements: str | Path | None = None,
    labels: str | Path | None = None,
) -> Report:
    """Compare evaluated models with a base. The arguments that are not listed here are those of `select`.

    Args:
        results: One folder that `evaluate` wrote, or several. The first holds the base.
        out: The HTML page. A Markdown file, a CSV file and the verdict for `export` are written beside it.
        question: BENCHMARK:N shows each model's response to that question, counting from 0.
        requests_per_day: Gives the saving in a month.
        price_gpu_hour: Gives the days until training has paid for itself.
        gpu_hours: What training took. None is the time of the run's steps on all its devices.
        disagreements: With no gold answers, write the answers that differ to this CSV file, to be labelled.
        labels: That file, filled in from the top. It gives the true change in accuracy.
    """
    ReportFiles(path := Path(out).expanduser()).claim()
    rule = Rule(margin, confidence, reserve, slice_margin, production_cap, price_in, price_out)
    (traffic := Traffic(requests_per_day, price_gpu_hour, gpu_hours)).check(rule)
    evidence = evidence_of(results, labels, path)
    loaded = load_results(results, benchmarks, allow_different_settings)
    sheet, filled = (Path(each).expanduser() if each else None for each in (disagreements, labels))
    require(loaded.others or not (by or price_out), "--by and prices need a second model to compare with")
    require(loaded.others or not (sheet or filled), "--disagreements and --labels need a second model to compare with")
    require(not (sheet and filled), "give --disagreements to write the sheet, or --labels to read it")
    require(
        path.with_suffix(".csv").resolve() != (sheet or filled or path).resolve(),
        f"the report's own figures go to {path.with_suffix('.csv')}. Give the sheet or --out another name",
    )
    selection = with_labels(loaded, select_among(loaded, rule, by), rule, sheet, filled) if loaded.others else None
    page = _page(loaded, selection, rule, traffic, question)
    shown = [section for section in page.sections if section.title in _PRINTED]
    text = "\n\n".join(as_text(section.paragraphs, section.tables) for section in shown)
    opening, decision = (selection.explanation, selection.decision) if selection else (None, None)
    files = [*page.write(path, evidence), *filter(None, [sheet])]
    return Report(files, opening, text, [dict(record) for record in page.records], decision)


def _page(results: Results, selection: Selection | None, rule: Rule, traffic: Traffic, question: str | None) -> Page:
    records, first = build_records(results), results.benchmarks[0]
    for name in results.benchmarks:
        for model, record in zip(results.models, records[name], strict=True):
            record |= usage_record(model, {name: results.every_question[name]})
    runs = [list(models) for _, models in groupby(_checkpoints(results), lambda model: model.series)]
    opening, examples, comparison = [Section("Notes", results.notes)], [], _comparison(results, records)
    if selection:
        drawn = {scope: records[scope] for scope in list(averages(results.benchmarks))[:2]} or records
        frontier = Section("Frontier", pictures=[figures.frontier(results.models, drawn, rule.margin, results.measure)])
        opening = [
            verdict(results, selection, rule),
            levels_section(results),
            money_section(results, selection, rule, traffic),
            frontier,
        ]
        examples = regressions(results.base, selection.subject.model, selection.tested)
    sections = [
        *opening,
        comparison,
        *(_race(results, name, records[name]) for name in results.benchmarks if is_race(results.base.outcomes[name])),
        Section("Checkpoints", pictures=[figures.heat_map(results.base, run, first) for run in runs]),
        Section("Responses", examples=[*examples, _example(results, question)]),
        Section("Training", pictures=[figures.timeline(*found) for found in _timelines(runs)]),
        Section(
            "Redundancy and stability",
            [_MEASURES],
            [
                tables.redundancy_and_stability(name, records[name], results.measure.passing)
                for name in results.benchmarks
            ],
        ),
        Section("Judge", tables=[table for name in results.benchmarks if (table := tables.judged(results, name))]),
    ]
    # The verdict has been worded, and says in so many words that it is not about accuracy.
    sections = [part if part.title == "Verdict" else part.worded(results.measure.worded) for part in sections]
    filled = [part for part in sections if part.paragraphs or part.tables or part.pictures or part.examples]
    title = f"Compared with {results.base.label}" if results.others else results.base.label
    stored = {}
    if selection:
        carded = [*slice_tables(selection.subject, rule), *opening[1].tables, comparison.tables[0]]
        stored = _for_export(selection, opening[0], [table.worded(results.measure.worded) for table in carded])
    return Page(
        title, filled, [results.measure.keyed(record) for scope in records.values() for record in scope], stored
    )


def _for_export(selection: Selection, opening: Section, carded: list[Table]) -> dict[str, Any]:
    """run/verdict.py reads it. Prices, and the notes that quote settings, stay out of a model card."""
    return {
        "decision": selection.decision,
        "subject": selection.subject.model.label,
        "paragraphs": opening.paragraphs[:2],
        "tables": [asdict(table) for table in carded],
        "candidates": [
            {"label": each.model.label, "status": candidate(each).status}
            | {name: each.model.folder.description[name] for name in ("step", "weights", "dtype")}
            for each in selection.standings
        ],
    }


def _comparison(results: Results, records: dict[str, list[Record]]) -> Section:
    notes = {
        scope: f"{', '.join(members)}, with equal weight. AES is taken from the averages."
        for scope, members in averages(results.benchmarks).items()
    }
    for name in results.benchmarks:
        settings = results.base.outcomes[name].settings
        cap = f"a cap of {settings['max_tokens']:,} tokens" if settings["max_tokens"] else "the server's cap"
        notes[name] = (
            f"Responses to each from the base: {settings['samples']}, at {decoding_in_words(**settings)}, with {cap}."
        )
    found = [tables.comparison(scope, rows, notes[scope]) for scope, rows in records.items()]
    found = [tables.overview(records), *found] if len(found) > 1 else found
    reading = _READING if results.measure == ACCURACY else _READING.replace("pass@1", "the share of accepted responses")
    return Section("Comparison", [reading], [*found, *filter(None, [usage_table(results)])])


def _race(results: Results, benchmark: str, records: list[Record]) -> Section:
    """It adds the race's columns to the records."""
    for model, record in zip(results.models, records, strict=True):
        record |= race_record(results.base.outcomes[benchmark], model.outcomes[benchmark])
    return race_section(records[0], {record["model"]: [record] for record in records[1:]})


def _checkpoints(results: Results) -> list[Evaluated]:
    return [model for model in results.others if model.step is not None and model.shortcut == results.base.shortcut]


def _timelines(runs: list[list[Evaluated]]) -> list[tuple[str, list[dict[str, float]]]]:
    files = {run[0].series: run[0].folder.path.parent / TIMELINE for run in runs}
    return [(name, rows) for name, file in files.items() if file.exists() and (rows := list(read_log(file)))]


def _example(results: Results, question: str | None) -> SideBySide:
    benchmark = results.benchmarks[0]
    if question is None:
        return side_by_side("A typical case", results.models, benchmark, typical_question(results.models, benchmark))
    name, _, index = question.rpartition(":")
    benchmark = name or benchmark
    require(benchmark in results.benchmarks, f"--question: the benchmarks are {', '.join(results.benchmarks)}")
    count = len(results.base.outcomes[benchmark].correct)
    require(index.isdecimal() and int(index) < count, f"--question: give {benchmark}:N, with N from 0 to {count - 1}")
    return side_by_side("As asked", results.models, benchmark, int(index))
