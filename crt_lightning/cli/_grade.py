"""Grade a file of responses as training would."""

import argparse
import os
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from crt_lightning._errors import CRTError, require
from crt_lightning._jsonl import read_rows, to_json
from crt_lightning.grading import Attempt, GoldStatus, MathGrader, Verdict


def run(args: list[str]) -> None:
    settings = vars(_parser().parse_args(args))
    path = settings.pop("file")
    with closing(MathGrader(**settings)) as grader:
        rows = dict(read_rows(path))
        require(rows, f"{path} has no rows")
        attempts = [_attempt(row, f"{path}, line {line}") for line, row in rows.items()]
        statuses = grader.check_golds([attempt.gold for attempt in attempts])
        verdicts = grader.grade(attempts)
    try:
        for row, attempt, verdict in zip(rows.values(), attempts, verdicts, strict=True):
            result = {"correct": verdict is Verdict.CORRECT, "verdict": verdict, "extracted": grader.extract(attempt)}
            print(to_json(row | result))
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    if unusable := [line for line, status in zip(rows, statuses, strict=True) if status is GoldStatus.UNUSABLE]:
        print(f"warning: `answer` is empty in {len(unusable)} row(s), first on line {unusable[0]}", file=sys.stderr)
    print(_tally(verdicts), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    # Flags that are left out stay out of the result, so the defaults are the grader's own.
    parser = argparse.ArgumentParser("crt-lightning grade", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("file", type=Path, help="JSON Lines with `answer`, `response` and optionally `prompt`")
    parser.add_argument(
        "--answer_format",
        choices=["boxed", "last_number"],
        help="boxed (the default) takes the last box; last_number falls back on the last number",
    )
    parser.add_argument(
        "--allow_unclosed_reasoning", action="store_true", help="look for an answer in reasoning that never closes"
    )
    parser.add_argument("--timeout", type=float, help="seconds for one symbolic comparison (default: 5)")
    parser.add_argument("--workers", type=int, help="most worker processes (default: one per core, up to four)")
    return parser


def _attempt(row: dict[str, Any], where: str) -> Attempt:
    prompt = "" if row.get("prompt") is None else _text(row, "prompt", where)
    return Attempt(_text(row, "answer", where), _text(row, "response", where), prompt)


def _text(row: dict[str, Any], column: str, where: str) -> str:
    if column not in row:
        raise CRTError(f"{where}: no `{column}` column; found {', '.join(map(repr, row)) or 'none'}")
    if not isinstance(row[column], str):
        raise CRTError(f"{where}: `{column}` must be text or a number, not {to_json(row[column]):.60}")
    # JSON reads a lone \b or \f as a control character, which would make a right answer wrong in silence.
    if "\boxed{" in row[column] or "\frac{" in row[column]:
        raise CRTError(rf"{where}: `{column}` holds \boxed or \frac with one backslash; JSON needs two")
    return row[column]


def _tally(verdicts: list[Verdict]) -> str:
    counts = Counter(verdicts)
    correct = counts.pop(Verdict.CORRECT, 0)
    others = "".join(f", {count} {verdict}" for verdict, count in counts.most_common())
    return f"{correct} of {len(verdicts)} correct ({correct / len(verdicts):.1%}){others}"
