"""The records of a file, by its ending, or of a dataset on the Hub."""

import re
from collections.abc import Collection
from itertools import chain, islice
from pathlib import Path

from crt_lightning._errors import CRTError, require
from crt_lightning._records.delimited import delimited_records
from crt_lightning._records.json_text import json_records, jsonl_records, to_json
from crt_lightning._records.text import Records, require_row_fits

_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?(?:@(?P<split>\w+))?")
_PARQUET_BATCH_ROWS = 256


def is_on_hub(entry: str) -> bool:
    """OWNER/NAME[:CONFIG][@SPLIT], unless it could well be a mistyped path."""
    path = Path(entry)
    return bool(_HUB_ID.fullmatch(entry)) and not path.exists() and path.suffix.lower() not in _ENDINGS


def source_name(entry: str) -> str:
    return entry if is_on_hub(entry) else Path(entry).name


def require_source(entry: str, setting: str) -> None:
    require(is_on_hub(entry) or Path(entry).expanduser().is_file(), f"{setting}: there is no file {entry}")


def records_of(entry: str, split: str, expected: Collection[str]) -> Records:
    """`split` is for a Hub id that names none. `expected` are the lower-case names that a header may hold."""
    if is_on_hub(entry) and (hub := _HUB_ID.fullmatch(entry)):
        records = hub_records(hub["id"], hub["config"], hub["split"] or split, "If it is a file, check its path")
    else:
        records = file_records(Path(entry).expanduser(), expected)
    first = list(islice(records, 1))
    require(first, f"{entry} has no rows")
    return chain(first, records)


def file_records(path: Path, expected: Collection[str] = ()) -> Records:
    ending = path.suffix.lower()
    try:
        if ending in (".csv", ".tsv"):
            yield from delimited_records(path, expected)
        elif ending == ".parquet":
            yield from _parquet_records(path)
        elif ending == ".json":
            yield from json_records(path)
        else:
            require(ending in ("", *_ENDINGS), f"{path}: save it as one of {', '.join(_ENDINGS)}")
            yield from jsonl_records(path)
    except OSError as error:
        raise CRTError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise CRTError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def hub_records(hub_id: str, config: str | None, split: str, advice: str) -> Records:
    import datasets  # takes seconds, and only this needs it

    try:
        dataset = datasets.load_dataset(hub_id, config, split=split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CRTError(f"cannot get {hub_id} from the Hub: {cause}\n{advice}") from error
    for number, record in enumerate(dataset, 1):
        require_row_fits(len(to_json(record)), where := f"{hub_id} {split}, row {number}")
        yield where, record


def _parquet_records(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(path).iter_batches(_PARQUET_BATCH_ROWS)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            require_row_fits(len(to_json(record)), where := f"{path}, row {number}")
            yield where, record
    except pa.ArrowException as error:
        raise CRTError(f"cannot read {path}: {error}") from error
