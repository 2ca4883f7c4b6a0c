"""The shapes that an answer can have."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quantity:
    """One number or expression, in LaTeX, and its unit if it names one that the grader knows."""

    latex: str
    unit: str = ""


@dataclass(frozen=True)
class Words:
    """A name, an option's letter or other text."""

    text: str


@dataclass(frozen=True)
class Option:
    """A choice given by both letter and value: (B) 12."""

    letter: Words
    value: "Form"


@dataclass(frozen=True)
class Ratio:
    """3:4, which may also be a time of day."""

    terms: tuple[str, ...]
    unit: str = ""


@dataclass(frozen=True)
class Bracketed:
    """A tuple or an interval, which are written alike. `brackets` is the two ends, such as "[)"."""

    items: tuple["Form", ...]
    brackets: str


@dataclass(frozen=True)
class Collection:
    """Several answers in any order: a bare list, or a set in braces."""

    items: tuple["Form", ...]
    braced: bool = False


@dataclass(frozen=True)
class Union:
    items: tuple["Form", ...]


@dataclass(frozen=True)
class Matrix:
    rows: tuple[tuple["Form", ...], ...]


@dataclass(frozen=True)
class Relation:
    """A chain such as `1 < x \\le 2`, with one operator between each two sides."""

    sides: tuple["Form", ...]
    operators: tuple[str, ...]


Form = Quantity | Words | Option | Ratio | Bracketed | Collection | Union | Matrix | Relation
