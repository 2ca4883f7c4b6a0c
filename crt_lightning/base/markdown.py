"""Markdown in which text from users and models stays text."""

import re
from collections.abc import Sequence

from crt_lightning.base.text import one_line

_SYNTAX = re.compile(r"[\\`*<>|&!$~#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def plain(text: str) -> str:
    return _SYNTAX.sub(r"\\\g<0>", one_line(text))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column names the rows, and the others hold figures."""
    first, *others = (f"| {' | '.join(map(plain, row))} |" for row in (header, *rows))
    return "\n".join([first, "|---|" + "--:|" * (len(header) - 1), *others])


def verbatim(text: str) -> str:
    """A fence longer than any run of backticks inside keeps Markdown and HTML as text."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=2) + 3)
    return f"{fence}\n{text}\n{fence}"
