"""Reads a plain number as an exact fraction, at a cost bounded by the length of its text."""

import re
from fractions import Fraction

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
MIXED_NUMBER = re.compile(r"(?<![\w.^/])(?<!\\cdot )(\d+)(?: ?\\frac\{ ?(\d+) ?\}\{ ?(\d+) ?\}| (\d+)/(\d+)(?![\d.^]))")
REPEATING_DECIMAL = re.compile(r"(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))")
_RATIO = re.compile(rf"\\frac\{{ ?(-?{_DECIMAL}) ?\}}\{{ ?(-?{_DECIMAL}) ?\}}|({_DECIMAL}) ?/ ?(-?{_DECIMAL})")
# 2e-1 is twice Euler's number less one; 1e-5, 2e-05 and 2.5e-1 are how programs print numbers.
_E_NOTATION = re.compile(rf"{_DECIMAL}(?:e\d{{1,3}}|e[+-]\d{{2,3}}|E[+-]?\d{{1,3}})|(?:1|\d\.\d+)e[+-]\d")


def plain_number(text: str) -> Fraction | None:
    """The value of a normalised integer, decimal, fraction or mixed number; None for anything else."""
    magnitude = _magnitude(text[1:].lstrip() if text.startswith(("+", "-")) else text)
    return -magnitude if magnitude and text.startswith("-") else magnitude


def _magnitude(text: str) -> Fraction | None:
    if re.fullmatch(_DECIMAL, text) or _E_NOTATION.fullmatch(text):
        return Fraction(text)
    if ratio := _RATIO.fullmatch(text):
        top, bottom = (Fraction(part) for part in ratio.groups() if part)
        return top / bottom if bottom else None
    if mixed := MIXED_NUMBER.fullmatch(text):
        whole, top, bottom = (Fraction(part) for part in mixed.groups() if part)
        return whole + top / bottom if top < bottom else None
    if repeating := REPEATING_DECIMAL.fullmatch(text):
        start, period = f"0{repeating[1]}.{repeating[2]}", repeating[3] or repeating[4]
        return Fraction(start) + Fraction(int(period), 10 ** len(period) - 1) / 10 ** len(repeating[2])
    return None
