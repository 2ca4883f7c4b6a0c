"""The records of a file, by its ending, of a folder or a glob, or of a dataset on the Hub."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from crt_lightning.base.errors import CRTError, require
from crt_lightning.data.readers.arrow import hub_records, parquet_records
from crt_lightning.data.readers.delimited import delimited_records
from crt_lightning.data.readers.json_text import json_records, jsonl_records
from crt_lightning.data.readers.shards import ENDINGS, is_glob, is_table, shards_of
from crt_lightning.data.readers.text import Records, strictly, uncompressed
from crt_lightning.data.readers.workbook import workbook_records

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?(?:@(?P<split>\w+))?")


def is_on_hub(entry: str) -> bool:
    """OWNER/NAME[:CONFIG][@SPLIT], unless it could well be a mistyped path."""
    path = Path(entry)
    return bool(_HUB_ID.fullmatch(entry)) and not path.exists() and not is_table(path)


def is_source(entry: str) -> bool:
    return bool(entry) and (is_on_hub(entry) or is_glob(entry) or Path(entry).expanduser().exists())


def require_source(entry: str, setting: str) -> None:
    require(is_source(entry), f"{setting}: there is no file {entry}")


def left_out_of(entry: str, split: str) -> str:
    """What to tell the user of a folder or a glob that holds other splits too. It is empty for any other source."""
    return "" if is_on_hub(entry) else shards_of(entry, split).notice


def tables_of(entry: str, split: str, expected: Collection[str], strict: bool = True) -> Iterator[tuple[str, Records]]:
    """The name and the records of each file, or of the Hub dataset.

    `split` is for an entry that has several and names none. `expected` are the lower-case names that a header may hold.
    Unless `strict`, a record that cannot be parsed comes as an `Unreadable`.
    """
    if is_on_hub(entry) and (hub := _HUB_ID.fullmatch(entry)):
        advice = "If it is a file, check its path"
        tables = [(entry, hub_records(hub["id"], hub["config"], hub["split"] or split, advice))]
    else:
        tables = [(path.name, _records(path, expected, split)) for path in shards_of(entry, split).files]
    has_rows = False
    for name, records in tables:
        if first := list(islice(records, 1)):
            has_rows = True
            yield name, strictly(chain(first, records)) if strict else chain(first, records)
    require(has_rows, f"{entry} has no rows")


def file_records(path: Path, expected: Collection[str] = (), split: str = "train") -> Records:
    return strictly(_records(path, expected, split))


def _records(path: Path, expected: Collection[str], split: str) -> Records:
    ending = uncompressed(path).suffix.lower()
    try:
        if ending in (".parquet", ".xlsx"):
            require(path == uncompressed(path), f"{path}: unpack it first. Only text files are read compressed")
            yield from parquet_records(path) if ending == ".parquet" else workbook_records(path, split, expected)
        elif ending in (".csv", ".tsv"):
            yield from delimited_records(path, expected)
        elif ending == ".json":
            yield from json_records(path)
        else:
            require(ending in ("", *ENDINGS), f"{path}: save it as one of {', '.join(ENDINGS)}")
            yield from jsonl_records(path)
    except OSError as error:
        raise CRTError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise CRTError(f"{path} is not UTF-8 text; save it as UTF-8") from error
