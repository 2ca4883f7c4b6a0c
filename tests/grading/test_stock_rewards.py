"""Functions with the signatures, results and habits of TRL's and verl's own, through `Verifier`."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from crt_lightning import CRTError
from crt_lightning.grading import Attempt, Verdict, Verifier

RIGHT, WRONG = Verdict.CORRECT, Verdict.WRONG
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def predicts(predict_str, ground_truth, use_boxed=True):
    return float(predict_str == ground_truth)


def gives_reasons(model_output, ground_truth):
    return model_output == ground_truth, True, model_output


def has_settings(solution_str, ground_truth, method="strict", score=1.0):
    return {"score": score if (solution_str, method) == (ground_truth, "strict") else -1.0, "pred": solution_str}


def runs_tests(completion, test_cases, continuous=False):
    return completion == test_cases, []


def batched(data_sources, solution_strs, ground_truths, extra_infos):
    assert (data_sources, extra_infos) == (["quiz"], [{}])
    return [text == gold for text, gold in zip(solution_strs, ground_truths, strict=True)]


def any_two_names(said, wanted, /):
    return said.startswith(wanted) and wanted == "yes"


def gold_comes_first(y_true, y_pred):
    return y_pred.startswith("yes") and y_true == "yes"


def lists_a_target(completions, target, **rest):
    return [turns[0]["content"] == gold for turns, gold in zip(completions, target, strict=True)]


def any_four_names(origin, said, wanted, more=None):
    return (origin, said, wanted) == ("quiz", "yes", "yes")


def solution_is_the_response(solution, ground_truth):
    return solution == ground_truth


def logs(completions, log_metric, **rest):
    log_metric("calls", 1.0)
    rest["log_extra"]("seen", completions)
    return [rest["trainer_state"].global_step + (turns[0]["content"] == "yes") for turns in completions]


class _LengthLimit:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, completion_ids, **rest):
        return [float(len(ids) >= self.limit) for ids in completion_ids]


def get_length_limit(limit=3):
    return _LengthLimit(limit)


made_by_a_factory = get_length_limit()


def prompts_only(prompts, **rest):
    return [prompts[0][0]["content"] == "Well?" and rest["completions"][0][0]["content"] == "yes"]


def sets_an_alarm(solution_str, ground_truth):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        time.sleep(600)
    except KeyboardInterrupt:
        return solution_str == ground_truth


def terminates_a_fork(solution_str, ground_truth):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    child.join(0.5)
    child.terminate()
    child.join()
    return solution_str == ground_truth


@cache
def _start_helper():
    subprocess.run(["sleep", "2"], check=True)


def starts_a_helper(solution_str, ground_truth):
    _start_helper()
    return solution_str == ground_truth


def always_waits_for_a_helper(response):
    subprocess.run(["sleep", "2"], check=True)
    return True


def leaves_a_helper(response):
    """The helper is an orphan, in a session of its own."""
    ending, file = response.split(" ", 1)
    subprocess.run(["sh", "-c", 'sleep 600 & echo $! > "$0"', file], start_new_session=True, env={"PATH": os.defpath})
    if ending == "crash":
        os._exit(1)
    time.sleep(600 * (ending == "hang"))
    return True


def verdicts(function, responses=("yes", "no"), columns=None, **settings):
    attempts = [Attempt("yes", text, "", "Well?", "quiz", columns or {}, list(text.encode())) for text in responses]
    with closing(
        Verifier(f"{__file__}:{function.__name__ if callable(function) else function}", workers=1, **settings)
    ) as grader:
        return grader.grade(attempts)


@pytest.mark.parametrize(
    "function",
    [
        predicts,
        gives_reasons,
        has_settings,
        runs_tests,
        batched,
        any_two_names,
        any_four_names,
        gold_comes_first,
        lists_a_target,
        solution_is_the_response,
        logs,
        "made_by_a_factory",
        prompts_only,
        sets_an_alarm,
        terminates_a_fork,
    ],
)
def test_a_stock_function_works_unchanged(function):
    assert verdicts(function) == [RIGHT, WRONG]


@pytest.mark.parametrize("function", [gives_reasons, has_settings])
def test_a_column_replaces_neither_the_response_nor_a_setting(function):
    assert verdicts(function, columns={"model_output": "yes", "score": 0.2, "method": "poll"}) == [RIGHT, WRONG]


def test_naming_a_factory_says_what_to_do():
    with pytest.raises(CRTError, match="makes a reward function"):
        verdicts(get_length_limit)


@pytest.mark.slow
@linux_only
def test_the_start_of_a_helper_process_is_not_timed():
    assert verdicts(starts_a_helper, timeout=1) == [RIGHT, WRONG]
    assert verdicts(always_waits_for_a_helper, timeout=1) == [Verdict.TIMEOUT] * 2


@linux_only
@pytest.mark.parametrize("ending", ["return", "hang", "crash"])
def test_helper_processes_end_with_their_worker(ending, tmp_path, monkeypatch):
    monkeypatch.setattr("crt_lightning.grading.workers.pool._HELPER_START_TIMEOUT", 0)
    verdicts(leaves_a_helper, [f"{ending} {tmp_path / 'pid'}"], timeout=2)
    assert not Path(f"/proc/{int((tmp_path / 'pid').read_text())}").exists()
