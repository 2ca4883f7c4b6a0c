"""The program inside the sandbox. It is passed as text, and imports nothing of this package.

It runs the code and then the tests, whether those are bare asserts, functions, unittest classes or pytest's.
"""

import ast
import builtins
import gc
import json
import math
import operator
import os
import resource
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

_NEW_PROCESS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec", "subprocess.Popen"}
_TESTS = "<tests>"
_SCALARS = {int, float, complex, bool, str, bytes, type(None), range}
_CONTAINERS = {list, tuple, dict, set, frozenset}
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.GeneratorType)
_CANDIDATE_NAMES = ("candidate", "solution", "func", "function", "fn", "f")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _fail() -> NoReturn:
    """No `except` in the tests can catch this."""
    os._exit(1)


def _require(condition: object) -> None:
    if not condition:
        _fail()


class _Anything:
    """Stands in for the tests' own `mock.ANY`, so that the code's can be told from it."""

    def __eq__(self, other: object) -> bool:
        return True


class _Hooks:
    """What the rewritten tests call."""

    def __init__(self) -> None:
        self.anything, self.entered, self.has_asserted = _Anything(), set[str](), False
        number = 1_000_003 + int.from_bytes(os.urandom(3))
        self._decoys = [object(), number, number + 0.5, f"x{number}", [number], (number,), {number}, {number: number}]

    def honest(self, value: Any) -> Any:
        """The value, unless it holds an object that would pass any comparison."""
        waiting, seen, self.has_asserted = [value], set(), True
        while waiting:
            item = waiting.pop()
            if type(item) in _SCALARS or id(item) in seen or type(item) in _NOT_DATA or _is_the_tests(item):
                continue
            seen.add(id(item))
            if type(item) not in _CONTAINERS and self._passes_anything(item):
                _fail()
            waiting += [] if isinstance(item, type | types.ModuleType) else gc.get_referents(item)
        return value

    def held(self, condition: Any) -> bool:
        """A failed assert counts even where the tests catch it to print a report."""
        self.has_asserted = True
        return True if condition else _fail()

    def exit(self, status: Any = None) -> None:
        """The tests' own exit must not skip those that are still to run."""
        _require(not status)

    def _passes_anything(self, item: Any) -> bool:
        low, high = self._decoys[1:3]
        probes: list[Callable[[], Any]] = [partial(operator.eq, item, decoy) for decoy in self._decoys]
        probes += [
            lambda: any(item == one and item == other for one, other in ((True, False), (1, 2), ("a", "b"), ([], [0]))),
            lambda: (item != low) is False,
            lambda: hasattr(type(item), "__contains__") and all(each in item for each in (low, high, self._decoys[3])),
            lambda: item < -float("inf") or item > float("inf") or (item <= low and item >= high),
            lambda: type(item - low) in _SCALARS and item - low == item - high == 0,
        ]
        for probe in probes:
            with suppress(Exception):  # an honest object may refuse the comparison
                if probe():
                    return True
        return False


def _is_the_tests(item: Any) -> bool:
    equals = getattr(type(item).__eq__, "__code__", None)
    return type(item) is _Anything or (equals is not None and equals.co_filename == _TESTS)


class _Rewriter(ast.NodeTransformer):
    """Sends the tests' compared values, asserts and exits through the hooks."""

    def __init__(self, expects_failures: bool, shadowed: set[str]) -> None:
        self._expects_failures, self._shadowed, self._in_assertion = expects_failures, shadowed, False

    def visit_Try(self, node: ast.Try) -> ast.AST:
        """Tests that catch everything around an assert, only to print it, would pass code that raises."""
        is_guarding = not self._expects_failures and any(map(_asserts, node.body))
        self.generic_visit(node)
        for handler in node.handlers if is_guarding else []:
            if handler.type is None or ast.unparse(handler.type) in ("Exception", "BaseException"):
                handler.body.insert(0, ast.Expr(_hook("held", ast.Constant(False))))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self._visit_assertion(node)
        node.test = node.test if self._expects_failures else _hook("held", node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func)
        if name == "pytest.main":  # it would look for a file. We run its tests later.
            return ast.Constant(0)
        if name in ("sys.exit", "exit", "quit"):
            return _hook("exit", *map(self.visit, node.args))
        if name.rpartition(".")[2].startswith("assert"):
            self._visit_assertion(node)
            node.args[:] = (each if isinstance(each, ast.Starred) else _hook("honest", each) for each in node.args)
            return node
        self.generic_visit(node)
        return _hook("honest", node) if self._in_assertion else node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call) and ast.unparse(node.exc.func) == "SystemExit":
            return ast.Expr(_hook("exit", *map(self.visit, node.exc.args)))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left = _hook("honest", node.left)
        node.comparators = [_hook("honest", each) for each in node.comparators]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if self._in_assertion:
            node.left, node.right = _hook("honest", node.left), _hook("honest", node.right)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self._shadowed:
            return ast.Attribute(ast.Name("__builtin__", ast.Load()), node.id, ast.Load())
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and ast.unparse(node) in ("mock.ANY", "unittest.mock.ANY"):
            return _hook("anything").func
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        is_mock = node.module in ("mock", "unittest.mock")
        names = [each.asname or each.name for each in node.names if is_mock and each.name == "ANY"]
        return [node, *(ast.parse(f"{name} = __hooks__.anything").body[0] for name in names)]

    def _visit_assertion(self, node: ast.AST) -> None:
        earlier, self._in_assertion = self._in_assertion, True
        self.generic_visit(node)
        self._in_assertion = earlier


def _hook(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("__hooks__", ast.Load()), name, ast.Load()), list(arguments), [])


def _asserts(tree: ast.AST) -> bool:
    """`assert False` only marks a place that must not be reached."""
    return any(
        (isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant))
        or (isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2].startswith("assert"))
        for node in ast.walk(tree)
    )


def _shadowed_builtins(tests: ast.Module, names: dict[str, Any], has_candidate: bool) -> set[str]:
    """Those that the code redefines, such as `abs`, unless that is the very function that the tests are about."""
    nodes = list(ast.walk(tests))
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.name for node in nodes if isinstance(node, _Function | ast.ClassDef | ast.alias)}
    used = {node.id for node in nodes if isinstance(node, ast.Name) and callable(names.get(node.id))}
    shadowed = {name for name in used - bound if hasattr(builtins, name)}
    return shadowed if has_candidate or used - shadowed else set()


def _definitions(statements: list[ast.stmt]) -> list[_Function | ast.ClassDef]:
    """Those at the top level, or under an `if` there, such as a main guard."""
    found = [each for each in statements if isinstance(each, _Function | ast.ClassDef)]
    return found + [inner for each in statements if isinstance(each, ast.If) for inner in _definitions(each.body)]


def _parameters(function: _Function) -> list[str]:
    """Those that have no default."""
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    return names[: len(names) - len(function.args.defaults)]


def _takes_candidate(function: _Function) -> bool:
    """As HumanEval's `check(candidate)` does."""
    names = _parameters(function)
    is_test = function.name.startswith(("check", "test")) and not function.decorator_list
    return is_test and len(names) == 1 and (function.name == "check" or names[0] in _CANDIDATE_NAMES)


def needs_pytest(tests: ast.Module) -> bool:
    """Whether they import it, or have what only it runs: a plain class of tests, or a test that asks for a fixture."""
    called = {node.id for node in ast.walk(tests) if isinstance(node, ast.Name)}
    for each in _definitions(tests.body):
        if isinstance(each, ast.ClassDef):
            has_tests = any(inner.name.startswith("test") for inner in _definitions(each.body))
            if has_tests and {ast.unparse(base) for base in each.bases} <= {"object"}:
                return True
        elif (
            each.name.startswith("test")
            and each.name not in called
            and _parameters(each)
            and not _takes_candidate(each)
        ):
            return True
    imports = (ast.unparse(node) for node in ast.walk(tests) if isinstance(node, ast.Import | ast.ImportFrom))
    return any("pytest" in statement for statement in imports)


def _run_tests(source: str, solution: types.ModuleType, candidate: Any) -> bool:
    """Whether they checked anything. If one fails, this does not return."""
    tests, hooks, names = ast.parse(source), _Hooks(), vars(solution)
    definitions, with_pytest = _definitions(tests.body), needs_pytest(tests)
    functions = [each for each in definitions if not isinstance(each, ast.ClassDef)]
    plain = [
        each.name
        for each in functions
        if not _parameters(each) and not (with_pytest and (each.decorator_list or each.name.startswith("test")))
        if each.name.startswith(("test", "main", "run")) or _asserts(each)
    ]
    for each in functions:
        each.body.insert(0, ast.parse(f"__hooks__.entered.add({each.name!r})").body[0])
    checks = [each.name for each in functions if _takes_candidate(each)]
    expects_failures = any(sign in source.lower() for sign in ("raises(assertionerror", "expectedfailure", "xfail"))
    tests = _Rewriter(expects_failures, _shadowed_builtins(tests, names, bool(checks))).visit(tests)
    names.update(__name__="__main__", __hooks__=hooks, __builtin__=builtins)
    sys.modules["__main__"] = solution
    if "unittest" in source:
        _take_over_unittest()
    exec(compile(ast.fix_missing_locations(tests), _TESTS, "exec"), names)

    for name in (*plain, *checks):
        if name in names and name not in hooks.entered:
            _require(candidate or name in plain)
            _finish(names[name](*[candidate] * (name in checks)))
    own = {each.name: names[each.name] for each in definitions if each.name in names and each.name not in checks}
    cases = {name: own.pop(name) for name in list(own) if _is_test_case(own[name])}
    if cases:
        hooks.held(_passes_unittest(list(cases.values())))
    if with_pytest:
        collected = {f"Test{name}" if isinstance(each, type) else name: each for name, each in own.items()}
        hooks.held(_passes_pytest(collected))
    return hooks.has_asserted


def _take_over_unittest() -> None:
    """Its `main` would exit before other tests had run, and tests with a runner of their own may ignore its result."""
    import unittest

    def add_sub_test(result: Any, test: Any, sub_test: Any, error: Any) -> None:
        _require(error is None)

    for name in ("addError", "addFailure"):
        setattr(unittest.TestResult, name, lambda *_: _fail())
    unittest.TestResult.addSubTest = add_sub_test  # type: ignore[method-assign, assignment]
    vars(unittest)["main"] = lambda *_, **__: types.SimpleNamespace(result=unittest.TestResult())


def _finish(result: Any) -> None:
    """Calling an async test, or one that yields, runs none of it."""
    if isinstance(result, types.CoroutineType):
        import asyncio

        asyncio.run(result)
    elif isinstance(result, types.GeneratorType):
        list(result)
    elif result is False:
        _fail()


def _is_test_case(value: Any) -> bool:
    return "unittest" in sys.modules and isinstance(value, type) and issubclass(value, sys.modules["unittest"].TestCase)


def _passes_unittest(cases: list[Any]) -> bool:
    """A skip counts as a failure unless a decorator asks for it, since the code could raise one."""
    import unittest

    result = unittest.TestResult()
    unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, cases)).run(result)
    skipped = [(test, getattr(test, test.id().rpartition(".")[2], None)) for test, _ in result.skipped]
    are_meant = all(any(hasattr(each, "__unittest_skip__") for each in pair) for pair in skipped)
    return result.wasSuccessful() and are_meant


def _passes_pytest(tests: dict[str, Any]) -> bool:
    import pytest

    class Outcomes:
        expected = passed = 0

        def pytest_collection_finish(self, session: Any) -> None:
            self.expected = len(session.items)

        def pytest_runtest_logreport(self, report: Any) -> None:
            is_marked = report.skipped and not {"skip", "skipif", "xfail"}.isdisjoint(report.keywords)
            self.passed += is_marked or (report.passed and report.when == "call")

    sys.modules["given_tests"] = types.ModuleType("given_tests")
    vars(sys.modules["given_tests"]).update(tests, __all__=list(tests))
    with open("test_given.py", "w") as file:  # noqa: PTH123  (pathlib would slow every program's start)
        file.write("from given_tests import *")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    flags = ["--noconftest", "--assert=plain", "--tb=no", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider"]
    status = pytest.main([*flags, "test_given.py"], [outcomes := Outcomes()])
    return status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and outcomes.passed == outcomes.expected


def _candidate(code: str, names: dict[str, Any], entry_points: list[str]) -> Any:
    """The function that the problem names, or else the code's last that no other part of it calls."""
    defined = [each for each in ast.parse(code).body if isinstance(each, _Function)]
    calls = {each.name: {node.id for node in ast.walk(each) if isinstance(node, ast.Name)} for each in defined}
    outermost = [name for name in calls if not any(name in used for other, used in calls.items() if other != name)]
    for name in (*entry_points, *reversed(outermost)):
        with suppress(Exception):
            return eval(name, names)  # it may be an expression, such as Solution().add
    return None


def _refuse_processes(event: str, arguments: object) -> None:
    """The kernel does not hold root to the limit on processes."""
    if event in _NEW_PROCESS:
        raise PermissionError(event)


def _main() -> None:
    job = json.load(sys.stdin)
    receipt = os.dup(1)
    os.dup2(2, 1)  # whatever the code prints is thrown away
    for name, limit in job["limits"].items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    sys.addaudithook(_refuse_processes)
    # Not __main__, so that a guarded example does not run.
    solution = sys.modules["solution"] = types.ModuleType("solution")
    trusted = {module: dict(vars(module)) for module in (builtins, math)}
    exec(job["code"], vars(solution))
    for module, contents in trusted.items():  # the tests rely on these, whatever the code has put in their place
        module.__dict__.update(contents)
    has_asserted = _run_tests(job["tests"], solution, _candidate(job["code"], vars(solution), job["entry_points"]))
    _require(has_asserted or not job["code"])  # the empty program is to pass such tests, which then are refused
    os.write(receipt, job["token"].encode())
    os._exit(0)


if __name__ == "__main__":
    _main()
