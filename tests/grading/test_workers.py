"""Time-outs, signals, threads and the lives of the worker processes."""

import copy
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from crt_lightning import CRTError
from crt_lightning.grading import Attempt, MathGrader, Verdict
from crt_lightning.grading.workers.pool import Failure, WorkerPool

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NEEDS_ALGEBRA = Attempt(r"2\sqrt{2}", r"\boxed{\sqrt{8}}")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux process controls")


@pytest.fixture
def pool():
    with closing(WorkerPool("os", workers=1, timeout=60)) as pool:
        yield pool


def _worker_pid(pool):
    return pool.map("os:getpid", [()])[0]


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _start_script(tmp_path, source):
    script = tmp_path / "script.py"
    script.write_text(source)
    return subprocess.Popen(
        [sys.executable, "-u", script],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_more_slow_answers_than_workers_all_end_and_the_next_is_graded():
    slow = [Attempt("1", rf"\boxed{{9^{{9^{{9^{n}}}}}}}") for n in (7, 8, 9)]
    with closing(MathGrader(workers=2, timeout=5)) as grader:
        assert grader.grade([*slow, NEEDS_ALGEBRA]) == [Verdict.TIMEOUT] * 3 + [Verdict.CORRECT]


@pytest.mark.parametrize("answer_format", ["boxed", "last_number"])
def test_oversized_answers_are_settled_without_a_worker(monkeypatch, answer_format):
    monkeypatch.delattr(subprocess, "Popen")
    answers = ["9" * 100_000, "1" + ",000" * 50_000, "(" * 400 + "1" + ")" * 400, "{" * 50_000 + "}" * 50_000]
    answers += [r"\boxed{" * 50_000, " " * 100_000 + "2", r"\pm1," * 190, "1e999"]
    responses = [rf"\boxed{{{answer}}}" for answer in answers] + answers[:2]
    verdicts = MathGrader(answer_format).grade([Attempt("7", response) for response in responses])
    assert set(verdicts) <= {Verdict.WRONG, Verdict.NO_ANSWER}


def test_other_threads_get_the_verdicts_of_the_main_thread():
    attempts = [NEEDS_ALGEBRA, Attempt("x+1", r"\boxed{x+2}"), Attempt("3", r"\boxed{3.0}")]
    with closing(MathGrader(workers=1, timeout=60)) as grader:
        with ThreadPoolExecutor(3) as threads:
            from_threads = list(threads.map(grader.grade, [attempts] * 3))
        assert from_threads == [grader.grade(attempts)] * 3
    assert from_threads[0] == [Verdict.CORRECT, Verdict.WRONG, Verdict.CORRECT]


def test_a_pair_is_graded_once_and_a_failure_is_reported(monkeypatch):
    sent = []
    monkeypatch.setattr(WorkerPool, "map", lambda _, __, calls: sent.extend(calls) or [Failure.ERROR] * len(calls))
    assert MathGrader().grade([NEEDS_ALGEBRA] * 3) == [Verdict.ERROR] * 3
    assert len(sent) == 1


@pytest.mark.parametrize(
    "settings", [{"answer_format": "first"}, {"timeout": 0}, {"timeout": float("nan")}, {"workers": 0}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(CRTError, match=next(iter(settings))):
        MathGrader(**settings)


def test_neither_side_loads_more_than_it_needs(tmp_path):
    source = r"""
import sys
from crt_lightning.grading import Attempt, MathGrader
print("script ran")
grader = MathGrader(workers=1, timeout=60)
print(*grader.grade([Attempt("2x", r"\boxed{x+x}")]), {"torch", "sympy"} & set(sys.modules))
print(grader._pool.map("builtins:eval", [("'torch' in __import__('sys').modules",)]))
"""
    assert _start_script(tmp_path, source).communicate(timeout=120) == ("script ran\ncorrect set()\n[False]\n", "")


def test_errors_and_crashes_cost_one_call(pool):
    assert pool.map("builtins:int", [("one",), ("2",)]) == [Failure.ERROR, 2]
    assert pool.map("os:_exit", [(1,)]) == [Failure.ERROR]
    assert pool.map("builtins:int", [("2",)]) == [2]


@linux_only
def test_memory_is_capped(pool):
    assert pool.map("builtins:eval", [(f"len(bytes({size}))",) for size in (3 << 30, 8)]) == [Failure.ERROR, 8]


def test_start_up_is_not_timed(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text("import time; time.sleep(1.5)")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(WorkerPool("slow_import", workers=1, timeout=1)) as pool:
        assert pool.map("builtins:abs", [(-1,)]) == [1]


def test_a_worker_that_cannot_start_says_why():
    with closing(WorkerPool("no_such_module", 1, 60)) as pool, pytest.raises(CRTError, match="No module named"):
        pool.map("builtins:abs", [(1,)])


@linux_only
def test_close_ends_the_workers_and_the_pool_can_be_used_again(pool):
    pid = _worker_pid(pool)
    with closing(copy.deepcopy(pool)) as twin:
        assert _worker_pid(twin) != pid
    pool.close()
    assert not _is_running(pid)
    assert _is_running(_worker_pid(pool))


def test_a_worker_outlives_signals_and_the_thread_that_first_called(pool):
    with ThreadPoolExecutor(1) as thread:
        pid = thread.submit(_worker_pid, pool).result()
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    assert _worker_pid(pool) == pid


def test_signals_to_the_process_group_leave_workers_alive_and_quiet(tmp_path):
    source = """
import os, signal
from crt_lightning.grading.workers.pool import WorkerPool
pool = WorkerPool("os", 1, 60)
before = pool.map("os:getpid", [()])
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
    os.killpg(os.getpid(), number)
print(pool.map("os:getpid", [()]) == before)
"""
    assert _start_script(tmp_path, source).communicate(timeout=120) == ("True\n", "")


@linux_only
def test_a_busy_worker_and_its_helper_die_with_a_parent_that_is_killed(tmp_path):
    busy = tmp_path / "busy"
    source = f"""
from crt_lightning.grading.workers.pool import WorkerPool
pool = WorkerPool("os", 1, 600)
print(*pool.map("os:getpid", [()]))
print(*pool.map("builtins:eval", [("__import__('subprocess').Popen(['sleep', '600'], start_new_session=True).pid",)]))
pool.map("builtins:exec", [("open({str(busy)!r}, 'w'); 9**9**9",)])
"""
    with _start_script(tmp_path, source) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        _wait_until(busy.exists)
        parent.kill()
    _wait_until(lambda: not any(map(_is_running, pids)))


def test_a_forked_process_starts_workers_of_its_own(tmp_path):
    source = """
import os, warnings
from crt_lightning.grading.workers.pool import WorkerPool
warnings.simplefilter("ignore", DeprecationWarning)
pool = WorkerPool("os", 1, 60)
before = pool.map("os:getpid", [()])
if os.fork() == 0:
    print(pool.map("os:getpid", [()]) != before)
    os._exit(0)
os.wait()
print(pool.map("os:getpid", [()]) == before)
"""
    assert _start_script(tmp_path, source).communicate(timeout=120) == ("True\nTrue\n", "")
