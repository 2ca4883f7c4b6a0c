"""Reads the user's rows, finds out what kind of answers they have, and sets aside those of the verdict."""

import random
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from crt_lightning.base.console import quietly, say
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.seeds import digest
from crt_lightning.core.problem import Problem
from crt_lightning.data.labels import MOST_VALUES, labels_of
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.data.readers.columns import find_column
from crt_lightning.data.readers.repeats import Repeats
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.readers.sources import require_source, tables_of
from crt_lightning.data.readers.table import Row
from crt_lightning.data.readers.text import Unreadable
from crt_lightning.data.screening import Screening, at_most
from crt_lightning.data.splits import Splits
from crt_lightning.data.units import Units, repeated_share
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.grading import Attempt, GoldStatus, Grader, JsonGrader, MathGrader
from crt_lightning.models.source import ModelSource
from crt_lightning.run.job import settle
from crt_lightning.settings.fields import as_list, updated
from crt_lightning.settings.run import DataSettings, RunSettings
from crt_lightning.shortening.findings import Declined
from crt_lightning.shortening.graders import GRADERS
from crt_lightning.shortening.request import Request

# Fewer leave the guard a margin so wide, and training so little to learn from, that little can be saved.
FEWEST_QUESTIONS = 500
_ROWS_SEARCHED = 100
_GOLDS_CHECKED = 500
_LEAST_VERDICT_SHARE, _VERDICT_SHARE, _MOST_VERDICT_ROWS = 0.25, 0.4, 4000
_ROWS_BEFORE_THE_VERDICT = 400  # of a small file, training and the guard are served first
MOST_SURVEYED = 256
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Rows:
    """`survey` is a random sample of those that are not for the verdict, each beside its problem.

    `independent` counts a conversation, or a set of near-duplicates, once. `report` says what was skipped.
    """

    for_training: int
    verdict: list[Row]
    survey: list[tuple[Row, Problem]]
    independent: int
    repeated: float
    longest_prompt: int
    fingerprint: str
    report: str

    @classmethod
    def of(cls, settings: RunSettings, source: ModelSource, tools: ToolSet) -> "Rows":
        grader, prompts = settings.model.grader, PromptFormat.of(settings.production, tools.offered)
        splits = Splits(settings.data, grader)
        with splits.sides(repeats := splits.repeats()) as sides:
            trained, held_out = list(at_most(settings.data.max_rows, sides.trained)), list(sides.held_out)
        screening = Screening(prompts, source.tokenizer, grader, settings.data.max_prompt_tokens)
        problems = {problem.id: problem for problem in screening.problems(trained)}
        ids, report = list(problems), screening.report() + repeats.report()
        chosen = random.Random(0).sample(ids, min(len(ids), MOST_SURVEYED))
        rows = {_id_of(row): row for row in trained}
        # An evaluation takes any prompt of up to half the context.
        half = source.context_length // 2 if source.context_length else settings.data.max_prompt_tokens
        judging = Screening(prompts, source.tokenizer, grader, half)
        judged = dict.fromkeys(problem.id for problem in judging.problems(held_out))
        return cls(
            for_training=len(ids),
            verdict=[row for row in held_out if _id_of(row) in judged],
            survey=[(rows[key], problems[key]) for key in chosen],
            independent=len(set(Units.of([*screening.outlines, *judging.outlines]).units)),
            repeated=repeated_share(screening.outlines),
            longest_prompt=max(screening.longest_prompt, judging.longest_prompt),
            fingerprint=digest(*ids, *judged),
            report=report,
        )


def read(request: Request, date: str | None) -> tuple[RunSettings, Rows, str | None]:
    """The settled settings, the rows, and their kind of answers, which is None if the user has named the grader.

    Until the base has answered, the grader is the usual one for that kind.
    """
    columns, kind = Columns.of(request.settings.data), None
    settings = replace(request.settings, data=replace(columns.settings, date=columns.settings.date or date))
    with quietly():
        if "model.grader" not in request.named:
            kind = (
                "rewards" if request.tools.has_rewards else kind_of_answers(settings.data) if columns.answer else "none"
            )
            settings = updated(settings, {"model": {"grader": GRADERS[kind].build()}})
        settings = settle(_with_verdict_rows(settings), request.source, None)
    rows = Rows.of(settings, request.source, request.tools)
    say(f"Data: {len(rows.verdict):,} questions for the verdict, and for training {rows.report}")
    if kind == "none":
        found = ", ".join(columns.found)
        say(f"  None of its columns ({found}) is known to hold answers. --data.answer_column can name one")
    elif columns.answer:
        say(f"  Its answers are in the column {columns.answer}")
    _require_enough(rows)
    labels = [*map(labels_of, rows.verdict)]
    known = sorted({name for own in labels for name in own})
    for name in as_list(request.options.by):
        require(name in known, f"--by: the data has no short column {name!r}. It has {', '.join(known)}")
        require(len({own.get(name) for own in labels}) <= MOST_VALUES, f"--by: {name} has over {MOST_VALUES} values")
    return settings, rows, kind


def _require_enough(rows: Rows) -> None:
    if rows.independent < FEWEST_QUESTIONS:
        count = rows.for_training + len(rows.verdict)
        counted = f" ({count:,} rows, of which a conversation or a set of near-duplicates counts once)"
        raise Declined(
            f"there are too few questions: {rows.independent:,}{counted * (count > rows.independent)}. It needs at "
            f"least {FEWEST_QUESTIONS}, to share among training, the guard and the verdict. A verdict to ship usually "
            "takes about 3,000."
        )
    require(
        rows.verdict and rows.for_training >= FEWEST_QUESTIONS / 5,
        f"the held-out split leaves {len(rows.verdict):,} usable rows for the verdict and {rows.for_training:,} for "
        "training, which is too few. Leave out data.val_files and data.val_fraction, and shorten will make the split",
    )


def _id_of(row: Row) -> str:
    return digest(row.asked, row.gold)


@dataclass(frozen=True)
class Columns:
    """`found` are those of the data's first row, and `answer` is the one that has the answers, or else empty."""

    settings: DataSettings
    answer: str
    found: list[str]

    @classmethod
    def of(cls, data: DataSettings) -> "Columns":
        """Benchmarks often have the columns input and target. `fit` must be told of those, and here it is."""
        if not data.train_files:
            return cls(data, "answer", [])
        reader, entry = RowReader(data.question_column, data.answer_column), as_list(data.train_files)[0]
        require_source(entry, "DATA")
        _, table = next(tables_of(entry, "train", [*reader.expected, "input", "target"], strict=False))
        records = [each for each in islice(table, _ROWS_SEARCHED) if not isinstance(each[1], Unreadable)]

        def column(*names: str) -> str:
            return next(filter(None, (find_column(record, names, where)[0] for where, record in records)), "")

        answer = data.answer_column or column(*reader.answer_columns)
        # Beside an instruction, the input is only a part of the question.
        has_other_question = data.question_column or column(*reader.question_columns, "messages", "instruction")
        if column("input") and (answer or column("target")) and not has_other_question:
            data = replace(data, question_column=column("input"))
        if not answer and (answer := column("target")):
            data = replace(data, answer_column=answer)
        return cls(data, answer, list(records[0][1]) if records else [])


def kind_of_answers(data: DataSettings) -> str:
    """json, letters, maths or text, by the first rows."""

    def golds_for(grader: Grader) -> list[str]:
        splits = Splits(replace(data, val_fraction=None, val_size=0), grader)
        with splits.sides(Repeats(grader, False)) as sides:
            return [row.gold for row in islice(sides.trained, _GOLDS_CHECKED) if row.gold]

    as_json = JsonGrader()
    # An array of numbers may be an interval, and one of text a list of answers that are all right.
    with suppress(CRTError):  # a fault that matters only to JSON, and any other is met again below
        are_objects = [as_json.is_structured(Attempt("", gold)) and '":' in gold for gold in golds_for(as_json)]
        if are_objects and fmean(are_objects) >= 0.5:
            return "json"
    with closing(grader := MathGrader()):
        if not (golds := golds_for(grader)):
            return "text"
        if fmean(len(gold) == 1 and "A" <= gold <= "J" for gold in golds) >= _NEARLY_ALL:
            return "letters"
        return "maths" if fmean(each is GoldStatus.PARSED for each in grader.check_golds(golds)) >= 0.5 else "text"


def _with_verdict_rows(settings: RunSettings) -> RunSettings:
    """Unless the user has said which rows are held out."""
    data, grader = settings.data, settings.model.grader
    if data.val_files or data.val_fraction:
        return settings
    with (splits := Splits(replace(data, val_size=0), grader)).sides(splits.repeats()) as sides:
        count = sum(1 for _ in sides.trained) or 1
    share = min(max(1 - _ROWS_BEFORE_THE_VERDICT / count, _LEAST_VERDICT_SHARE), _VERDICT_SHARE)
    return updated(settings, {"data": {"val_fraction": float(f"{min(share, _MOST_VERDICT_ROWS / count):.3g}")}})
