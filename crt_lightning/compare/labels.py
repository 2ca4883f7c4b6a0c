"""A true change in accuracy from a few labels.

Where two models give the same answer they are both right or both wrong, so only the others need a label. The sheet
lists those in a random order, and any number of rows from its top is a random sample of them.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import write_text
from crt_lightning.base.seeds import digest
from crt_lightning.base.text import printable
from crt_lightning.data.readers.columns import cell_text, find_column
from crt_lightning.data.readers.sources import file_records
from crt_lightning.results.loading import Evaluated
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.results.statistics import Interval

# The sheet's format has its version at the front of each row's id.
_ID, _VERSION, _LABELS = "id", "v1-", ("A is right", "B is right")
_HEADER = [_ID, "question", "A", "B", *_LABELS, "whole prompt"]
_WORDS = dict.fromkeys(("yes", "y", "true", "1", "1.0"), True) | dict.fromkeys(("no", "n", "false", "0", "0.0"), False)
_MOST_CHARACTERS = 30_000  # a spreadsheet's cell holds 32,767
_DRAWS = 20_000


@dataclass(frozen=True)
class Disagreement:
    question: str
    prompt: str
    before: str
    after: str

    @property
    def id(self) -> str:
        return _VERSION + digest(self.prompt, self.before, self.after)

    @property
    def is_swapped(self) -> bool:
        """Whether the trained model's answer comes first."""
        return int(digest("side", self.id), 16) % 2 == 1


@dataclass(frozen=True)
class Disagreements:
    """Between the first responses of two models, on all the `questions` that have no gold answer."""

    questions: int
    rows: list[Disagreement]

    @classmethod
    def between(cls, base: Evaluated, model: Evaluated) -> "Disagreements":
        pairs = [each for name, old in base.outcomes.items() for each in _pairs(old, model.outcomes[name])]
        require(pairs, "--disagreements and --labels are for results of ReferenceVote or PairwiseJudge")
        return cls(len(pairs), sorted(filter(None, pairs), key=lambda each: each.id))

    def write(self, path: Path) -> None:
        """Each text follows a name, so that a spreadsheet makes neither a formula nor a date of it."""
        require(path.suffix == ".csv", f"--disagreements must name a .csv file, not {path}")
        require(
            not path.exists() or _is_blank_sheet(path),
            f"--disagreements: {path} exists, and may hold labels. Name another file",
        )
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(_HEADER)
        for each in self.rows:
            first, second = (each.after, each.before) if each.is_swapped else (each.before, each.after)
            cells = _cell("Q", each.question), _cell("A", first), _cell("B", second)
            writer.writerow([each.id, *cells, "", "", _cell("Prompt", each.prompt)])
        try:
            write_text(path, f"\N{BYTE ORDER MARK}{text.getvalue()}")  # Excel needs the mark to read UTF-8
        except OSError as error:
            raise CRTError(f"--disagreements: cannot write {path}: {error.strerror}") from error

    def changes(self, path: Path) -> list[int | None]:
        """Each row's change in being right, down to the last that has labels. None for one that was passed over."""
        known = {each.id: each for each in self.rows}
        found: dict[str, int] = {}
        for where, record in file_records(path, [name.lower() for name in (_ID, *_LABELS)]):
            name, *labels = (_read(record, column, where) for column in (_ID, *_LABELS))
            require(
                name in known or not (name or any(labels)),
                f"{where}: the id {name!r} is not one of this report's. Give the results and flags that wrote "
                "the sheet",
            )
            if any(labels):
                require({*labels} <= _WORDS.keys(), f"{where}: {' and '.join(_LABELS)} each need yes or no")
                change = (_WORDS[labels[1]] - _WORDS[labels[0]]) * (-1 if known[name].is_swapped else 1)
                require(found.setdefault(name, change) == change, f"{where}: an earlier row labels this one otherwise")
        require(found or not self.rows, f"--labels: no row of {path} is filled in")
        last = max((place for place, each in enumerate(self.rows) if each.id in found), default=-1)
        return [found.get(each.id) for each in self.rows[: last + 1]]


def _is_blank_sheet(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file)
    except (OSError, ValueError, csv.Error):
        return False
    return header == _HEADER and all(len(row) == len(_HEADER) and row[4:6] == ["", ""] for row in rows)


def _pairs(old: Outcomes, new: Outcomes) -> Iterator[Disagreement | None]:
    """None where the answers are the same. A question that repeats another, or was trained on, is left out."""
    counts = old.questions.unseen & (old.questions.originals == range(len(old.correct)))
    firsts = ((row for row in each.folder.responses() if row.sample == 0) for each in (old, new))
    for place, (question, before, after) in enumerate(zip(old.folder.questions, *firsts, strict=True)):
        if before.extracted is not None and after.extracted is not None and counts[place]:
            # Two answers that both agree with the vote are the same. Two that a judge accepts need not be.
            share_vote = "preference" not in old.measure and before.correct and after.correct
            answers = before.extracted, after.extracted
            is_same = share_vote or answers[0] == answers[1]
            yield None if is_same else Disagreement(question.question, question.prompt, *answers)


def _cell(name: str, text: str) -> str:
    text = printable(text.replace("\r\n", "\n")) or "(no answer)"
    half = _MOST_CHARACTERS // 2
    return f"{name}: {text}" if len(text) <= _MOST_CHARACTERS else f"{name}: {text[:half]}\n[...]\n{text[-half:]}"


def _read(record: dict[str, object], name: str, where: str) -> str:
    column, value = find_column(record, [name.lower()], where)
    require(column, f"{where}: there is no column {name!r}. Fill in the sheet that --disagreements wrote")
    return cell_text(value, column, where).strip().lower()


def true_change(
    questions: int, differing: int, changes: Sequence[int | None], confidence: float = 0.95
) -> tuple[float, Interval]:
    """The change in accuracy and its interval: the share of answers that differ, times their mean change.

    Both are drawn from their posteriors. Each end has one imagined case on its own side, as an exact binomial interval
    has, and counts there any row that was passed over, since those may be the hard ones.
    """
    counts, unknown = np.array([changes.count(each) for each in (-1, 0, 1)]), changes.count(None)
    generator = np.random.default_rng(0)
    shares = generator.beta(differing + 0.5, questions - differing + 0.5, _DRAWS)

    def end(side: int, quantile: float) -> float:
        leaning = counts + (unknown + 1) * (np.array([-1, 0, 1]) == side)
        weights = generator.gamma(leaning, size=(_DRAWS, 3))  # a Dirichlet draw, in which a count may be 0
        return float(np.quantile(shares * (weights[:, 2] - weights[:, 0]) / weights.sum(1), quantile))

    mean = (counts[2] - counts[0]) / max(counts.sum(), 1)
    return float(differing / questions * mean), (end(-1, (1 - confidence) / 2), end(1, (1 + confidence) / 2))
