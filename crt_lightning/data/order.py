"""Keeps the problems in a memory-mapped Arrow file, so that their number does not set the memory. Deals them out."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa

from crt_lightning.base.seeds import derive_seed
from crt_lightning.core.problem import Problem

_CHUNK_ROWS = 1024
_SAMPLED_ROWS = 2048
_JSON_FIELDS = ("columns", "messages", "tools", "reasoning_tags", "request", "response_template")
_TEXT_FIELDS = ("id", "source", "question", "gold", "prompt", *_JSON_FIELDS)
_SCHEMA = pa.schema([*((name, pa.string()) for name in _TEXT_FIELDS), ("prompt_ids", pa.list_(pa.int32()))])


class ProblemTable:
    """`fingerprint` changes with any prompt or gold answer, and with their order."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        remaining, contents = iter(problems), hashlib.blake2b(digest_size=16)
        # The mapping outlives the file's name, so not even a killed run leaves the file behind.
        with NamedTemporaryFile(suffix=".arrow") as file:
            with pa.ipc.new_file(file.name, _SCHEMA) as writer:
                while chunk := list(islice(remaining, _CHUNK_ROWS)):
                    rows = [
                        vars(each) | {name: json.dumps(vars(each)[name]) for name in _JSON_FIELDS} for each in chunk
                    ]
                    writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))
                    contents.update("".join(problem.id + problem.prompt for problem in chunk).encode())
            self._table = pa.ipc.open_file(pa.memory_map(file.name)).read_all()
        self.fingerprint = contents.hexdigest()

    def __len__(self) -> int:
        return len(self._table)

    def columns(self) -> Iterator[dict[str, Any]]:
        return (json.loads(text) for chunk in self._table["columns"].chunks for text in chunk.to_pylist())

    def take(self, indices: Iterable[int]) -> list[Problem]:
        # Arrow's own `take` would first join all the chunks in memory.
        rows = (self._table.slice(index, 1).to_pylist()[0] for index in indices)
        return [_problem(row) for row in rows]


def _problem(row: dict[str, Any]) -> Problem:
    fields = row | {name: json.loads(row[name]) for name in _JSON_FIELDS}
    tags = fields.pop("reasoning_tags")
    return Problem(**fields, reasoning_tags=(tags[0], tags[1]) if tags else None)


class StepBatches:
    """One shuffle of all sources together for each epoch. Rows left over at an epoch's end wait for the next.

    `rows` are the places in the table that it deals out. The position is the number of finished steps, so there is
    nothing to save or to get wrong on resuming.
    """

    def __init__(self, table: ProblemTable, rows: np.ndarray, batch_size: int, steps_done: Callable[[], int]) -> None:
        self._table, self._rows, self._batch_size, self._steps_done = table, rows, batch_size, steps_done

    def __len__(self) -> int:
        return len(self._rows) // self._batch_size

    def __iter__(self) -> Iterator[list[Problem]]:
        # Lightning ends the epoch after `len` batches.
        while True:
            yield self.batch(self._steps_done())

    def batch(self, steps_done: int) -> list[Problem]:
        epoch, index = divmod(steps_done, len(self))
        order = self._rows[np.random.default_rng(derive_seed("order", epoch)).permutation(len(self._rows))]
        return self._table.take(order[index * self._batch_size :][: self._batch_size].tolist())

    def of_step(self, step: int) -> list[Problem]:
        return self.batch(step - 1)

    def sample(self) -> list[Problem]:
        """Some problems from every part of the data, to check a setting against."""
        return self._table.take(self._rows[:: 1 + len(self._rows) // _SAMPLED_ROWS].tolist())

    # These two tell Lightning that resuming inside an epoch is safe.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
