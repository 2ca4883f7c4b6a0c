"""Tells a gold answer from what only stands in its column: a placeholder, a total, or a solution with no result."""

import re
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.data.readers.columns import find_column
from crt_lightning.data.readers.delimited import LocalisedRecord
from crt_lightning.data.readers.text import Record
from crt_lightning.data.readers.workbook import DateCell

DOUBTFUL_COMMA = "with a comma in its answer that is read as a thousands separator, not as a decimal comma"

# A spreadsheet's error values, and how pandas and databases write a missing one.
_MISSING = re.compile(r"#(?:N/A(?: N/A)?|NA|NV|N/D|NAME\?|[A-Z/0]{3,8}!|##+)|Err:\d{3}|-?(?:NaN|nan|NAN)|NaT|<NA>|\\N")
_PLACEHOLDERS = {"proof", "notfound", "not found", "not_found", "n/a", "tbd", "todo", "?", "-", "\N{EM DASH}"}
_VALIDITY_COLUMNS = ("problem_is_valid", "solution_is_valid")
_TOTAL = re.compile(r"(?i)(?:(?:grand |sub-? ?)?totals?|sum|average|summe|gesamt)\s*(?:\([^()?]*\))?\s*:?")
_FIGURE_OR_BLANK = re.compile(r"\W?[\d.,%]*")
_DECIMAL_COMMA = re.compile(
    r"(?:[a-zA-Z] ?=)?[^\w(\[{,]{0,3}(?P<whole>\d[\d.\s']*),(?P<rest>\d+)(?:[eE][-+]?\d+)?[^\d,]*"
)
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d+(?:\.\d+)?\)|\d[\d,.]*-")

_LATEX = re.compile(r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"[^\W\d_]{3,}|\b(?:[Ss]o|[Ww]e|is|[Ii]t)\b")
_MATHS_WORDS = {"and", "for", "all", "sin", "cos", "tan", "log", "exp", "mod", "sqrt", "max", "min", "gcd"}
_WORKING_WORDS = {"so", "we", "is", "it", "thus", "hence", "therefore", "then", "get", "gives", "equals", "see"}
_CALCULATION = re.compile(r"[^a-zA-Z=]*\d[^a-zA-Z=]*=[^a-zA-Z]*$|[^=,;]*=(?! ?[a-zA-Z] ?=)[^=,;]*=.*\d")
_MOST_WORDS = 3
_LONGEST_BARE_ANSWER = 400


def flaw_of_question(record: Record, question: str, answer: str) -> str:
    """Why the row is no problem at all, or ""."""
    if _MISSING.fullmatch(question):
        return "an error value or NaN for its question"
    # A row that sums up a table has its label in place of the question, or in the first column.
    label = str(next(iter(record.values()), "")).strip() if _FIGURE_OR_BLANK.fullmatch(question) else question
    is_total = _TOTAL.fullmatch(label) and not any(map(str.isalpha, answer))
    return "a label such as Total in place of a question" if is_total else ""


def placeholder_kind(record: Record, answer: str, is_maths: bool, where: str) -> str:
    """Why the answer is none, or "". NuminaMath says so in columns of its own as well."""
    if _MISSING.fullmatch(answer):
        return "an error value or NaN for its answer"
    column, question_type = find_column(record, ["question_type"], where)
    if (is_maths or column) and answer.lower() in _PLACEHOLDERS:
        return "a placeholder such as proof or notfound for its answer"
    if is_maths and question_type == "proof":
        return "a proof for its question_type"
    for name in _VALIDITY_COLUMNS:
        verdict = find_column(record, [name], where)[1]
        if isinstance(verdict, str) and verdict.strip().lower() not in ("", "yes", "true", "1"):
            return f"a {name} that is not Yes"
    return ""


def is_bare_answer(text: str) -> bool:
    r"""Whether text with no marked result is an answer itself, such as `x = 2 \text{ or } 3`, and not working."""
    plain = _LATEX.sub(" ", text).strip()
    if len(text) > _LONGEST_BARE_ANSWER or ("\n" in plain and r"\begin" not in text):
        return False
    words = [word for word in _WORD.findall(plain) if word not in _MATHS_WORDS]
    is_sentence = words and (plain.endswith(".") or (words[0].istitle() and any(map(str.isdigit, plain))))
    if is_sentence or len(words) > _MOST_WORDS or any(word.lower() in _WORKING_WORDS for word in words):
        return False
    return not _CALCULATION.match(re.sub(r"\b(?:or|and)\b", ",", text))


def require_plain_number(record: Record, value: Any, gold: str, what: str) -> str:
    """Refuses what a spreadsheet may have rewritten. Returns a remark on a gold that is kept in spite of a doubt."""
    require(
        not isinstance(value, DateCell),
        f"{what} is the date or time {value}, as a spreadsheet makes of 1/2 or 3:4. Format the column as text and "
        "type it again",
    )
    if _ACCOUNTANTS_NEGATIVE.fullmatch(gold):
        return "with an answer such as (3) or 3- that is not read as a negative number"
    if not (isinstance(record, LocalisedRecord) and (found := _DECIMAL_COMMA.fullmatch(gold))):
        return ""
    if len(found["rest"]) == 3 and re.fullmatch(r"[1-9]\d{0,2}", found["whole"]):
        return DOUBTFUL_COMMA
    raise CRTError(
        f"{what} is {gold!r}, which in a workbook or a file with semicolons may have a decimal comma. "
        "Write a decimal with a point, as 1.5, and two values with a space, as 1, 5"
    )
