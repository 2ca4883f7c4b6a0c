"""The paper's benchmarks: where each comes from, which rows it uses and how they read."""

import pickle
import random
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from tempfile import TemporaryFile
from typing import Any, Literal

from crt_lightning.base.console import status
from crt_lightning.base.errors import CRTError
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.readers.table import Row, TableReader
from crt_lightning.data.sources import stored_records

Kind = Literal["maths", "choice", "code"]
_Record = Mapping[str, Any]

DEFAULT_SAMPLES = 16
# Maths is asked as in training. These ask for what the paper's Appendix G asks for, in other words.
USER_PROMPTS = {
    "choice": "{question}\n\nGo one step at a time, and put the letter of the right option, alone, in \\boxed{}.",
    "code": "{question}\n\nGo one step at a time, and end with the whole solution in one ```python block.",
}


@dataclass(frozen=True)
class Benchmark:
    """`read` gives a record's question and answer, which may be a worked solution. `columns` are for breakdowns."""

    hub: tuple[str, str]
    split: str
    kind: Kind
    read: Callable[[_Record], tuple[str, str]]
    columns: tuple[str, ...] = ()
    subset: Callable[[Iterable[_Record]], Iterable[_Record]] = iter
    samples: int = DEFAULT_SAMPLES


def _plain(question: str, answer: str) -> Callable[[_Record], tuple[str, str]]:
    return lambda record: (record[question], str(record[answer]))


def _with_options(question: str, options: list[str], right: int) -> tuple[str, str]:
    lines = [f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]
    return "\n".join([question.strip(), "", *lines]), ascii_uppercase[right]


def _sat(record: _Record) -> tuple[str, str]:
    return f"{record['Question'].strip()}\n\n{record['Possible Answers']}", record["Answer"]


def _olympiad(record: _Record) -> tuple[str, str]:
    return record["question"], record["final_answer"][0]


def _mmlu(record: _Record) -> tuple[str, str]:
    return _with_options(record["question"], record["choices"], int(record["answer"]))


def _arc(record: _Record) -> tuple[str, str]:
    options = record["choices"]  # some rows label them with digits
    return _with_options(record["question"], options["text"], options["label"].index(record["answerKey"]))


def _mbpp(record: _Record) -> tuple[str, str]:
    question = f"{record['prompt']}\n\nIt must pass this test:\n{record['test_list'][0]}"
    return question, "\n".join([*record["test_imports"], *record["test_list"]])


def _five_a_subject(records: Iterable[_Record]) -> Iterator[_Record]:
    seen: Counter[str] = Counter()
    for record in records:
        seen[record["subject"]] += 1
        if seen[record["subject"]] <= 5:
            yield record


BENCHMARKS = {
    "gsm8k": Benchmark(("openai/gsm8k", "main"), "test", "maths", _plain("question", "answer")),
    "math500": Benchmark(
        ("HuggingFaceH4/MATH-500", "default"), "test", "maths", _plain("problem", "answer"), ("subject", "level")
    ),
    "sat_math": Benchmark(("mcaleste/sat_multiple_choice_math_may_23", "default"), "train", "choice", _sat),
    "amc23": Benchmark(("math-ai/amc23", "default"), "test", "maths", _plain("question", "answer")),
    "aime24": Benchmark(("Maxwell-Jia/AIME_2024", "default"), "train", "maths", _plain("Problem", "Answer")),
    "olympiadbench": Benchmark(("math-ai/olympiadbench", "default"), "test", "maths", _olympiad, ("subfield",)),
    "mbpp": Benchmark(("google-research-datasets/mbpp", "sanitized"), "test", "code", _mbpp, samples=10),
    "mmlu": Benchmark(("cais/mmlu", "all"), "test", "choice", _mmlu, ("subject",), _five_a_subject),
    "arc_challenge": Benchmark(
        ("allenai/ai2_arc", "ARC-Challenge"), "test", "choice", _arc, subset=lambda records: islice(records, 300)
    ),
}


def benchmark_rows(name: str, root: Path | None, reader: TableReader = RowReader()) -> list[Row]:
    benchmark = BENCHMARKS[name]
    records = (record for _, record in stored_records(benchmark.hub, name, benchmark.split, root, "--data_root"))
    rows: list[Row] = []
    try:
        for record in benchmark.subset(records):
            question, gold = benchmark.read(record)
            gold = reader.final_answer(gold) if benchmark.kind == "maths" else gold
            columns = {column: str(record[column]) for column in benchmark.columns if column in record}
            rows.append(Row(name, f"{name}, question {len(rows) + 1}", question.strip(), gold.strip(), columns))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CRTError(
            f"{name}: question {len(rows) + 1} does not have the columns of {benchmark.hub[0]} ({error!r})"
        ) from error
    return rows


def limited(rows: Iterable[Row], limit: int | None) -> list[Row]:
    """A fixed random subset, since the first rows of a sorted set would all be of one subject.

    The choice depends on the number of rows, which is known only at the end, so they wait in a file.
    """
    if limit is None:
        return list(rows)
    with TemporaryFile() as file:
        offsets = array("Q")
        for row in rows:
            status(f"reading {row.where}")
            offsets.append(file.tell())
            pickle.dump(row, file)
        random.Random(0).shuffle(offsets)

        def row_at(offset: int) -> Row:
            file.seek(offset)
            return pickle.load(file)

        return [*map(row_at, sorted(offsets[:limit]))]
