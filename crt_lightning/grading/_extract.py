"""Finds the answer in a response or a worked solution, in time linear in its length."""

import re
from collections import deque

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED_ARGUMENT = re.compile(r"-?\d+(?:\.\d+)?|[a-zA-Z](?![a-zA-Z])|\\pi\b")
_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)\]}%-]) (?<![\d)%][ ]) [-\N{MINUS SIGN}] (?:\\?\$)? )?  # not in 9-4, 9 -4 or COVID-19
    (?P<digits>
        \\[dt]?frac\{-?\d+\}\{\d+\}
      | (?<![\d^]) (?<!\^\{)  # not the exponent of cm^2
        (?: (?:\d+[ ])? \d+/\d+ (?!\.?\d)
          | \d{1,3} (?: (?:,|\{,\}|,\\!) \d{3} (?!\d) )+ (?:\.\d+)?
          | \d+ (?:\.\d+)?
          | (?<![\w.]) \.\d+
        )
    )
    """,
    re.VERBOSE | re.ASCII,
)


def last_box(text: str) -> str | None:
    """The contents of the last box. One that is empty or cut off gives None, and never an earlier box."""
    box = _last_match(_BOX, text)
    if box is None:
        return None
    if not text.startswith("{", box.end()):
        argument = _UNBRACED_ARGUMENT.match(text, box.end())
        return argument[0] if argument else None
    depth = 0
    for token in _BRACE_OR_ESCAPE.finditer(text, box.end()):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return text[box.end() + 1 : token.start()].strip() or None
    return None


def last_number(text: str) -> str | None:
    """The last box where there is one, else the last integer, decimal or fraction."""
    if (boxed := last_box(text)) is not None:
        return boxed
    number = _last_match(_NUMBER, text)
    if number is None:
        return None
    return ("-" if number["minus"] else "") + number["digits"]


def gold_answer(text: str) -> str:
    """The answer in a GSM8K solution, a MATH solution or a bare answer; "" when there is none."""
    if "####" in text:
        return text.rpartition("####")[2].strip()
    if _BOX.search(text):
        return last_box(text) or ""
    return text.strip()


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = deque(pattern.finditer(text), maxlen=1)
    return matches[0] if matches else None
