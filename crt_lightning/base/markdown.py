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
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
