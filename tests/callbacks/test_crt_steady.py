"""The steered price against worked values, in a closed loop on simulated models, and in whole runs."""

import json
import math
import re
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import toys
from crt_lightning.base.errors import CRTError
from crt_lightning.callbacks import AccuracyGuard, Rehearsal, TokenPrice
from crt_lightning.callbacks.steering import Steering, caution_for
from crt_lightning.data.guard_rows import GuardRows
from crt_lightning.settings.fields import updated

STEADY = "--config=methods/crt_steady"
RIGHT, WRONG = [1, 1, 1, 1], [0, 0, 0, 0]


class Method:
    """Stands in for the trainer and the module. Problem n is in the slice `levels[n]`."""

    def __init__(self, *others, levels="a"):
        self.reward, self.levels = TokenPrice(0.2), levels
        self.callbacks, problems = [self.reward, *others], self._batch([RIGHT] * len(levels), 1).problems
        loader = SimpleNamespace(sample=lambda: problems)
        self.datamodule = SimpleNamespace(
            held_out=[], train_dataloader=lambda: loader, guard_rows=GuardRows(), steps_an_epoch=lambda size: 300
        )
        self.job = toys.job()
        for callback in others:
            callback.setup(self, self, "fit")

    def _batch(self, correct, lengths):
        batch = toys.rollouts(torch.tensor(lengths).expand(len(correct), len(correct[0])).tolist(), correct)
        pairs = zip(batch.problems, self.levels, strict=True)
        return replace(batch, problems=[replace(problem, columns={"level": level}) for problem, level in pairs])

    def step(self, correct, reference_correct, lengths=10, reference_lengths=10):
        batch = self._batch(correct, lengths)
        batch.reference = self._batch(reference_correct, reference_lengths)
        self.reward.on_train_batch_start(self, self, batch, 0)
        return batch


def test_a_token_costs_the_same_on_every_problem_and_at_every_step():
    method = Method(levels="aa")
    batch = method.step([[1, 0], [1, 1]], [[1], [1]], [[10, 10], [20, 40]])
    assert batch.rewards.flatten().tolist() == pytest.approx([0.9, -0.1, 0.8, 0.6])
    assert batch.advantages.flatten().tolist() == pytest.approx([0.5, -0.5, 0.1, -0.1])
    assert method.step([[1], [1]], [[1], [1]], 5).rewards.flatten().tolist() == pytest.approx([0.95, 0.95])


def test_under_a_guard_the_price_is_that_of_the_references_length():
    batch = Method(AccuracyGuard()).step([RIGHT], [RIGHT], lengths=10, reference_lengths=40)
    assert batch.rewards[0, 0].item() == pytest.approx(1 - batch.metrics["steady/price"] / 4)


@pytest.mark.parametrize(
    ("correct", "epsilon", "last"), [(RIGHT, 0.0, 1.0), (WRONG, 0.0, 0.01), ([1, 0, 0, 0], 0.5, 1.0)]
)
def test_a_surplus_raises_the_price_and_a_deficit_lowers_it_within_bounds(correct, epsilon, last):
    method = Method(AccuracyGuard(epsilon))
    prices = [method.step([correct], [[1, 1, 0, 0]]).metrics["steady/price"] for _ in range(60)]
    assert prices == sorted(prices, reverse=last < 0.2) and prices[-1] == pytest.approx(last)


def test_a_long_surplus_is_not_banked():
    method = Method(AccuracyGuard())
    for _ in range(300):
        method.step([RIGHT], [[1, 1, 0, 0]])
    assert [method.step([WRONG], [[1, 1, 0, 0]]).metrics["steady/price"] for _ in range(10)][-1] < 0.5


def test_the_price_leans_against_a_quick_change_in_length_at_any_scale():
    def price_after_halving(length, **settings):
        method = Method(AccuracyGuard(**settings))
        method.step([RIGHT], [RIGHT], length, length)
        return method.step([RIGHT], [RIGHT], length // 2, length).metrics["steady/price"]

    assert price_after_halving(10) == pytest.approx(price_after_halving(10, damping=0) * (0.85 / 0.99) ** 3)
    assert price_after_halving(4000) == pytest.approx(price_after_halving(10))


def test_each_slice_has_its_own_price_where_the_mean_hides_a_transfer():
    whole, sliced = Method(AccuracyGuard(), levels="ab"), Method(AccuracyGuard(guard_by="level"), levels="ab")
    for _ in range(20):
        mean, apart = (each.step([RIGHT, WRONG], [[1, 1, 0, 0]] * 2) for each in (whole, sliced))
    assert mean.metrics["steady/gap"] == apart.metrics["steady/gap"] == 0
    assert (apart.metrics["steady/slices/a/gap"], apart.metrics["steady/slices/b/gap"]) == pytest.approx((-0.5, 0.5))
    prices = [apart.metrics[f"steady/slices/{name}/price"] for name in "ab"]
    assert prices[0] > 0.9 and prices[1] < 0.03
    assert apart.rewards[:, 0].tolist() == pytest.approx([1 - prices[0], -prices[1]])


def test_a_column_that_cannot_be_guarded_is_refused():
    with pytest.raises(CRTError, match=r"no column 'levle'\. They have level, prompt_length, source"):
        Method(AccuracyGuard(guard_by="levle"))
    with pytest.raises(CRTError, match="over 100 values"):
        Method(AccuracyGuard(guard_by="level"), levels=list(range(101)))


def test_what_the_guard_cannot_vouch_for_is_warned_about(capsys):
    method, guard = Method(levels="ab"), AccuracyGuard(guard_by="level")
    method.datamodule.held_out = method.datamodule.train_dataloader().sample()[:1]
    method.job = toys.job(budget_prompt="Be brief.")
    guard.setup(method, method, "fit")
    output = " ".join("".join(capsys.readouterr()).split())
    assert "no held-out problem has level 'b'" in output and "budget_prompt goes to the reference too" in output
    method.step([RIGHT, RIGHT], [RIGHT, RIGHT])
    assert guard.guarded_slices == ["a", "b"]


def test_the_logged_interval_covers_the_true_gap():
    torch.manual_seed(0)
    method, covered = Method(AccuracyGuard(epsilon=0.05), levels="a" * 8), []
    for _ in range(1000):
        metrics = method.step((torch.rand(8, 2) < 0.6).tolist(), (torch.rand(8, 1) < 0.8).tolist(), 1, 1).metrics
        covered.append(metrics["steady/gap_low"] <= 0.15 <= metrics["steady/gap_high"])
    assert 0.9 < fmean(covered) < 0.99


@pytest.mark.parametrize(("problems", "spread", "right_price"), [(32, 0.2, 0.05), (32, 0.2, 0.6), (512, 0.4, 0.1)])
def test_it_settles_at_the_floor_whatever_the_noise_and_the_right_price(problems, spread, right_price):
    """The model gives up length, and accuracy with it, for as long as the price is above the right one."""
    torch.manual_seed(0)
    finals, caution = [], caution_for(problems, 0)
    for _ in range(5):
        steering, surplus = Steering.starting(0.2, 1.0), 0.0
        for step in range(300):
            pace = (1 + math.cos(math.pi * step / 300)) / 2
            steering = steering.updated(surplus + spread * torch.randn(problems), math.exp(5 * surplus), caution)
            surplus += 0.003 * pace * math.log(right_price / steering.price(damping=3.0))
        finals.append(surplus)
    noise = spread / problems**0.5
    assert 0 < fmean(finals) < 0.6 * noise


def on_guard_rows(method, correct, reference_correct, trained=RIGHT):
    """A step whose trained problems are `trained`, and whose guard rows are the others."""
    unseen = method._batch(correct, 10)
    unseen.reference = method._batch(reference_correct, 10)
    batch = replace(method._batch([trained] * len(correct), 10), _draw_unseen=lambda: unseen)
    batch.reference = method._batch([WRONG] * len(correct), 10)
    method.reward.on_train_batch_start(method, method, batch, 0)
    return batch


def test_a_gain_on_trained_rows_does_not_hide_a_loss_on_the_guards():
    method = Method(AccuracyGuard())
    metrics = [on_guard_rows(method, [WRONG], [RIGHT]).metrics for _ in range(60)][-1]
    assert metrics["steady/gap"] == pytest.approx(1) and metrics["steady/price"] == pytest.approx(0.01)


def test_the_references_visits_to_a_guard_row_are_pooled_unless_the_grader_has_changed():
    method = Method(guard := AccuracyGuard())
    for reference in ([1], [0], [0]):
        on_guard_rows(method, [[1]], [reference])
    assert guard.state_dict()["pooled"] == {"0": [1, 3]}
    batch = on_guard_rows(method, [[1]], [[0]])
    assert guard._pairing.gains(batch).item() == pytest.approx(1 - 1 / 5)
    method.job.regrade = True
    guard.setup(method, method, "fit")
    guard.load_state_dict(guard.state_dict())
    assert guard.state_dict()["pooled"] == {}


def test_the_margin_rises_early_in_the_run_and_is_wider_on_fewer_rows():
    def margins(questions):
        method, guard = Method(), AccuracyGuard()
        method.job.settings = updated(method.job.settings, {"data": {"batch_size": 32}, "trainer": {"max_steps": 200}})
        method.datamodule.guard_rows = GuardRows(independent=questions)
        guard.setup(method, method, "fit")
        return [guard._pairing.caution(SimpleNamespace(policy_step=step)) for step in (0, 40, 80, 199)]

    assert margins(0) == pytest.approx([0, 0.1645, 0.329, 0.329], abs=1e-3)
    assert margins(900)[-1] == margins(200)[-1] == pytest.approx(0.556, abs=1e-3)
    # A step's standard error, over the root of 2, is one standard error of two steps' worth of rows.
    assert margins(64)[-1] == pytest.approx(math.sqrt(0.5))


def test_a_smaller_batch_of_guard_rows_gets_the_same_margin_in_points():
    assert caution_for(21, 200) / math.sqrt(21) == pytest.approx(caution_for(32, 900) / math.sqrt(32))
    assert caution_for(8, 200) == caution_for(8, 0)


def test_only_better_right_responses_are_rehearsed_and_only_where_the_policy_is_behind():
    method = Method(Rehearsal(0.1), levels="aaa")
    batch = method.step([WRONG, RIGHT, [1, 1, 1, 0]], [[1, 0], [1, 1], [1, 1]], 10, [[20, 1], [1, 1], [10, 30]])
    # Four responses over two make each count twice. The last one costs more in tokens than it gains.
    assert batch.rehearsed.advantages.flatten().tolist() == pytest.approx([0.2 * 0.8, 0, 0, 0, 0.2 * 0.25, 0])
    assert batch.metrics["steady/rehearsed"] == 2


@pytest.fixture
def levelled(toy_config, tmp_path):
    """Flags that give the toy data a column to guard by, and the model a decoding of its own to serve with."""
    flags = [STEADY, "--trainer.callbacks.AccuracyGuard.guard_by=level", "--model.serving.temperature=0.5"]
    for name in ("train", "val"):
        rows = [row | {"level": row["answer"]} for row in toys.read_rows(toy_config.with_name(f"{name}.jsonl"))]
        flags.append(f"--data.{name}_files={toys.write_rows(tmp_path / f'{name}.jsonl', rows)}")
    return flags


@pytest.mark.slow
def test_a_run_guards_the_served_decoding_resumes_exactly_and_judges_each_slice(levelled, fit, run, tmp_path):
    levelled.append("--model.reference_samples=2")
    # It logs before the first step does, and the page must not be laid out from that.
    levelled.append("--trainer.callbacks+=LearningRateMonitor")
    output = fit(*levelled, into=tmp_path / "whole")
    fit(*levelled, f"--ckpt_path={tmp_path / 'whole/checkpoints/step-2'}")
    rows = toys.metrics(tmp_path / "whole")
    assert toys.metrics(run) == rows[2:] and any(row["steady/rehearsed"] for row in rows[2:])
    torch.testing.assert_close(toys.weights(run), toys.weights(tmp_path / "whole"), rtol=0, atol=0)
    assert all("reference/length" not in row and row["served_reference/responses"] == 10 for row in rows)
    first = rows[0]["served_reference/accuracy"] - rows[0]["served_policy/accuracy"]
    assert rows[0]["steady/gap"] == pytest.approx(first)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["decoding"] == {"max_tokens": 12, "temperature": 0.5, "top_p": 1}
    assert {name: part["problems"] for name, part in summary["promise"]["slices"].items()} == {"1": 0, "2": 1, "3": 9}
    assert "in any slice: cannot tell.\n  At temperature 0.5 and top-p 1," in output
    assert len(re.findall(r"^step \d/6  price [\d.]+  gap +[+-][\d.]+ ± ", output, re.MULTILINE)) == 6
    events = EventAccumulator(str(tmp_path / "whole")).Reload()
    page = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    tags = {tag for section in page.category for chart in section.chart for tag in chart.multiline.tag}
    assert {"^steady/price$", "^steady/gap_low$", "^steady/slices/.*/price$"} <= tags and "^crt/gap$" not in tags


@pytest.mark.slow
def test_the_served_responses_are_drawn_at_the_served_decoding(fit, run):
    spy = f"--trainer.callbacks+={json.dumps(toys.entry('toys.Spy'))}"
    fit(STEADY, spy, "--model.serving.top_p=0.01", "--trainer.max_steps=1", "--model.reference_samples=4")
    (batch,) = toys.Spy.batches
    greedy, reference, sampled = (
        [{response.text for response in group} for group in each.responses]
        for each in (batch.served, batch.served.reference, batch)
    )
    assert greedy == reference and {len(texts) for texts in greedy} == {1} and all(len(texts) > 1 for texts in sampled)


@pytest.mark.slow
def test_a_training_budget_does_not_cut_off_the_reference_that_is_guarded_against(fit, run):
    fit(STEADY, "--model.budget=2", "--trainer.max_steps=1")
    (row,) = toys.metrics(run)
    assert row["policy/length"] <= 2 < min(row["served_policy/length"], row["served_reference/length"])


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one(levelled, fit, toy_config, run, tmp_path):
    fit(*levelled, into=tmp_path / "one")
    flags = [f"--config={toy_config}", *levelled, "--trainer.devices=2", f"--trainer.default_root_dir={run}"]
    status, output = toys.run_forked("fit", *flags, ranks=2)
    assert status == 0, output
    assert [row["steady/price"] for row in toys.metrics(run)] == [
        row["steady/price"] for row in toys.metrics(tmp_path / "one")
    ]
    torch.testing.assert_close(toys.weights(run), toys.weights(tmp_path / "one"), rtol=0, atol=1e-4)
