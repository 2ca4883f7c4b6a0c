import json

import numpy as np
import pytest

from crt_lightning.compare.promise import (
    allowing_for_the_cap,
    harm_in_words,
    harmed_slices,
    judge_promise,
    promise_in_words,
)
from crt_lightning.core.measure import ACCURACY


def changes(problems, lost=0.0, gained=0.0):
    losses, gains = round(lost * problems), round(gained * problems)
    return np.repeat([-1.0, 1.0, 0.0], [losses, gains, problems - losses - gains])


@pytest.mark.parametrize(
    ("measured", "epsilon", "verdict"),
    [
        (changes(1000), 0, "kept"),
        (changes(50), 0, "cannot tell"),  # a loss on one problem in twenty could hide
        (changes(1), 0, "cannot tell"),
        (changes(0), 0, "cannot tell"),
        (changes(100, gained=0.2), 0, "kept"),
        (changes(1000, lost=0.05), 0, "broken"),
        (changes(1000, lost=0.05), 0.05, "cannot tell"),
        (changes(1000, lost=0.05), 0.1, "kept"),
        (changes(100_000, lost=0.005), 0, "broken"),  # small, but certain
    ],
)
def test_the_verdict(measured, epsilon, verdict):
    promise = judge_promise(measured, epsilon)
    said = "kept, to within 1 point" if verdict == "kept" else verdict
    assert promise["verdict"] == verdict and f": {said}." in promise_in_words(
        promise, "some decoding", ACCURACY, "data.val_size"
    )
    json.dumps(promise, allow_nan=False)


def test_a_gain_in_one_slice_does_not_excuse_a_loss_in_another():
    measured = np.concatenate([changes(500, gained=0.2), changes(500, lost=0.1)])
    assert judge_promise(measured, 0)["verdict"] == "kept"
    promise = judge_promise(measured, 0, ["easy"] * 500 + ["hard"] * 500)
    assert promise["verdict"] == "broken"
    assert {name: part["verdict"] for name, part in promise["slices"].items()} == {"easy": "kept", "hard": "broken"}


def test_a_guarded_slice_with_no_held_out_problem_cannot_be_vouched_for():
    promise = judge_promise(changes(1000), 0.02, ["easy"] * 1000, guarded=["easy", "hard"])
    words = promise_in_words(promise, "some decoding", ACCURACY, "data.val_size")
    assert promise["verdict"] == "cannot tell" and "'hard': cannot tell. It has no held-out problem." in words
    assert "'easy': kept, to within 1 point." in words and "at a margin of 2 points." in words


@pytest.mark.parametrize("problems", [40, 400, 4000])
@pytest.mark.parametrize(("change", "slices", "wrong"), [(-0.0101, 1, "kept"), (0.0, 1, "broken"), (0.0, 5, "broken")])
def test_a_wrong_verdict_comes_at_most_one_time_in_twenty(problems, change, slices, wrong):
    draw, names = np.random.default_rng(0), [str(n % slices) for n in range(problems)] if slices > 1 else []
    trials = draw.choice([-1, 1, 0], (400, problems), p=[0.03 - change, 0.03, 0.94 + change]).astype(float)
    assert sum(judge_promise(trial, 0, names)["verdict"] == wrong for trial in trials) <= 20


@pytest.mark.slow
def test_fit_ends_with_the_verdict_at_the_methods_epsilon(fit, run):
    output = fit("--trainer.callbacks.RectificationController.epsilon=0.9", "--trainer.max_steps=1")
    summary = json.loads((run / "summary.json").read_text())
    promise = summary["promise"]
    assert (promise["verdict"], promise["epsilon"], promise["problems"]) == ("kept", 0.9, 10)
    assert promise["change"] == pytest.approx(summary["change"]["accuracy"])
    assert "to lose at most 90 points of the original model's accuracy: kept, to within 1 point.\n  At temp" in output


@pytest.mark.parametrize("problems", [60, 256, 4096])
def test_a_slice_that_nobody_named_is_found_if_harmed_and_seldom_otherwise(problems):
    draw = np.random.default_rng(27)
    labels = [{"band": "abc"[n % 3], "shop": str(n % 7), "prompt_length": str(n % 2)} for n in range(problems)]

    def named(loss):
        skill = draw.beta(1.6, 0.4, problems)
        chances = skill, skill * (1 - loss * (np.arange(problems) % 3 == 1))
        before, after = ({"accuracy": draw.binomial(4, each) / 4, "units": range(problems)} for each in chances)
        return harmed_slices(before, after, labels, 0)

    trials = 400 if problems < 1000 else 100
    print(
        f"{problems} problems: a slice is named in {(count := sum(bool(named(0)) for _ in range(trials)))} of {trials}"
    )
    assert count <= trials / 20 + 2 * (trials / 20) ** 0.5
    words = harm_in_words(named(0.7), 0)
    assert words.splitlines()[1].startswith("  band b (") and words.endswith("guard_by band.")


@pytest.mark.parametrize(("gained", "verdict"), [(0, "cannot tell"), (100, "kept")])
def test_a_promise_is_not_kept_by_cutting_off_the_original(gained, verdict):
    before = {"accuracy": [0] * 100 + [1] * 900, "truncated": [1] * 100 + [0] * 900}
    after = np.array([1] * gained + [0] * (100 - gained) + [1] * 900)
    promise = allowing_for_the_cap(lambda old: judge_promise(after - old["accuracy"], 0), before)
    assert promise["verdict"] == verdict and (
        "cut off 10.0%" in promise_in_words(promise, "", ACCURACY, "data.val_size")
    ) == (not gained)
