"""crt_exits in whole runs: on a toy for the wiring, and on the race for what it learns."""

import json
import random
import re
from itertools import pairwise

import pytest
import torch

import toys
from crt_lightning import from_config
from crt_lightning.callbacks import AccuracyGuard, EarlyExits
from crt_lightning.cli import main
from crt_lightning.exits.thought import Thought
from crt_lightning.testbed import race
from toys import Spy

pytestmark = pytest.mark.slow
EXITS = toys.entry("EarlyExits", batches=3, reading_steps=2, learning_steps=3, passes=3, lr=1e-3)
METHOD = [EXITS, toys.entry("AccuracyGuard"), toys.entry("Rehearsal"), toys.entry("Plateau")]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Two steps of reading, three of learning and one of GRPO."""
    folder = toys.save_thinker(tmp_path_factory.mktemp("thinker"))
    sizes = ["--data.guard_fraction=0.5", "--data.batch_size=4", "--model.sampling.max_tokens=32"]
    return [f"--model.name={folder}", toys.callbacks(*METHOD), *sizes, "--model.reference_cache=false"]


@pytest.fixture(scope="module")
def whole(flags, toy_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exits")
    assert main(["fit", f"--config={toy_config}", *flags, f"--trainer.default_root_dir={folder}"]) == 0
    return folder


def test_each_phase_draws_and_learns_in_its_own_way(whole):
    rows = toys.metrics(whole)
    assert [row["policy/responses"] for row in rows] == [16, 8, 4, 4, 4, 16]
    assert [row.get("exits/thoughts") for row in rows] == [16, 24, None, None, None, None]
    assert [row["train/lr"] for row in rows[:5]] == pytest.approx([0, 1e-3, 8.535534e-4, 5e-4, 1.464466e-4])
    assert ["reference/length" in row for row in rows] == [False] * 5 + [True]
    assert rows[1]["exits/replayed_length"] == 1 != rows[2]["exits/replayed_length"]


def test_the_number_of_reading_steps_does_not_change_which_problems_are_read(flags, fit, tmp_path):
    def read_in(steps):
        exits = toys.entry("EarlyExits", batches=3, reading_steps=steps, learning_steps=3, passes=1)
        own = toys.callbacks(exits, toys.entry("AccuracyGuard")), "--trainer.callbacks+=toys.Spy"
        fit(*flags, *own, "--data.batch_size=2", "--trainer.max_steps=auto", into=tmp_path / str(steps))
        asked = [[each.id for each in batch.problems] for batch in Spy.batches[-3 - min(steps, 3) :]]
        return sorted(key for batch in asked[:-3] for key in batch), asked[-3:]

    read, checked = read_in(1)
    assert len(set(read)) == 12 and len({key for batch in checked for key in batch} & set(read)) == 6
    assert read_in(2) == read_in(5) == (read, checked)


@pytest.mark.parametrize("step", [1, 2, 3, 5])
def test_it_resumes_exactly_while_reading_while_learning_and_before_grpo(step, whole, flags, fit, run):
    fit(*flags, f"--ckpt_path={whole}/checkpoints/step-{step}")
    assert toys.metrics(run) == toys.metrics(whole)[step:]
    torch.testing.assert_close(toys.weights(run), toys.weights(whole), rtol=0, atol=0)


def test_a_run_on_a_sample_of_many_rows_can_go_on_with_grpo(flags, fit, run, tmp_path):
    rows = ({"question": f"add {number}", "answer": "1"} for number in range(4100))
    own = *flags, "--data.guard_fraction=auto", f"--data.train_files={toys.write_rows(tmp_path / 'many.jsonl', rows)}"
    assert "Taking 4,000 of the 4,100" in fit(*own, "--trainer.max_steps=auto")
    assert "Taking 4,000 of the 4,100" in fit(*own, "--trainer.max_steps=6", "--ckpt_path=last")
    assert "reference/length" in toys.metrics(run)[5]


def test_two_ranks_give_the_run_of_one(whole, flags, toy_config, run):
    own = [f"--trainer.default_root_dir={run}", "--trainer.devices=2"]
    status, output = toys.run_forked("fit", f"--config={toy_config}", *flags, *own, ranks=2)
    assert status == 0, output
    torch.testing.assert_close(toys.weights(run), toys.weights(whole), rtol=0, atol=1e-3)


def test_it_trains_adapters_by_the_originals_vote_with_a_price_for_each_slice(flags, fit, run):
    vote = {"class_path": "ReferenceVote", "init_args": {"votes": 1, "grader": {"class_path": "MathGrader"}}}
    vote["init_args"]["grader"]["init_args"] = {"answer_format": "last_number", "allow_unclosed_reasoning": True}
    guard = "--trainer.callbacks.AccuracyGuard.guard_by=source"
    fit(*flags, "--model.lora.rank=2", f"--model.grader={json.dumps(vote)}", guard, "--trainer.max_steps=auto")
    rows = toys.metrics(run)
    assert len(rows) == 5 and rows[-1]["train/drift"] > 0 and "steady/slices/train.jsonl/price" in rows[-1]


def test_adapters_on_the_top_block_train_alike_on_two_ranks_and_across_a_resume(flags, fit, run, toy_config, tmp_path):
    """Each of the three has kept the frozen block's output for other thoughts."""
    top = [*flags, "--model.lora.rank=2", "--model.lora.top_blocks=1", "--trainer.max_steps=5"]
    fit(*top, "--model.update.activation_checkpointing=true")
    expected = toys.weights(run, 5)
    assert toys.metrics(run)[-1]["exits/replayed_length"] != 1
    fit(*top, f"--ckpt_path={run}/checkpoints/step-3", f"--trainer.default_root_dir={tmp_path / 'resumed'}")
    own = [f"--trainer.default_root_dir={tmp_path / 'ranks'}", "--trainer.devices=2"]
    status, output = toys.run_forked("fit", f"--config={toy_config}", *top, *own, ranks=2)
    assert status == 0, output
    for name in ("resumed", "ranks"):
        torch.testing.assert_close(toys.weights(tmp_path / name, 5), expected, rtol=0, atol=1e-4)


def test_it_names_the_decoding_at_which_it_samples(flags, fit, tmp_path):
    own = [*flags, "--model.serving.top_p=0.9", "--model.sampling.temperature=1", "--model.serving.temperature=1"]
    assert "sampling at temperature 1 and top-p 0.9. To watch" in fit(*own, "--trainer.max_steps=5")
    assert "sampling at temperature 1 and top-p 1. The promise" in fit(*own, into=tmp_path / "with-grpo")


def test_the_long_steps_of_reading_give_no_estimate_of_the_time_left(flags, fit):
    lines = re.findall(r"(?m)^step \d/6 .*", fit(*flags, "--progress.every_n_steps=1"))
    assert [line.endswith(" left") for line in lines] == [False, False, True, True, True, False]


def test_what_it_cannot_do_is_refused_before_training(flags, fit, run, command, toy_config):
    assert "no token of its own" in fit(*flags[1:], status=1)
    assert "needs rows of its own" in fit(*flags, "--data.guard_fraction=0", status=1)
    assert "takes 5 steps, and the whole run has only 4" in fit(*flags, "--trainer.max_steps=4", status=1)
    assert not (run / "checkpoints").exists()


def test_it_refuses_to_learn_from_responses_that_the_cap_mostly_cuts_off(flags, fit, run):
    output = fit(*flags, "--model.sampling.max_tokens=2", status=1)
    assert "the cap cuts off" in output and "Raise model.sampling.max_tokens" in output
    assert not (run / "exports").exists()


def test_on_the_race_it_stops_where_the_lead_is_safe(monkeypatch, run):
    monkeypatch.setenv("XDG_CACHE_HOME", str(toys.TESTS.parent / ".pytest_cache" / "testbed"))
    generator, exits = random.Random(0), EarlyExits(batches=3, learning_steps=6)
    rows = [race.RACE.draw(generator, "train") for _ in range(900)]
    trainer, model, data = from_config(
        *("tiny", "race", "methods/crt_exits"),
        model={"val_samples": 1},
        data={"train_files": rows[:400], "val_files": rows[400:], "batch_size": 64},
        trainer={"default_root_dir": run, "callbacks": [exits, AccuracyGuard(), Spy()]},
    )
    trainer.fit(model, data)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["change"]["length"] < -0.2 and summary["change"]["accuracy"] > -0.03

    thoughts = [Thought.from_stored(each) for each in exits.state_dict()["thoughts"]]
    trained_on = {each.problem_id for each in thoughts if not each.is_for_guard}
    assert len(trained_on) == 192 and not trained_on & {each.id for batch in Spy.batches[2:] for each in batch.problems}
    # The base closes most of these by chance. Each must have gone on to the last move, and bet on the lead so far.
    golds, words = (
        {each.id: each.gold for batch in Spy.batches for each in batch.problems},
        trainer.job.source.tokenizer,
    )
    whole = [each for each in thoughts if each.response_length == 39]
    assert len(whole) > 0.95 * len(thoughts)
    uneven = [each for each in whole if any(after - before != 4 for before, after in pairwise(each.boundaries))]
    print(*(words.decode(each.token_ids) for each in uneven), sep="\n")
    assert len(uneven) <= 0.01 * len(whole)  # a sampled trace may have a slip
    agreed = [
        (int(words.decode(each.token_ids[place - 1]).strip("()")) > 0) == (golds[each.problem_id] == str(int(right)))
        for each in whole
        for place, right in zip(each.boundaries, each.correct, strict=False)
    ]
    assert sum(agreed) > 0.99 * len(agreed)
