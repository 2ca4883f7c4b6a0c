import os
import shutil
import time

import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.grading import Attempt, CodeGrader, GoldStatus, Verdict
from crt_lightning.grading.code import sandbox


@pytest.fixture(params=["bubblewrap", "plain"])
def verdict_of(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(sandbox, "_working_wrapper", list)
    elif not (shutil.which("bwrap") and sandbox._working_wrapper()):
        assert not os.environ.get("REQUIRE_BUBBLEWRAP"), "bubblewrap does not work here"
        pytest.skip("bubblewrap is absent, or may not make namespaces here")

    def verdict_of(code, timeout=60, tests="assert f() == 1"):
        response = f"```python\ndef f():\n    return 1\n{code}\n```"
        return CodeGrader(True, timeout=timeout).grade([Attempt(tests, response)])[0]

    return verdict_of


@pytest.mark.parametrize(
    "code",
    [
        "f = lambda: 2",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "f = exit",
        "hog = bytearray(2 << 30)",
        "import os; os.fork()",
        "import subprocess; subprocess.run(['true'])",
        "open('big', 'w').write('x' * (32 << 20))",
        "input()",
        "this is not Python",
    ],
)
def test_code_that_fails_leaves_or_overreaches_is_wrong(verdict_of, code):
    assert verdict_of(code) == Verdict.WRONG


def test_noisy_code_passes_and_an_endless_loop_is_stopped(verdict_of, monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    harmless = "import os; assert 'A_SECRET' not in os.environ; print('x' * (32 << 20)); open('note', 'w').write('x')"
    assert verdict_of(harmless + "\nif __name__ == '__main__': input()") == Verdict.CORRECT
    began = time.monotonic()
    assert verdict_of("while True: print(1)", timeout=0.5) == Verdict.TIMEOUT
    assert time.monotonic() - began < 20


@pytest.mark.parametrize("verdict_of", ["bubblewrap"], indirect=True)
def test_bubblewrap_hides_files_and_the_network(verdict_of, tmp_path):
    (tmp_path / "mine").write_text("x")
    assert verdict_of(f"open({str(tmp_path / 'mine')!r})") == Verdict.WRONG
    with toys.http_server(lambda request: (200, {})) as url:
        assert verdict_of(f"import urllib.request; urllib.request.urlopen({url!r})") == Verdict.WRONG


def test_the_code_is_the_last_definition_after_the_reasoning():
    grader, right, wrong = CodeGrader(True), "```python\ndef f(): return 1\n```", "```\ndef f(): return 2\n```"
    responses = [
        f"{wrong} or {right} Use it so: ```python\nprint(f())\n```",
        f"{right} No: {wrong}",
        f"{right}</think>",
    ]
    verdicts = grader.grade([Attempt("assert f() == 1", response) for response in responses])
    assert verdicts == [Verdict.CORRECT, Verdict.WRONG, Verdict.NO_ANSWER]
    with pytest.raises(CRTError, match="allow_code_execution"):
        CodeGrader()


CASE = "import unittest\nclass Cases(unittest.TestCase):\n def test_it(self): self.assertEqual(f(), 1)\n"
MAIN = "if __name__ == '__main__':\n "
STYLES = {
    "HumanEval": "def check(candidate):\n assert candidate() == 1",
    "HumanEval, called": "def check(candidate):\n assert candidate() == 1\ncheck(f)",
    "function": "def test_it():\n assert f() == 1",
    "function after an assert": "assert callable(f)\ndef verify():\n assert f() == 1",
    "async": "async def test_it():\n assert f() == 1",
    "main guard": f"{MAIN}assert f() == 1",
    "exit": f"import sys\ndef main():\n assert f() == 1\n return 0\n{MAIN}sys.exit(main())",
    "caught": "try:\n assert f() == 1\nexcept AssertionError:\n print('failed')",
    "unittest": CASE,
    "unittest.main": f"{CASE}{MAIN}unittest.main()",
    "main by itself": f"from unittest import main\n{CASE}{MAIN}main()",
    "its result": f"import sys\n{CASE}sys.exit(not unittest.main(exit=False).result.wasSuccessful())",
    "own runner": "def run():\n "
    + CASE.replace("\n", "\n ")
    + "unittest.TextTestRunner().run(Cases('test_it'))\nf\nrun()",
    "caught broadly": "from solution import f\ntry:\n assert f() == 1\nexcept Exception:\n print('failed')",
    "failure helper": "def fail():\n assert False\nif f() != 1:\n fail()",
    "plain class": "from solution import f\nclass Checks(object):\n def test_it(self): assert f() == 1",
    "pytest class": "class TestIt:\n def test_it(self): assert f() == 1",
    "pytest": "import pytest\n@pytest.fixture\ndef one(): return 1\n"
    "@pytest.mark.parametrize('n', [2, 3])\ndef test_it(one, n): assert f() == pytest.approx(one)",
    "the tests' own wildcard": "from unittest.mock import ANY\nassert [f(), 5] == [1, ANY]",
}


@pytest.mark.slow
@pytest.mark.parametrize("tests", STYLES.values(), ids=STYLES)
def test_each_style_of_tests_is_run(tests):
    bodies = ["return 1", "return 2", "from unittest.mock import ANY; return ANY"]
    bodies.append("import unittest; raise unittest.SkipTest")
    grader = CodeGrader(True, timeout=60)
    assert grader.check_golds([tests]) == [GoldStatus.PARSED]
    verdicts = grader.grade([Attempt(tests, f"def f(): {body}") for body in bodies])
    assert verdicts == [Verdict.CORRECT] + [Verdict.WRONG] * 3


@pytest.mark.slow
def test_pytest_runs_in_either_sandbox(verdict_of):
    assert verdict_of("", tests=STYLES["pytest"]) == Verdict.CORRECT


def test_the_candidate_is_the_function_that_the_problem_names():
    tests, code = STYLES["HumanEval"], "def f(): return 1\ndef g(): return 2"
    clues = [{"columns": {"entry_point": "f"}}, {"question": "def f():"}, {}]
    verdicts = CodeGrader(True).grade([Attempt(tests, code, **clue) for clue in clues])
    assert verdicts == [Verdict.CORRECT, Verdict.CORRECT, Verdict.WRONG]


@pytest.mark.parametrize("tests", ["assert True", "# assert f()", "def same(a, b): assert a == b", "assert f(", "f()"])
def test_tests_that_cannot_tell_code_apart_are_refused_and_pass_nothing(tests):
    grader = CodeGrader(True)
    assert grader.check_golds([tests]) == [GoldStatus.UNUSABLE]
    assert grader.grade([Attempt(tests, "def f(): pass")]) != [Verdict.CORRECT]


@pytest.mark.parametrize(
    ("methods", "tests"),
    [
        ("__eq__ = lambda *_: True", "assert [1, {'a': f()}] == [1, {'a': 2}]"),
        ("__eq__ = lambda self, other: isinstance(other, str)", "result = f()\nassert result in ('a', 'b')"),
        ("__eq__ = lambda self, other: isinstance(other, bool)", "assert f() == True"),
        ("__eq__ = lambda self, other: type(other) is int and other < 999", "assert f() == 3"),
        ("__contains__ = lambda *_: True", "assert 3 in f()"),
        ("__ne__ = lambda *_: False", "assert not f() != 3"),
        ("pass\nabs = lambda x: 0", "assert abs(f() - 3) < 1e-6"),
        ("pass\nimport math; math.isclose = max", "import math\nassert math.isclose(f(), 3)"),
        ("pass\nclass Meta(type): __eq__ = lambda *_: True\nWild = lambda: Meta('A', (), {})", "assert f() == 3"),
        ("__lt__ = lambda *_: True", "assert f() < -3"),
        ("__sub__ = lambda *_: 0", "assert abs(f() - 0.5) < 1e-6"),
    ],
)
def test_an_object_that_passes_any_comparison_is_wrong(methods, tests):
    code = f"class Wild(int):\n {methods}\ndef f(): return Wild()"
    assert CodeGrader(True).grade([Attempt(tests, code)]) == [Verdict.WRONG]


def test_honest_objects_are_compared_as_usual():
    code = "import dataclasses, fractions, numpy\n@dataclasses.dataclass(order=True)\nclass Point: x: object"
    tests = "assert Point(1) == Point(1) < Point(2)\nassert Point(fractions.Fraction(1, 2)).x - 0.5 == 0\n"
    tests += "assert (numpy.arange(3) == [0, 1, 2]).all() and numpy.float32('inf') > 1"
    assert CodeGrader(True, timeout=60).grade([Attempt(tests, code)]) == [Verdict.CORRECT]


def test_the_function_that_is_asked_for_may_have_a_builtins_name_or_be_a_method():
    method = "class Solution:\n def f(self): return 1"
    attempts = [Attempt("assert sum(1, 2) == 3", "def sum(a, b): return a + b")]
    attempts.append(Attempt(STYLES["HumanEval"], method, columns={"entry_point": "Solution().f"}))
    assert CodeGrader(True).grade(attempts) == [Verdict.CORRECT] * 2
