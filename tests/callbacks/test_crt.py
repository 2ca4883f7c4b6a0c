"""The three callbacks against Algorithm 1, written out in plain Python."""

import copy
import math
import random
from contextlib import nullcontext
from fractions import Fraction
from statistics import fmean, pstdev
from types import SimpleNamespace

import pytest
import torch

import toys
from crt_lightning.callbacks import FreezeLengthStats, RectificationController, StageSwitch, normalised_lengths


def algorithm_1(trace, epsilon, delta, tau, window, min_deviation):
    """Yield each step's stage, whether its constraint was violated, and its rewards."""

    def normalised(lengths, mean, deviation):
        return [1 / (1 + math.exp(-(n - mean) / (deviation or 1))) for n in lengths]

    def accuracy(groups):
        return Fraction(sum(map(sum, groups)), sum(map(len, groups)))

    stage, violations, frozen = 1, [], {}
    for step in trace:
        if stage == 1:
            scaled = [normalised(group, fmean(group), pstdev(group)) for group in step.lengths]
            violated = accuracy(step.correct) < accuracy(step.reference_correct) - Fraction(epsilon) - Fraction(tau)
            violations.append(violated)
            reward_accuracy = violated
        else:
            for id, group in zip(step.ids, step.reference_lengths, strict=True):
                frozen.setdefault(id, (fmean(group), max(pstdev(group), min_deviation * fmean(group))))
            scaled, reference = (
                [normalised(group, *frozen[id]) for id, group in zip(step.ids, groups, strict=True)]
                for groups in (step.lengths, step.reference_lengths)
            )
            violated = fmean(map(fmean, scaled)) > fmean(map(fmean, reference)) + float(delta) + float(tau) + 1e-12
            reward_accuracy = not violated
        yield stage, violated, step.correct if reward_accuracy else [[-x for x in group] for group in scaled]
        if stage == 1 and len(violations) >= 2 * window:
            rate = Fraction(sum(violations[-window:]), window)
            earlier_rate = Fraction(sum(violations[-2 * window : -window]), window)
            if 0 < rate < 1 and abs(rate - earlier_rate) <= Fraction(1, window):
                stage = 2


def random_trace(draw, steps):
    """Small groups and few problems, so that ties, equal lengths and repeated problems are all common."""
    samples, reference_samples, longest = draw.choice([2, 5]), draw.choice([1, 3, 5]), draw.choice([2, 40])

    def table(columns, value):
        return [[value() for _ in range(columns)] for _ in range(2)]

    return [
        SimpleNamespace(
            ids=[draw.randrange(8) for _ in range(2)],
            lengths=table(samples, lambda: draw.randint(1, longest)),
            correct=table(samples, lambda: draw.random() < 0.6),
            reference_lengths=table(reference_samples, lambda: draw.randint(1, longest)),
            reference_correct=table(reference_samples, lambda: draw.random() < 0.6),
        )
        for _ in range(steps)
    ]


JOB = toys.job()


class Loop:
    """Calls the hooks in Lightning's order, with no model."""

    def __init__(self, callbacks, saved=None):
        self.callbacks, self.estimated_stepping_batches, self.job, self.changing = callbacks, 100, JOB, nullcontext
        self.global_step, self.frozen_after = (saved.global_step, saved.frozen_after) if saved else (0, [])
        self._call("setup", "fit")
        for new, old in zip(callbacks, saved.callbacks if saved else [], strict=False):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
        self._call("on_train_start")

    def freeze_reference(self):
        self.frozen_after.append(self.global_step)

    def step(self, lengths, correct, reference_lengths, reference_correct, ids=None):
        batch = toys.rollouts(lengths, correct, ids)
        batch.reference = toys.rollouts(reference_lengths, reference_correct, ids)
        self._call("on_train_batch_start", batch, 0)
        self.global_step += 1
        self._call("on_train_batch_end", None, batch, 0)
        return batch

    def _call(self, hook, *args):
        for callback in self.callbacks:
            getattr(callback, hook)(self, self, *args)


def check_trace(seed):
    draw = random.Random(seed)
    margins = [draw.choice(values) for values in (["0", "0.1"], ["0", "0.05"], ["0", "0", "-0.1", "0.2"])]
    window, floor, order = draw.randint(2, 6), draw.choice([0, 0.1]), draw.sample(range(3), 3)

    def callbacks():
        made = [RectificationController(*map(float, margins)), StageSwitch(window), FreezeLengthStats(floor)]
        return [made[index] for index in order]

    trace, loop, seen = random_trace(draw, 30), Loop(callbacks()), []
    for step, (stage, violated, rewards) in zip(trace, algorithm_1(trace, *margins, window, floor), strict=True):
        batch = loop.step(**vars(step))
        assert (batch.metrics["crt/stage"], batch.metrics["crt/violated"]) == (stage, violated), seed
        torch.testing.assert_close(batch.rewards, torch.tensor(rewards, dtype=torch.float64))
        seen.append((stage, violated))
        latest = [was_violated for its_stage, was_violated in seen if its_stage == stage][-window:]
        assert batch.metrics["crt/violation_rate"] == pytest.approx(fmean(latest)), seed
        if draw.random() < 0.2:
            loop = Loop(callbacks(), saved=loop)
    stages = [stage for stage, _ in seen]
    assert [step for step in loop.frozen_after if step < 30] == ([stages.index(2)] if 2 in stages else [])
    return seen


def test_callbacks_follow_algorithm_1_on_random_traces_with_restarts():
    traces = [check_trace(seed) for seed in range(120)]
    assert {case for trace in traces for case in trace} == {(1, False), (1, True), (2, False), (2, True)}
    assert {trace[-1][0] for trace in traces} == {1, 2}


def test_normalised_lengths_have_the_published_values():
    values = normalised_lengths(torch.tensor([[400.0, 800, 1200, 2000]]))
    assert values[0].tolist() == pytest.approx([0.234474, 0.375875, 0.542157, 0.820727], abs=1e-6)


@pytest.mark.parametrize(("frozen", "gap"), [(True, 0.293010 - 0.493308), (False, 0)])
def test_only_frozen_statistics_see_a_change_of_scale(frozen, gap, capsys):
    loop = Loop([RectificationController(), StageSwitch(at_latest=1), *[FreezeLengthStats()] * frozen])
    for _ in range(2):
        batch = loop.step([[200, 400, 600, 1000]], [[1] * 4], [[400, 800, 1200, 2000]], [[1] * 4])
    assert batch.metrics["crt/gap"] == pytest.approx(gap, abs=1e-6)
    assert ("blind to scale" in capsys.readouterr().err) != frozen


@pytest.mark.parametrize(("right", "violated"), [(7, 0), (6, 1)])
def test_a_tie_is_no_violation_whatever_floats_say(right, violated):
    assert 0.7 < 0.8 - 0.1
    correct = [[index < right for index in range(10)]]
    batch = Loop([RectificationController(epsilon=0.1)]).step([[5] * 10], correct, [[5] * 5], [[1, 1, 1, 1, 0]])
    assert batch.metrics["crt/violated"] == violated


@pytest.mark.parametrize(
    ("violations", "reason"),
    [
        ("010", "needs 6 steps"),
        ("000000", "accuracy held in all of the last 3"),
        ("111111", "under the reference's in all of the last 3"),
        ("000011", "still moving, at 2 in the last 3 steps and 0"),
        ("001011", "the switch came after its last step"),
    ],
)
def test_a_run_that_ends_in_stage_one_says_why(violations, reason, capsys):
    loop = Loop([RectificationController(), StageSwitch(window=3), FreezeLengthStats()])
    for violated in violations:
        loop.step([[1, 2]], [[violated == "0"] * 2], [[1, 2]], [[True] * 2])
    loop._call("on_fit_end")
    assert reason in capsys.readouterr().out


def switch_after(outcomes, **settings):
    """Each outcome is the policy's count of right answers in four, where the reference has three."""
    loop = Loop([RectificationController(), StageSwitch(4, **settings), FreezeLengthStats()])
    for right in outcomes:
        loop.step([[1, 2, 3, 4]], [[n < right for n in range(4)]], [[1, 2, 3, 4]], [[1, 1, 1, 0]])
        loop = Loop([RectificationController(), StageSwitch(4, **settings), FreezeLengthStats()], saved=loop)
    return loop.frozen_after


def test_a_switch_in_deficit_is_warned_about_and_can_be_made_to_wait(capsys):
    behind, level = [1, 1, 1, 3], [4, 2, 4, 2]
    assert switch_after(2 * behind + 2 * level) == [8]
    assert "locks in a loss: accuracy averaged 37.50 points under its floor" in capsys.readouterr().err
    assert switch_after(2 * behind + 2 * level, wait_for_accuracy=True) == [12]
    assert switch_after(2 * level) == [8]
    assert "locks in" not in capsys.readouterr().err
    assert switch_after(3 * behind, wait_for_accuracy=True, at_latest=10) == [10]
    printed = capsys.readouterr()
    assert "forced by at_latest. The switch was waiting" in printed.out and "A later at_latest" in printed.err
