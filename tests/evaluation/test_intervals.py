import numpy as np
import pytest

from crt_lightning import aes
from crt_lightning.results import statistics
from crt_lightning.results.statistics import Scores, accuracy_interval, changes, compare, per_problem


def test_one_response_a_problem_gives_wilsons_interval():
    assert accuracy_interval(np.array([1.0] * 81 + [0.0] * 182), 1) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert accuracy_interval(np.zeros(20), 1) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize("likeness", [0.1, 10])
def test_the_interval_covers_the_truth_however_alike_a_problems_responses_are(likeness):
    draw = np.random.default_rng(0)
    accuracies = draw.binomial(8, draw.beta(1 / likeness, 3 / likeness, (1000, 50))) / 8
    intervals = [accuracy_interval(row, 8) for row in accuracies]
    assert 0.93 < np.mean([low <= 0.25 <= high for low, high in intervals]) < 0.98


def test_a_change_is_paired_by_problem():
    lengths, accuracies = np.arange(10.0, 1000, 10), np.linspace(0, 0.9, 99)
    before, after = (
        Scores(samples=4, accuracy=list(accuracies + gain), length=list(lengths * share), truncated=[0] * 99)
        for gain, share in ((0, 1), (0.05, 0.75))
    )
    change = compare(before, after)["change"]
    assert (change["length"], change["length_interval"]) == (pytest.approx(-0.25), None)
    assert change["accuracy_interval"] == pytest.approx((0.05 - 0.0366, 0.05 + 0.0366), abs=1e-4)


def benchmark_pair(draw, questions, samples=8):
    """Accuracy falls from 0.6 to 0.57 and length by 40%, on questions of very different kinds."""
    skill, length = draw.beta(0.6, 0.4, (questions, 1)), draw.lognormal(6, 0.7, (questions, 1))
    return tuple(
        per_problem(
            draw.random((questions, samples)) < skill * kept,
            length * share * draw.gamma(4, 1 / 4, (questions, samples)),
            np.zeros((questions, samples)),
        )
        for kept, share in ((1, 1), (0.95, 0.6))
    )


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[30], [150], [30, 100]])
def test_the_intervals_of_changes_cover_at_95_percent(sizes, monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 1000)
    truth = {"accuracy": -0.03, "length": -0.4, "aes1": aes(0.6, 1, 0.57, 0.6), "aes2": aes(0.6, 1, 0.57, 0.6, 10)}
    draw = np.random.default_rng(0)
    trials = [changes([benchmark_pair(draw, size) for size in sizes]) for _ in range(1000)]
    for name, value in truth.items():
        coverage = np.mean([low <= value <= high for low, high in (trial[f"{name}_interval"] for trial in trials)])
        print(name, coverage)
        assert 0.925 < coverage < 0.975


def test_what_cannot_be_known_is_none():
    never, once = (per_problem(np.array([[c], [0]]), np.ones((2, 1)), np.zeros((2, 1))) for c in (0, 1))
    assert changes([(never, once)])["aes1"] is None
    assert changes([(once, once)])["aes1"] == 0 and changes([(once, once)])["aes1_interval"] is None


@pytest.mark.parametrize("problems", [2, 4, 100, 20_000])
def test_problems_that_all_tie_still_leave_doubt(problems):
    same = per_problem(np.ones((problems, 2)), np.full((problems, 2), 9), np.zeros((problems, 2)))
    found = compare(same, same)
    low, high = found["change"]["accuracy_interval"]
    assert (1 + low) ** problems == pytest.approx(0.025) and high == pytest.approx(-low)
    assert found["change"]["aes1_interval"][0] < 0 < found["change"]["aes1_interval"][1]
    assert found["change"]["length_interval"] is found["after"]["length_interval"] is None
    assert len(set(map(float, statistics.in_brackets((low, high), "+z.1f", 100)[1:-1].split(",")))) == 2
