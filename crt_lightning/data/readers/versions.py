"""The readings that `data.reading_version` chooses between."""

from crt_lightning.base.errors import require
from crt_lightning.data.readers.released.readers import FirstReader, SecondReader
from crt_lightning.data.readers.rows import RowReader
from crt_lightning.data.readers.table import TableReader

_READERS: dict[int, type[TableReader]] = {each.version: each for each in (FirstReader, SecondReader, RowReader)}
FIRST_READING, NEWEST_READING = min(_READERS), max(_READERS)


def reader_class(version: int | None, setting: str = "data.reading_version") -> type[TableReader]:
    """None is the newest."""
    require(version is None or version in _READERS, f"{setting} must be {', '.join(map(str, _READERS))} or null")
    return _READERS[version or NEWEST_READING]
