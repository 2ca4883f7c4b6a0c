"""Keeps text from users and models from acting on a terminal."""

import re

# Control characters but the tab and the line feed, and those that reverse the direction of writing.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With each of those spelt as Python would, such as \\x1b."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)
