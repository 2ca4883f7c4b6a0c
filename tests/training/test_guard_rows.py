"""The guard measures only on rows that are never trained on, whenever rows are seen twice."""

import json

import pytest
import torch
import yaml

import toys

SPY = f"--trainer.callbacks+={json.dumps(toys.entry('toys.Spy'))}"
GUARDED = [
    "--config=methods/crt_steady",
    "--data.guard_fraction=auto",
    "--data.batch_size=4",
    "--model.reference_steps=4",
]


def test_a_conversation_stays_whole_and_counts_once():
    def turn(number, depth):
        said = [{"role": role, "content": f"{number} {at}"} for at in range(depth) for role in ("user", "assistant")]
        return {"messages": said[:-1], "answer": "1"}

    data = toys.loaded(train_files=[turn(number, depth) for number in range(20) for depth in (1, 2, 3)])
    data.keep_for_guard(0.5)
    batches = data.guard_batches()
    guarded = {batches.batch(step)[0].question.split()[0] for step in range(len(batches))}
    trained = {problem.question.split()[0] for (problem,) in toys.epoch(data)}
    assert len(guarded) == len(trained) == 10 and not guarded & trained
    assert (len(data.guard_rows), data.guard_rows.independent) == (30, 10)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--model.staleness=1", "--model.grader=toys.Vote"]], ids=["gold", "stale vote"])
def test_the_guards_rows_are_never_trained_on_and_a_resume_is_exact(flags, fit, run, tmp_path):
    output = fit(*GUARDED, *flags, SPY, into=(whole := tmp_path / "whole"))
    trained = {problem.id for batch in toys.Spy.batches for problem in batch.problems}
    guarded = {problem.id for batch in toys.Spy.batches for problem in batch.unseen.problems}
    assert trained and guarded and not trained & guarded and "50% of the rows kept for the guard" in output
    rows = toys.metrics(whole)
    measure = "agreement" if flags else "accuracy"
    assert rows[0]["steady/gap"] == pytest.approx(
        rows[0][f"guard_reference/{measure}"] - rows[0][f"guard_policy/{measure}"]
    )
    assert sum(row.get("standard/responses", 0) for row in rows) == (17 * 3 if flags else 0)
    assert ("policy/staleness" in rows[2]) == bool(flags)
    fit(*GUARDED, *flags, SPY, f"--ckpt_path={whole / 'checkpoints/step-3'}")
    assert [row["steady/price"] for row in toys.metrics(run)] == [row["steady/price"] for row in rows[3:]]
    torch.testing.assert_close(toys.weights(run), toys.weights(whole), rtol=0, atol=0)
    changed = [*GUARDED, *flags, SPY, "--data.guard_fraction=0.3", "--ckpt_path=last"]
    assert "must keep the rows that it did" in fit(*changed, status=1)


@pytest.mark.slow
def test_two_ranks_plan_and_guard_as_one_does(fit, toy_config, run, tmp_path):
    flags = [*GUARDED, "--model.optimizer.lr=auto", "--model.group_size=auto"]
    fit(*flags, into=tmp_path / "one")
    two = [f"--config={toy_config}", *flags, "--trainer.devices=2", f"--trainer.default_root_dir={run}"]
    status, output = toys.run_forked("fit", *two, ranks=2)
    assert status == 0, output
    assert toys.metrics(run)[1]["steady/gap"] == toys.metrics(tmp_path / "one")[1]["steady/gap"]


@pytest.mark.slow
def test_a_run_of_one_pass_keeps_none_and_cannot_be_extended_past_it_unawares(fit, run):
    fit(*GUARDED, "--trainer.max_steps=1")
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["guard_fraction"] is None
    assert "guard_policy/length" not in toys.metrics(run)[0]
    longer = [*GUARDED, "--trainer.max_steps=5", "--ckpt_path=last"]
    assert "after step 4 this run would meet its rows again" in fit(*longer, status=1)
    assert "so it can miss a loss" in fit(*longer, "--data.guard_fraction=0")
