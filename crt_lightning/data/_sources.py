"""Reads questions and gold answers from named datasets and from the user's files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crt_lightning._errors import CRTError, require
from crt_lightning._jsonl import read_rows
from crt_lightning.data import _word_problems
from crt_lightning.grading._extract import gold_answer, last_box
from crt_lightning.testbed._chains import CHAINS
from crt_lightning.testbed._digit_sums import DIGIT_SUMS

_QUESTION_COLUMNS = ("question", "problem", "prompt")
_ANSWER_COLUMNS = ("answer", "solution")
_LONGEST_LABEL = 100


@dataclass(frozen=True)
class Row:
    """`where` lets a user find it. An empty `question` or `gold` means that it has none."""

    source: str
    where: str
    question: str
    gold: str
    columns: dict[str, Any] = field(default_factory=dict)


# Each name's Hub id and config.
HUB_DATASETS = {"gsm8k": ("openai/gsm8k", "main"), "math": ("DigitalLearningGmbH/MATH-lighteval", "default")}
GENERATED_DATASETS: dict[str, Callable[[str], Iterable[Mapping[str, Any]]]] = {
    "word_problems": _word_problems.rows,
    "digit_sums": DIGIT_SUMS.rows,
    "chains": CHAINS.rows,
}


def dataset_file(root: Path, name: str, split: str) -> Path:
    return root / name / f"{split}.jsonl"


def named_rows(name: str, split: str, root: Path | None) -> Iterator[Row]:
    if name in GENERATED_DATASETS:
        records = GENERATED_DATASETS[name](split)
    elif root is None:
        records = hub_records(HUB_DATASETS[name], name, split, "--data.root")
    else:
        return file_rows(dataset_file(root, name, split), name)
    return (_row(record, name, f"{name} {split}, row {number}") for number, record in enumerate(records, 1))


def file_rows(path: Path, source: str) -> Iterator[Row]:
    for index, (line, record) in enumerate(read_rows(path)):
        if index == 0:
            for role, columns in (("question", _QUESTION_COLUMNS), ("answer", _ANSWER_COLUMNS)):
                require(
                    _column(record, columns),
                    f"{path}, line {line}: no {role} column. Expected one of {', '.join(columns)}; "
                    f"found {', '.join(record) or 'none'}",
                )
        yield _row(record, source, f"{path}, line {line}")


def hub_records(hub: tuple[str, str], name: str, split: str, root_flag: str) -> Iterable[Mapping[str, Any]]:
    import datasets  # takes seconds, and only this needs it

    try:
        return datasets.load_dataset(*hub, split=split)
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        raise CRTError(
            f"cannot get {name} from the Hub: {cause}\nTo read DIR/{name}/{split}.jsonl instead, give {root_flag} DIR"
        ) from error


def _row(record: Mapping[str, Any], source: str, where: str) -> Row:
    question, answer = _column(record, _QUESTION_COLUMNS), _column(record, _ANSWER_COLUMNS)
    text = _text(record, answer, where)
    # A worked solution without a marked result has no gold answer; it is not one itself.
    unmarked = answer.lower() == "solution" and "####" not in text and last_box(text) is None and " " in text
    return Row(source, where, _text(record, question, where), "" if unmarked else gold_answer(text), dict(record))


def _column(record: Mapping[str, Any], names: Iterable[str]) -> str:
    return next((column for name in names for column in record if column.lower() == name), "")


def _text(record: Mapping[str, Any], column: str, where: str) -> str:
    value = record.get(column) if column else None
    require(value is None or isinstance(value, str), f"{where}: {column} must be text or a number")
    return (value or "").strip()


def short_columns(columns: Mapping[str, Any]) -> dict[str, str]:
    """Those that problems can be grouped by, as text. A nested one is named as in `extra_info.level`."""
    found: dict[str, str] = {}
    for name, value in columns.items():
        if isinstance(value, Mapping):
            found |= {f"{name}.{inner}": text for inner, text in short_columns(value).items()}
        elif isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_LABEL:
            found[name] = str(value)
    return found
