"""Parquet files and Hub datasets, whose columns have Arrow's types."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError
from crt_lightning.data.readers.text import MAX_ROW_CHARACTERS, Record, Records, Unreadable, too_long

_PARQUET_BATCH_ROWS = 256
_PARQUET_BUFFER_BYTES = 2**20  # with no buffer, a whole row group is read at once


class ArrowRecord(Record):
    """A row in which each object has the keys that any in its column has, with null for those that it lacked."""


class NarrowFloat(float):
    """A float32 or float16 as it was written, such as 0.1. `widened` is what it stores, 0.10000000149011612."""

    def __new__(cls, written: str | float, widened: float = 0.0) -> "NarrowFloat":
        return super().__new__(cls, written)

    def __init__(self, written: str | float, widened: float = 0.0) -> None:
        self.widened = widened


def parquet_records(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        records = (record for batch in file.iter_batches(_PARQUET_BATCH_ROWS) for record in batch.to_pylist())
        yield from _numbered(records, file.schema_arrow, str(path))
    except pa.ArrowException as error:
        raise CRTError(f"cannot read {path}: {error}") from error


def hub_records(hub_id: str, config: str | None, split: str, advice: str) -> Records:
    import datasets  # takes seconds, and only this needs it

    try:
        dataset = datasets.load_dataset(hub_id, config, split=split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CRTError(f"cannot get {hub_id} from the Hub: {cause}\n{advice}") from error
    yield from _numbered(dataset, dataset.data.schema, f"{hub_id} {split}")


def _numbered(records: Iterable[Record], schema: Any, name: str) -> Records:
    narrow = {column.name: column.type for column in schema if _holds_narrow_floats(column.type)}
    for number, record in enumerate(records, 1):
        where, written = f"{name}, row {number}", {each: _as_written(record[each], narrow[each]) for each in narrow}
        fits = len(json.dumps(record, default=str)) <= MAX_ROW_CHARACTERS
        yield where, ArrowRecord(record | written) if fits else Unreadable(too_long(where))


def _holds_narrow_floats(kind: Any) -> bool:
    inner = (kind.field(place).type for place in range(kind.num_fields))
    return kind in ("float32", "float16") or any(map(_holds_narrow_floats, inner))


def _as_written(value: Any, kind: Any) -> Any:
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, dict) and kind.num_fields == len(value):
        return {column.name: _as_written(value[column.name], column.type) for column in kind}
    if not isinstance(value, float) or value.is_integer() or not _holds_narrow_floats(kind):
        return value
    # NumPy prints the fewest digits that tell a number from its neighbours in its own type.
    return NarrowFloat(str(kind.to_pandas_dtype()(value)), value)
