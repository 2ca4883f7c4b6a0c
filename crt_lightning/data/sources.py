"""The rows of the named datasets, and of the user's own."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from crt_lightning.base.console import say
from crt_lightning.base.errors import require
from crt_lightning.base.files import is_scratch, scratch_file
from crt_lightning.data.readers.arrow import hub_records
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.readers.skipped import Skipped
from crt_lightning.data.readers.sources import file_records, tables_of
from crt_lightning.data.readers.table import Row, TableReader
from crt_lightning.data.readers.text import Record, Records, strictly
from crt_lightning.settings.fields import Sources
from crt_lightning.testbed import word_problems
from crt_lightning.testbed.chains import CHAINS
from crt_lightning.testbed.digit_sums import DIGIT_SUMS
from crt_lightning.testbed.race import RACE
from crt_lightning.testbed.tool_race import TOOL_RACE

# Each name's Hub id and config.
HUB_DATASETS = {"gsm8k": ("openai/gsm8k", "main"), "math": ("DigitalLearningGmbH/MATH-lighteval", "default")}
GENERATED_DATASETS: dict[str, Callable[[str], Iterable[Record]]] = {
    "word_problems": word_problems.rows,
    "digit_sums": DIGIT_SUMS.rows,
    "chains": CHAINS.rows,
    "race": RACE.rows,
    "tool_race": TOOL_RACE.rows,
}


def holds_rows(given: Sources | None) -> bool:
    names = given if isinstance(given, list | tuple) else [given]
    return given is not None and not all(isinstance(name, str | os.PathLike) for name in names)


def entries_of(given: Sources | None, name: str) -> list[str]:
    """Rows in memory are written to a file called `name`, so that they are read, kept and resumed like any other."""
    rows: Any = given
    if not holds_rows(given):
        return [os.fspath(each) for each in (rows if isinstance(rows, list | tuple) else [rows] * (rows is not None))]
    expected = f"{name}: expected file names, a list of dicts or a datasets.Dataset"
    require(
        isinstance(rows, Iterable) and not isinstance(rows, Mapping), f"{expected}. Of a DatasetDict give one split"
    )
    # Parquet keeps a Dataset's types, but would leave out a transform that it applies on reading.
    if hasattr(rows, "to_parquet") and not (hasattr(rows, "with_transform") and rows.format["type"] == "custom"):
        rows.to_parquet(str(path := scratch_file(f"{name}.parquet")))
        return [str(path)]
    with (path := scratch_file(f"{name}.jsonl")).open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            require(isinstance(row, Mapping), f"{expected}, but item {number} is a {type(row).__name__}")
            file.write(json.dumps(dict(row), default=_as_json) + "\n")
    return [str(path)]


def _as_json(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # as it was written: a float32's 0.1 would widen to 0.10000000149
    if isinstance(value, np.ndarray):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def dataset_file(root: Path, name: str, split: str) -> Path:
    return root / name / f"{split}.jsonl"


def stored_records(hub: tuple[str, str], name: str, split: str, root: Path | None, root_flag: str) -> Records:
    if root:
        return file_records(dataset_file(root, name, split))
    return strictly(hub_records(*hub, split, f"To read DIR/{name}/{split}.jsonl instead, give {root_flag} DIR"))


def named_rows(name: str, split: str, root: Path | None, reader: TableReader = RowReader()) -> Iterator[Row]:
    if name in GENERATED_DATASETS:
        numbered = enumerate(GENERATED_DATASETS[name](split), 1)
        return reader.rows(((f"{name} {split}, row {number}", record) for number, record in numbered), name)
    return reader.rows(stored_records(HUB_DATASETS[name], name, split, root, "--data.root"), name)


def own_rows(entry: str, split: str, reader: TableReader) -> Iterator[Row]:
    """`entry` is a file, a folder, a glob or a Hub id. At its end, the user is told of any rows that were skipped."""
    skipped = Skipped(Path(entry).stem if is_scratch(entry) else entry)
    yield from skipped.filter(_all_rows(entry, split, reader))
    if report := skipped.report():
        say(report)


def _all_rows(entry: str, split: str, reader: TableReader) -> Iterator[Row]:
    for name, records in tables_of(entry, split, reader.expected, strict=not reader.skips_unusable):
        if is_scratch(entry):  # its folder would mean nothing to the user
            records = ((where.replace(entry, Path(entry).stem), record) for where, record in records)
        yield from reader.rows(records, name)
