"""Grade files of responses as training would. Each row is printed as JSON, with its verdict."""

import os
import sys
from argparse import ArgumentError
from collections import Counter
from contextlib import closing
from typing import Literal

from jsonargparse import ArgumentParser, Namespace

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.text import printable
from crt_lightning.cli.errors import parser_flags
from crt_lightning.data.readers.json_text import to_json
from crt_lightning.evaluation.grade import grade_files
from crt_lightning.grading import Grader, MathGrader, Verdict
from crt_lightning.settings.mistakes import explain

_MATH_FLAGS = ("answer_format", "allow_unclosed_reasoning", "timeout", "workers")


def grade(args: list[str]) -> None:
    given = _parse(args)
    for_maths = {name: given[name] for name in _MATH_FLAGS if given[name] is not None}
    require(not (given.grader and for_maths), "with --grader, give its arguments as --grader.NAME")
    with closing(given.grader or MathGrader(**for_maths)) as grader:
        columns = given.question_column, given.answer_column, given.response_column
        graded = grade_files(given.files, grader, *columns, _tags_of(given.model) if given.model else None)
    try:
        for record in graded.records:
            print(to_json(record))
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain there.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    warnings = [f"warning: {warning}" for warning in graded.warnings]
    lines = [*graded.notices, *warnings, _tally(graded.verdicts)]
    print(printable("\n".join(lines)), file=sys.stderr)


def _tags_of(model: str) -> tuple[str, str] | None:
    # These load torch, which grading does not otherwise need.
    from crt_lightning.models.conventions import Conventions
    from crt_lightning.models.source import ModelSource

    return Conventions(ModelSource(model).tokenizer).reasoning_tags


def _parse(args: list[str]) -> Namespace:
    parser = ArgumentParser(prog="crt-lightning grade", description=__doc__, exit_on_error=False)
    add = parser.add_argument
    add("files", nargs="+", help="Files, folders, globs or Hub ids, with a gold answer and a response in each row.")
    add("--answer_column", type=str | None, help="If it is not answer, solution or ground_truth.")
    add("--question_column", type=str | None, help="For a verifier, if it is not question, problem or prompt.")
    add("--response_column", default="response", help="The column of responses.")
    add("--model", type=str | None, help="The Hub id or folder of the model that responded, for its reasoning tags.")
    add("--grader", type=Grader | None, help="Another grader, such as ExactGrader or Verifier. The rest is for maths.")
    add("--answer_format", type=Literal["boxed", "last_number"] | None, help="last_number is for unboxed answers.")
    add("--allow_unclosed_reasoning", action="store_const", const=True, help="Look in reasoning that never closes.")
    add("--timeout", type=float | None, help="Seconds for one symbolic comparison. null is 5.")
    add("--workers", type=int | None, help="The most worker processes. null is one per core, up to four.")
    try:
        return parser.instantiate(parser.parse_args(args))
    except (ArgumentError, ValueError) as error:
        raise CRTError(explain(str(error), parser_flags(parser))) from error


def _tally(verdicts: list[Verdict]) -> str:
    if not verdicts:
        return "No row has a usable gold answer"
    counts = Counter(verdicts)
    correct = counts.pop(Verdict.CORRECT, 0)
    others = "".join(f", {count} {verdict}" for verdict, count in counts.most_common())
    return f"{correct} of {len(verdicts)} correct ({correct / len(verdicts):.1%}){others}"
