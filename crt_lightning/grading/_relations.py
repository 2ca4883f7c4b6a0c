"""What an equation or inequality says when the other answer is a bare value or an interval."""

import re
from dataclasses import dataclass

from crt_lightning.grading._forms import Bracketed, Collection, Form, Quantity, Relation, Union, Words

_VARIABLE = r"(?:[a-zA-Z]|\\(?!pi\b|infty)[a-zA-Z]+)(?:_(?:\w|\{.*\}))?"
_NAME = re.compile(rf"{_VARIABLE}(?:\^\{{-1\}}|')?(?:\([\w,]+\))?|(?:m?\\angle)?[A-Z]+(?:_\{{?\w\}}?)?|\\\w+\{{\w+\}}")
_COMBINATION = re.compile(r"(?:[a-zA-Z+\-/|(){}\[\]]|\\frac|\\cdot|\\sin|\\cos|\\tan|\\theta|\\alpha|\\beta|_\d)+")
_MIRRORED = {">": "<", r"\ge": r"\le"}
_BELOW, _ABOVE = Quantity(r"-\infty"), Quantity(r"\infty")


@dataclass(frozen=True)
class Region:
    """Part of the number line, as intervals and single points, and the variables said to lie in it."""

    pieces: tuple[Form, ...]
    variables: frozenset[str] = frozenset()


def assigned_name(form: Form) -> str:
    """The x of `x = 3`, `x \\in [0, 1]` or `f(x) = 2x`. It is "" for an equation such as `2x + y = 3`."""
    if not isinstance(form, Relation) or set(form.operators) not in ({"="}, {r"\in"}):
        return ""
    name, value = _name(form.sides[0]), form.sides[-1]
    is_recursive = len(name) == 1 and isinstance(value, Quantity) and name in re.sub(r"\\[a-zA-Z]+", "", value.latex)
    return "" if is_recursive else name


def assign_the_same_name(first: Relation, second: Relation) -> bool:
    names = sorted({assigned_name(first), assigned_name(second)})
    is_function_and_its_graph = len(names) == 2 and names[0].endswith("(x)") and names[1] == "y"
    return all(names) and (len(names) == 1 or is_function_and_its_graph)


def gold_values(gold: Relation) -> tuple[Form, ...]:
    """The sides that a bare answer may equal: the 5 of `x = 5`, and either of `0.5 = 50%`."""
    if assigned_name(gold):
        return gold.sides[-1:]
    return gold.sides if set(gold.operators) == {"="} and not any(map(_has_variable, gold.sides)) else ()


def answer_values(answer: Relation) -> tuple[Form, ...]:
    """The sides that must all equal a bare gold value: the 5 of `x = 5` or `m + n = 5`, and both of `2 + 3 = 5`."""
    if set(answer.operators) != {"="}:
        return answer.sides[1:] if assigned_name(answer) else ()
    first, last = answer.sides[0], answer.sides[-1]
    # Problems often ask for m + n, but x + y + z = 0 is a plane.
    is_combination = isinstance(first, Quantity) and _COMBINATION.fullmatch(first.latex.replace(" ", ""))
    is_named = assigned_name(answer) or (is_combination and last != Quantity("0"))
    if not is_named:
        return answer.sides
    return (*(side for side in answer.sides[1:-1] if not _has_variable(side)), last)


def left_to_right(relation: Relation) -> Relation:
    """Turn `3 > x` into `x < 3`."""
    if not set(relation.operators) <= set(_MIRRORED):
        return relation
    return Relation(relation.sides[::-1], tuple(_MIRRORED[operator] for operator in reversed(relation.operators)))


def region(form: Form) -> Region | None:
    """The region that an interval, a union or an inequality in one variable describes."""
    match form:
        case Bracketed((_, _)):
            return Region((form,))
        case Collection(items, braced=True):
            return Region(items)
        case Union(items) | Collection(items) if isinstance(form, Union) or any(map(_is_range, items)):
            regions = [found for item in items if (found := region(item))]
            if len(regions) < len(items):
                return None
            variables = frozenset(name for found in regions for name in found.variables)
            return Region(tuple(piece for found in regions for piece in found.pieces), variables)
        case Relation():
            return _solved(left_to_right(form))
    return None


def _solved(relation: Relation) -> Region | None:
    variables = [side for side in relation.sides if _name(side)]
    if len(variables) != 1:
        return None
    variable, operators = variables[0], relation.operators
    pieces: tuple[Form, ...]
    match relation.sides, operators, relation.sides.index(variable):
        case (_, value), ("=",), 0:
            pieces = (value,)
        case (_, value), (r"\ne",), 0:
            pieces = (_interval(_BELOW, "<", value, "<"), _interval(value, "<", _ABOVE, "<"))
        case (_, value), (r"\in",), 0 if inner := region(value):
            pieces = inner.pieces
        case (_, high), ("<" | r"\le",), 0:
            pieces = (_interval(_BELOW, "<", high, operators[0]),)
        case (low, _), ("<" | r"\le",), 1:
            pieces = (_interval(low, operators[0], _ABOVE, "<"),)
        case (low, _, high), ("<" | r"\le", "<" | r"\le"), 1:
            pieces = (_interval(low, operators[0], high, operators[1]),)
        case _:
            return None
    return Region(pieces, frozenset([_name(variable)]))


def _interval(low: Form, low_operator: str, high: Form, high_operator: str) -> Bracketed:
    return Bracketed((low, high), ("(" if low_operator == "<" else "[") + (")" if high_operator == "<" else "]"))


def _is_range(form: Form) -> bool:
    """True only of what cannot be a point, so that a list of points is never taken for a union of intervals."""
    if isinstance(form, Bracketed):
        return form.brackets != "()" or _BELOW in form.items or _ABOVE in form.items
    return isinstance(form, Relation) and set(form.operators) != {"="}


def _name(side: Form) -> str:
    match side:
        case Words(text):
            return text
        case Quantity(latex, "") if _NAME.fullmatch(name := latex.replace(" ", "")):
            return "" if name.startswith(r"\sqrt") else name
        case Bracketed(items) if all(map(_name, items)):
            return ",".join(map(_name, items))
    return ""


def _has_variable(side: Form) -> bool:
    return isinstance(side, Quantity) and re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", side.latex)) is not None
