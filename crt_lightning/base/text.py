"""Keeps text from users and models from acting on a terminal."""

import re
import sys

# Control characters but the tab and the line feed, those that reverse the direction of writing, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With each of those spelt as Python would, such as \\x1b."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def encodable(text: str) -> str:
    """JSON can hold half of a character, as when a cap cuts an emoji in two. UTF-8 and tokenizers cannot."""
    return SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def warn_on_any_rank(text: str) -> None:
    """For graders, which load no torch, and of which each rank has its own. It is one write, or the ranks would mix."""
    print(f"warning: {printable(text)}\n", end="", file=sys.stderr, flush=True)


def in_natural_order(text: str) -> list[tuple[int, str]]:
    """A key for sorting, by which "level 9" comes before "level 10"."""
    return [(len(part) * part.isdigit(), part) for part in re.split(r"(\d+)", text)]


def one_line(text: str) -> str:
    return printable(_CONTROL.sub(" ", text))
