import numpy as np
import pytest

from crt_lightning.evaluation._comparison import Scores, compare
from crt_lightning.evaluation._intervals import accuracy_interval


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
    assert change["length_interval"] == pytest.approx((-0.25, -0.25))
    assert change["accuracy_interval"] == pytest.approx((0.05, 0.05))
