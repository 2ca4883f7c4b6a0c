"""The grader that runs a response's Python against tests."""

import ast
import os
import re
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from crt_lightning.base.errors import require
from crt_lightning.base.seeds import digest
from crt_lightning.grading.code.program import needs_pytest
from crt_lightning.grading.code.sandbox import Program, Sandbox
from crt_lightning.grading.interface import THINK_TAGS, AfterReasoning, Attempt, GoldStatus, Verdict
from crt_lightning.grading.workers.pool import require_limits

_FENCED = re.compile(r"```[\w+]*[ \t]*\r?\n(.*?)```", re.DOTALL)
_DEFINITION = re.compile(r"^[ \t]*(?:def |class |\w+ *= *lambda\b)", re.MULTILINE)
_ANSWER_TAGS = re.compile(r"</?answer>")


class CodeGrader(AfterReasoning):
    """Marks a response correct when its code passes the gold answer, which is tests in Python.

    Args:
        allow_code_execution: Must be true. This grader runs what the model writes; see docs/grading.md.
        allow_unclosed_reasoning: Look for an answer in reasoning that was opened and never closed.
        timeout: Seconds that the code and its tests may take.
        memory_gib: Address space that they may use.
        workers: Programs to run at once. By default one per core, up to 16.
        reasoning_tags: What opens and what closes the reasoning. At the default, the model's own tags count too.
    """

    gold_form = "text"
    failures = ()  # a timeout is the fault of the response's code

    def __init__(
        self,
        allow_code_execution: bool = False,
        allow_unclosed_reasoning: bool = False,
        timeout: float = 20.0,
        memory_gib: float = 1.0,
        workers: int | None = None,
        reasoning_tags: tuple[str, str] = THINK_TAGS,
    ) -> None:
        require(allow_code_execution, "CodeGrader runs code that the model wrote: set allow_code_execution to agree")
        require_limits(timeout, workers)
        require(memory_gib >= 0.1, "memory_gib must be at least 0.1")
        super().__init__(allow_unclosed_reasoning, reasoning_tags)
        self._sandbox = Sandbox(timeout, int(memory_gib * 2**30))
        self._workers = workers or min(16, os.cpu_count() or 1)
        self._is_usable: dict[str, bool] = {}  # by the digest of the tests

    def extract(self, attempt: Attempt) -> str | None:
        """The last block that defines something, since an example of its use often follows."""
        text = self._final_part(attempt)
        blocks = _FENCED.findall(text) or [_ANSWER_TAGS.sub("", text)]
        code = next(filter(_DEFINITION.search, reversed(blocks)), None)
        return code and textwrap.dedent(code)

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        programs = [Program(self.extract(each) or "", each.gold, _entry_points(each)) for each in attempts]
        verdicts = self._run(program for program in programs if program.code)
        passed = [program for program, verdict in verdicts.items() if verdict is Verdict.CORRECT]
        for program, status in zip(passed, self.check_golds([each.tests for each in passed]), strict=True):
            verdicts[program] = Verdict.CORRECT if status is GoldStatus.PARSED else Verdict.ERROR
        return [verdicts.get(program, Verdict.NO_ANSWER) for program in programs]

    def check_golds(self, golds: Sequence[str]) -> list[GoldStatus]:
        """Tests that an empty program passes would pass any code."""
        new = [gold for gold in dict.fromkeys(golds) if digest(gold) not in self._is_usable]
        of_nothing = self._run(Program("", gold) for gold in new if _can_run(gold))
        for gold in new:
            self._is_usable[digest(gold)] = of_nothing.get(Program("", gold)) not in (None, Verdict.CORRECT)
        return [GoldStatus.PARSED if self._is_usable[digest(gold)] else GoldStatus.UNUSABLE for gold in golds]

    def _run(self, programs: Iterable[Program]) -> dict[Program, Verdict]:
        distinct = list(dict.fromkeys(programs))
        with ThreadPoolExecutor(self._workers) as threads:
            return dict(zip(distinct, threads.map(self._sandbox.run, distinct), strict=True))


def _entry_points(attempt: Attempt) -> tuple[str, ...]:
    """HumanEval has a column for it, and its questions end with that function's signature."""
    named = attempt.columns.get("entry_point")
    return (named,) if isinstance(named, str) else tuple(re.findall(r"\bdef (\w+)\(", attempt.question)[-1:])


def _can_run(tests: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as an invalid escape in a string
            tree = ast.parse(tests)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    require(
        not needs_pytest(tree) or find_spec("pytest"), "some of the tests in the gold answers need pytest: install it"
    )
    return bool(re.search(r"\bassert|\braises\(", tests))
