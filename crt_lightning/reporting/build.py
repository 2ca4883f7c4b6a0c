"""`report`: puts the page together from its sections."""

from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.base.files import read_log
from crt_lightning.compare.gate import Rule
from crt_lightning.compare.rule import rule_for
from crt_lightning.compare.selection import Selection, select_among
from crt_lightning.reporting import figures, tables
from crt_lightning.reporting.cost import money_section, usage_record, usage_table
from crt_lightning.reporting.episodes import episode_record, episodes_section
from crt_lightning.reporting.files import ReportFiles
from crt_lightning.reporting.labelled import with_labels
from crt_lightning.reporting.levels import levels_section
from crt_lightning.reporting.page import Page, Section, SideBySide, Table, as_text
from crt_lightning.reporting.race import is_race, race_record, race_section
from crt_lightning.reporting.records import Record, averages, build_records
from crt_lightning.reporting.verdict import regressions, side_by_side, slice_tables, typical_question, verdict
from crt_lightning.results.loading import Evaluated, Results, load_results
from crt_lightning.results.store import TIMELINE
from crt_lightning.results.verdict import evidence_of
from crt_lightning.settings.comparing import ReportSettings, paths_of
from crt_lightning.settings.decoding import decoding_in_words
from crt_lightning.settings.fields import taking

# The other sections are printed too.
_ONLY_ON_THE_PAGE = ("Frontier", "Checkpoints", "Responses", "Training", "Redundancy and stability", "Judge")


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


@taking(ReportSettings)
def report(settings: ReportSettings) -> Report:
    """Compare evaluated models with a base, and write the page."""
    ReportFiles(settings.page).claim()
    evidence = evidence_of(settings.results, settings.labels, settings.page)
    loaded = load_results(settings.results, settings.benchmarks, settings.allow_different_settings)
    rule, selection = rule_for(settings, loaded), None
    if loaded.others:
        selection = with_labels(loaded, select_among(loaded, rule, settings.by), rule, settings)
    else:
        require(not (settings.by or settings.price_out), "--by and prices need a second model to compare with")
        require(not settings.sheet, "--disagreements and --labels need a second model to compare with")
    page = _page(loaded, selection, rule, settings)
    shown = [section for section in page.sections if section.title not in _ONLY_ON_THE_PAGE]
    text = "\n\n".join(as_text(section.paragraphs, section.tables) for section in shown)
    opening, decision = (selection.explanation, selection.decision) if selection else (None, None)
    files = [
        *page.write(settings.page, evidence),
        *(paths_of(settings.disagreements) if settings.disagreements else []),
    ]
    return Report(files, opening, text, [dict(record) for record in page.records], decision)


def _page(results: Results, selection: Selection | None, rule: Rule, settings: ReportSettings) -> Page:
    records, first = build_records(results), results.benchmarks[0]
    for name in results.benchmarks:
        for model, record in zip(results.models, records[name], strict=True):
            subset = {name: results.every_question[name]}
            record |= usage_record(model, subset) | episode_record(model, subset, rule)
    runs = [list(models) for _, models in groupby(_checkpoints(results), lambda model: model.series)]
    opening, examples, comparison = [Section("Notes", results.notes)], [], _comparison(results, records)
    if selection:
        drawn = {scope: records[scope] for scope in list(averages(results.benchmarks))[:2]} or records
        frontier = Section("Frontier", pictures=[figures.frontier(results.models, drawn, rule.margin, results.measure)])
        opening = [
            verdict(results, selection, rule),
            levels_section(results),
            money_section(results, selection, rule, settings),
            frontier,
        ]
        examples = regressions(results.base, selection.subject.model, selection.tested)
    sections = [
        *opening,
        comparison,
        episodes_section(results, rule),
        *(_race(results, name, records[name]) for name in results.benchmarks if is_race(results.base.outcomes[name])),
        Section("Checkpoints", pictures=[figures.heat_map(results.base, run, first) for run in runs]),
        Section("Responses", examples=[*examples, _example(results, settings.question)]),
        Section("Training", pictures=[figures.timeline(*found) for found in _timelines(runs)]),
        _redundancy(results, records),
        Section("Judge", tables=[table for name in results.benchmarks if (table := tables.judged(results, name))]),
    ]
    filled = [part for part in sections if part.paragraphs or part.tables or part.pictures or part.examples]
    title = f"Compared with {results.base.label}" if results.others else results.base.label
    stored = {}
    if selection:
        carded = [*slice_tables(selection.subject, rule, results.measure), *opening[1].tables, comparison.tables[0]]
        stored = _for_export(selection, opening[0], carded)
    return Page(
        title, filled, [results.measure.keyed(record) for scope in records.values() for record in scope], stored
    )


def _for_export(selection: Selection, opening: Section, carded: list[Table]) -> dict[str, Any]:
    """results/verdict.py reads it. Prices, and the notes that quote settings, stay out of a model card."""
    return {
        "decision": selection.decision,
        "subject": selection.subject.model.label,
        "paragraphs": opening.paragraphs[:2],
        "tables": [asdict(table) for table in carded],
        "candidates": [
            {
                "label": each.model.label,
                "status": each.status_in_words,
                "step": each.model.step,
                "weights": each.model.description.weights,
                "dtype": each.model.description.dtype,
            }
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
    measure = results.measure
    found = [tables.comparison(scope, rows, measure, notes[scope]) for scope, rows in records.items()]
    found = [tables.overview(records, measure), *found] if len(found) > 1 else found
    reading = (
        f"{measure.heading} is {measure.definition} and Len is generated tokens, each averaged over a question's "
        "responses and then over questions. Changes are from the first model. Brackets hold 95% intervals from a "
        "paired bootstrap over questions."
    )
    return Section("Comparison", [reading], [*found, *filter(None, [usage_table(results)])])


def _redundancy(results: Results, records: dict[str, list[Record]]) -> Section:
    reading = (
        "A higher gzip ratio means less repetition. Of the questions that got shorter, AD is the share whose "
        f"{results.measure} decreased, AP the share where it was preserved, and AI the share where it improved."
    )
    found = [tables.redundancy_and_stability(name, records[name], results.measure) for name in results.benchmarks]
    return Section("Redundancy and stability", [reading], found)


def _race(results: Results, benchmark: str, records: list[Record]) -> Section:
    """It adds the race's columns to the records."""
    for model, record in zip(results.models, records, strict=True):
        record |= race_record(results.base.outcomes[benchmark], model.outcomes[benchmark])
    return race_section(records[0], {record["model"]: [record] for record in records[1:]})


def _checkpoints(results: Results) -> list[Evaluated]:
    return [model for model in results.others if model.step is not None and model.condition == results.base.condition]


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
