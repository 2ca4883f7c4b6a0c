"""A report's parts, and their form in the terminal, Markdown, CSV and HTML. All their strings are plain text."""

import base64
import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from crt_lightning.base import markdown
from crt_lightning.base.markdown import plain
from crt_lightning.base.text import one_line, printable
from crt_lightning.reporting.files import ReportFiles
from crt_lightning.results.verdict import FORMAT_VERSION, SUFFIX

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class Picture:
    title: str
    png: bytes
    note: str = ""

    @property
    def uri(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@dataclass(frozen=True)
class SideBySide:
    """One question, and a caption and a text for each response to it."""

    title: str
    question: str
    responses: list[tuple[str, str]]


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    examples: Sequence[SideBySide] = ()


@dataclass(frozen=True)
class Page:
    """`records` are the figures behind the tables, for the CSV file. `verdict` is for `export`."""

    title: str
    sections: list[Section]
    records: Sequence[Mapping[str, Any]] = field(default_factory=list)
    verdict: Mapping[str, Any] = field(default_factory=dict)

    def write(self, html: Path, evidence: Sequence[Mapping[str, str]] = ()) -> list[Path]:
        environment = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
        texts = {".html": environment.get_template("page.html").render(page=self), ".md": _markdown(self)}
        texts = {suffix: printable(text.replace("\r\n", "\n")) for suffix, text in texts.items()}
        texts[".csv"] = _csv(self.records)
        # The verdict goes last, so that it is never there without its page.
        verdict = {"format_version": FORMAT_VERSION, **self.verdict, "evidence": evidence}
        ReportFiles(html).write(texts | ({SUFFIX: json.dumps(verdict, indent=2) + "\n"} if self.verdict else {}))
        return [html.with_suffix(suffix) for suffix in texts]


def as_text(paragraphs: Iterable[str], tables: Iterable[Table] = ()) -> str:
    return "\n\n".join([*map(one_line, paragraphs), *map(_text_table, tables)])


def _text_table(table: Table) -> str:
    rows = [[one_line(cell) for cell in row] for row in (table.header, *table.rows)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
    return "\n".join([one_line(table.title), *lines])


def _markdown(page: Page) -> str:
    parts = [f"# {plain(page.title)}"]
    for section in page.sections:
        if section.tables or section.paragraphs:
            parts += [f"## {plain(section.title)}", *map(plain, section.paragraphs)]
        for table in section.tables:
            parts += [f"### {plain(table.title)}", markdown.table(table.header, table.rows), plain(table.note)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _csv(records: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        """A spreadsheet would run text that begins like a formula, and a terminal would obey an escape."""
        if not isinstance(value, str):
            return value
        return printable(f"'{value}" if value.lstrip(" ").startswith(_FORMULA_START) else value)

    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for record in records for key in record)))
    writer.writerow({name: cell(name) for name in writer.fieldnames})
    writer.writerows({key: cell(value) for key, value in record.items()} for record in records)
    return text.getvalue()
