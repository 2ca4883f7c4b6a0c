"""A signal that fails, accuracy that collapses, and errors that end a run."""

import json
import os
import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import Callback

import toys
from crt_lightning import CRTError
from crt_lightning.base.errors import Outage
from crt_lightning.callbacks import AccuracyGuard, RectificationController, TokenPrice
from crt_lightning.callbacks.baselines import PrimalDual
from crt_lightning.callbacks.upkeep.collapse import Record
from crt_lightning.compare.promise import judge_promise, promise_in_words
from crt_lightning.core.measure import ACCURACY
from crt_lightning.grading import Attempt, BySource, ExactGrader, Grader, Verdict, Verifier
from crt_lightning.grading.outages import Grading, Patience
from crt_lightning.sampling import TorchSampler

LAST = "--ckpt_path=last"
VERIFIER = """
import os, time
def score(response, answer):
    if not os.path.exists({switch!r}):
        return float(response.strip().endswith(answer))
    kind = open({switch!r}).read()
    if kind == "timeout":
        time.sleep(60)
    return {{"nan": float("nan"), "none": None, "zero": 0.0}}[kind]
"""
KINDS = ["nan", "none", "zero", "timeout", "exception"]


@pytest.fixture
def switch(tmp_path, monkeypatch):
    """While this file exists, the verifier beside it fails in the way that it names."""
    (tmp_path / "verifier.py").write_text(VERIFIER.format(switch=str(path := tmp_path / "down")))
    monkeypatch.setenv("SWITCH", str(path))
    return path


def verifier(switch, **settings):
    return closing(Verifier(f"{switch.parent}/verifier.py:score", workers=1, **settings))


def verifier_flags(switch):
    entry = {"class_path": "Verifier", "init_args": {"function": f"{switch.parent}/verifier.py:score", "workers": 1}}
    return f"--model.grader={json.dumps(entry)}", f"--trainer.callbacks+={__name__}.BreakVerifier"


def sound_verdicts(grader, attempts, patience=None):
    return Grading(grader, patience or Patience(0)).verdicts(attempts)


class BreakVerifier(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == int(os.environ.get("BREAK_AFTER", 0)):
            Path(os.environ["SWITCH"]).write_text(os.environ["BREAK_AS"])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_outage_is_waited_out(kind, switch, monkeypatch, capsys):
    attempts, patience = [Attempt("1", "1"), Attempt("1", "2")], Patience(60)
    monkeypatch.setattr("crt_lightning.grading.outages._sleep_until", lambda moment: switch.unlink(missing_ok=True))
    with verifier(switch, timeout=1) as grader:
        before = sound_verdicts(grader, attempts, patience)
        switch.write_text(kind)
        assert sound_verdicts(grader, attempts, patience) == before == [Verdict.CORRECT, Verdict.WRONG]
    assert "Trying again for 60 seconds" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["nan", "none", "exception"])
def test_a_verifier_that_never_scores_is_an_outage_even_as_one_source_of_several(kind, switch):
    switch.write_text(kind)
    with verifier(switch) as grader:
        with pytest.raises(Outage, match="no score to 2 of 2"):
            sound_verdicts(grader, [Attempt("1", "1")] * 2)
        mixed, attempts = BySource({"a": grader, "*": ExactGrader()}), [Attempt("1", "1", source=s) for s in "ab" * 8]
        with pytest.raises(Outage, match="keeps on happening"):
            for _ in range(8):
                sound_verdicts(mixed, attempts)


def test_none_from_a_working_verifier_is_no_answer(tmp_path):
    (tmp_path / "v.py").write_text("def score(response): return True if response else None")
    with closing(Verifier(f"{tmp_path}/v.py:score", workers=1)) as grader:
        assert sound_verdicts(grader, [Attempt("", "yes")]) == [Verdict.CORRECT]
        assert sound_verdicts(grader, [Attempt("", "")] * 70) == [Verdict.NO_ANSWER] * 70


def test_an_outage_of_one_source_or_of_some_calls_is_seen(tmp_path):
    source = "import random\nrandom.seed(0)\ndef score(response, source):\n"
    source += "    return None if response == source or (response == 'flaky' and random.random() < 0.5) else True"
    (tmp_path / "v.py").write_text(source)
    with closing(Verifier(f"{tmp_path}/v.py:score", workers=1)) as grader:
        assert Verdict.NO_ANSWER not in sound_verdicts(grader, [Attempt("", "flaky")] * 32)
        grader.known["b"] = [(Attempt("", "b", source="b"), True)]
        with pytest.raises(Outage, match="it returned None"):
            sound_verdicts(grader, [Attempt("", "b", source=source) for source in "ab"])


def test_one_awkward_problem_is_no_outage_but_a_lasting_share_is():
    grading = Grading(
        type("Echo", (Grader,), {"grade": lambda _, some: [each.response for each in some]})(), Patience(0)
    )
    grading.verdicts([Attempt("1", Verdict.CORRECT)])
    grading.verdicts([Attempt("1", Verdict.ERROR)] * 16)
    with pytest.raises(Outage, match="15 of 16"):
        grading.verdicts([Attempt("1", Verdict.ERROR)] * 15 + [Attempt("1", Verdict.WRONG)])


@pytest.mark.parametrize("grade", [lambda some: [Verdict.TIMEOUT] * len(some), lambda some: 1 / 0])
def test_a_grader_of_the_users_own_is_watched_too(grade):
    grader = type("Own", (Grader,), {"grade": staticmethod(grade)})()
    with pytest.raises(CRTError, match=r"still fails after 0 seconds \(model.grader_patience\). Own"):
        sound_verdicts(grader, [Attempt("1", "1")])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nan", "zero"])
def test_a_lasting_outage_saves_and_stops_and_the_run_ends_as_an_unbroken_one(
    kind, switch, fit, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("BREAK_AS", kind)
    flags = [*verifier_flags(switch), "--checkpoints.every_n_steps=null", "--model.grader_patience=0.5"]
    fit(*flags, into=tmp_path / "whole")
    monkeypatch.setenv("BREAK_AFTER", "2")
    output = fit(*flags, status=1)
    assert "no longer scores" in output and "The last checkpoint is step-2" in output
    assert "no longer scores" in fit(*flags, LAST, status=1)
    switch.unlink()
    fit(*flags, LAST)
    toys.assert_same_run(run, tmp_path / "whole")


class DownAfterFour(TorchSampler):
    def sample(self, *arguments):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls > 4 and os.environ.get("FAULT") == "server":
            raise CRTError("no answer from the server")
        return super().sample(*arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "saved"), [("server", 4), ("memory", 2), ("disk", 2), ("disk at start", 2), ("disk at end", 2)]
)
def test_an_error_saves_the_finished_steps_exactly(fault, saved, fit, run, unbroken, monkeypatch):
    flags = ["--trainer.callbacks+=toys.Fault", "--checkpoints.every_n_steps=null"]
    flags.append(f"--model.reference_sampler={__name__}.DownAfterFour")
    monkeypatch.setenv("FAULT", fault)
    assert f"Saved the {saved} finished steps" in fit(*flags, status=1)
    monkeypatch.delenv("FAULT")
    assert f"Resuming after step {saved}" in fit(*flags, LAST)
    toys.assert_same_run(run, unbroken)


class FailsInSecondMiniBatch(Callback):
    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == 1 and not pl_module.is_consistent:
            raise CRTError("half way")


@pytest.mark.slow
def test_half_a_step_is_not_saved(fit, run):
    flags = ["--model.update.mini_batch_size=1", "--checkpoints.every_n_steps=null"]
    assert "half way" in fit(*flags, f"--trainer.callbacks+={__name__}.FailsInSecondMiniBatch", status=1)
    assert not (run / "checkpoints").exists()


def test_no_guard_rewards_brevity_where_neither_model_is_right():
    def batch():
        rollouts = toys.rollouts([[3, 9]], [[False, False]])
        rollouts._draw_reference = lambda: toys.rollouts([[5, 7]], [[False, False]])
        return rollouts

    price, guard = TokenPrice(), AccuracyGuard()
    data = toys.loaded(train_files=[{"question": "so", "answer": "1"}])
    guard.setup(SimpleNamespace(callbacks=[price], datamodule=data, job=toys.job()), None, "fit")
    controller = RectificationController(epsilon=0.1)
    for method in (controller, PrimalDual(), price):
        assert method.rewards(batch()).tolist() == [[0, 0]]
    assert controller.violations == [True]


def test_no_promise_is_kept_where_neither_model_is_ever_right():
    slices, solved = ["a", "b"] * 2000, np.array([True, False] * 2000)
    assert judge_promise(np.zeros(4000), 0, slices)["verdict"] == "kept"
    promise = judge_promise(np.zeros(4000), 0, slices, solved=solved)
    assert (promise["verdict"], promise["slices"]["a"]["verdict"]) == ("cannot tell", "kept")
    assert "shows nothing" in promise_in_words(promise, "", ACCURACY, "data.val_size")


class ScriptedAccuracy(Callback):
    """Both models are right until step $FALL_AT, from which the policy, or with $BOTH each, is always wrong."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        has_fallen = trainer.global_step + 1 >= int(os.environ["FALL_AT"])
        batch.correct = torch.full_like(batch.correct, not has_fallen)
        if "reference/accuracy" in batch.metrics:
            batch.metrics["reference/accuracy"] = float(not (has_fallen and os.environ["BOTH"]))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "both"), [("Distinct", ""), ("Distinct", "yes"), ("Brevity", "")])
def test_a_collapse_is_announced_and_the_last_good_checkpoint_kept(method, both, fit, run, monkeypatch):
    monkeypatch.setenv("FALL_AT", "5")  # so the update of step 4 did the harm
    monkeypatch.setenv("BOTH", both)
    flags = toys.callbacks(toys.entry(f"toys.{method}"), toys.entry(f"{__name__}.ScriptedAccuracy"))
    fit(flags, "--checkpoints.keep=1", "--trainer.max_steps=6")
    output = fit(flags, "--checkpoints.keep=1", "--trainer.max_steps=10", LAST)
    assert re.search(r"ACCURACY HAS COLLAPSED.*\n.*checkpoints/step-3", output)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-10", "step-3"]
    assert json.loads((run / "summary.json").read_text())["collapse"]["last_held"] == 3


def test_noise_is_no_collapse():
    draws = torch.rand(2000, 16, generator=torch.Generator().manual_seed(0)).lt(0.6).double().mean(1).tolist()
    records = (Record(0.6, 20, draws[start : start + 5]) for start in range(0, 2000, 5))
    assert sum(record.is_under(1, 3, 5, 16, 0) for record in records) <= 1
    assert Record(0.9, 20, [0.6] * 5).is_under(1, 3, 5, 16, 0) and not Record(0.9, 20, [0.6] * 5).is_under(
        1, 3, 5, 16, 0.25
    )
