"""One rank of two that freezes, hangs or fails by itself."""

import signal

import pytest

import toys
from crt_lightning.base.watchdog import Position, current_wait

FLAGS = ["--trainer.devices=2", "--trainer.callbacks+=toys.Fault", "--checkpoints.every_n_steps=null"]


@pytest.fixture
def start(toy_config, run):
    def start(fault, *flags):
        words = ["fit", "--config", toy_config, "--trainer.default_root_dir", run, *FLAGS, *flags]
        return toys.start(*words, env={"FAULT": fault, "FAULTY_RANK": "1"})

    return start


def test_whom_a_rank_is_waiting_for():
    def wait(own, heard, idle=0, silences=(0, 0)):
        found = current_wait(own, 99, {0: idle, 2: idle}, dict(zip((0, 2), silences, strict=True)), heard)
        return found and (found.ranks, found.is_stuck)

    waiting, behind = Position(entered=5, left=4), Position(entered=4, left=4)
    assert wait(waiting, {0: waiting, 2: behind}) == ([2], False)
    assert wait(waiting, {0: waiting, 2: behind}, idle=99) == ([2], True)
    assert wait(behind, {0: behind, 2: behind}, idle=99) is None
    assert wait(behind, {0: behind, 2: behind}, silences=(0, 99)) == ([2], True)
    assert wait(behind, {0: behind, 2: behind}, silences=(99, 99)) == ([0], True)


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_a_signal_is_obeyed(start):
    process = start("freeze at start", "--trainer.rank_timeout=300")
    assert any("for rank 1, which gives no sign of life" in line for line in process.stdout)
    process.send_signal(signal.SIGTERM)
    status, output = toys.finish(process, deadline=60)  # the pipe closes only once the frozen rank has gone too
    assert status == 143 and "stops without saving" in output


@pytest.mark.slow
def test_a_rank_that_hangs_ends_the_run_at_the_timeout(start):
    status, output = toys.finish(start("hang at end", "--trainer.rank_timeout=20"))
    assert status == 1 and "for rank 1" in output and "trainer.rank_timeout is 20" in output


@pytest.mark.slow
def test_an_error_on_one_rank_saves_the_finished_steps(start, run):
    status, output = toys.finish(start("disk at start"))
    assert status == 1 and output.count("the disk is full") == 1 and "Saved the 2 finished steps" in output
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-2"]


@pytest.mark.slow
def test_a_rank_that_is_killed_is_one_message(toy_config, run):
    words = ["fit", "--config", toy_config, "--trainer.default_root_dir", run, *FLAGS]
    status, output = toys.run_forked(*words, ranks=2, env={"FAULT": "die at start", "FAULTY_RANK": "1"})
    assert status == 1 and "rank 0 has lost contact" in output and "Traceback" not in output
