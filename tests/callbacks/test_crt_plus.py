"""The callbacks that go beyond the paper."""

import json

import pytest
import torch
from lightning import Callback

import toys
from crt_lightning import CRTError
from crt_lightning.callbacks import Constraints, CorrectFirst, GuardMemory, RectificationController
from crt_lightning.callbacks.crt_plus import Evidence


class Method:
    def __init__(self, *others, stage=1):
        self.controller = RectificationController()
        self.job = toys.job()
        self.controller.stage, self.callbacks = stage, [self.controller, *others]
        for callback in others:
            callback.setup(self, None, "fit")

    def step(self, correct, reference_correct, lengths=(1, 2, 3, 4), reference_lengths=(1, 2, 3, 4)):
        batch = toys.rollouts([lengths], [correct])
        batch.reference = toys.rollouts([reference_lengths], [reference_correct])
        self.rewards, self.metrics = self.controller.rewards(batch)[0].tolist(), batch.metrics
        return batch.metrics["crt/length_reward"]


def test_a_wrong_response_never_wins_the_length_reward():
    method = Method(CorrectFirst())
    assert method.step([0, 1, 0, 1], [0, 0, 0, 0])
    assert method.rewards[1] > method.rewards[3] > method.rewards[0] == method.rewards[2]


def test_a_deficit_is_repaid_before_length_is_rewarded_again():
    steps = [([0, 0, 0, 0], [1, 1, 1, 1])] + [([1, 1, 1, 1], [1, 1, 1, 0])] * 5
    alone, remembering = Method(), Method(GuardMemory(decay=1.0))
    assert [alone.step(*step) for step in steps] == [0, 1, 1, 1, 1, 1]
    assert [remembering.step(*step) for step in steps] == [0, 0, 0, 0, 1, 1]


def test_confidence_asks_for_more_than_a_lead():
    steps = [([1, 1, 1, 1], [1, 1, 0, 0]), ([1, 1, 1, 0], [1, 1, 1, 1])]
    bold, careful = Method(GuardMemory(1.0, confidence=0.5)), Method(GuardMemory(1.0, confidence=0.9))
    assert [[method.step(*step) for step in steps][-1] for method in (bold, careful)] == [1, 0]


def test_the_memory_guards_accuracy_in_stage_two():
    for others, rewards_length in (([], 1), ([GuardMemory()], 0)):
        method = Method(*others, stage=2)
        method.controller.slots.normalised_lengths.claim(
            Callback(), lambda batch: (batch.lengths / 10, batch.reference.lengths / 10)
        )
        assert method.step([0] * 4, [1] * 4, lengths=(9, 9, 9, 9)) == rewards_length


def test_the_standard_error_is_that_of_the_weighted_mean():
    torch.manual_seed(0)
    finals = []
    for _ in range(1000):
        evidence = Evidence()
        for differences in torch.randn(8, 4):
            evidence = evidence.updated(differences, 0.8)
        finals.append((evidence.mean, evidence.standard_error))
    means, errors = torch.tensor(finals).T
    assert errors.square().mean().sqrt().item() == pytest.approx(means.std().item(), rel=0.06)


def tokens(completions, completion_ids, **_):
    return [len(ids) for ids in completion_ids]


def doubled(completions, completion_ids, **_):
    return [2 * len(ids) for ids in completion_ids]


def threes(response):
    return response.split().count("3")


def test_a_score_that_falls_behind_becomes_the_reward_after_accuracy():
    method, right, longer = Method(Constraints({"size": f"{__name__}.tokens"})), [1] * 4, (2, 3, 4, 5)
    assert method.step(right, right) == 1
    assert method.step(right, right, reference_lengths=longer) == 0 and method.rewards == [1, 2, 3, 4]
    assert method.metrics["constraints/size/gap"] == 1
    assert method.step([1, 0, 0, 0], right, reference_lengths=longer) == 0 and method.rewards == [1, 0, 0, 0]
    lenient = Method(Constraints({"size": f"{__name__}.tokens"}, margins={"size": 1}))
    assert lenient.step(right, right, reference_lengths=longer) == 1
    with pytest.raises(CRTError, match="margins can name only size"):
        Constraints({"size": f"{__name__}.tokens"}, margins={"sise": 1})


def test_scores_that_are_behind_together_take_turns():
    method, seen = Method(Constraints({"a": f"{__name__}.tokens", "b": f"{__name__}.doubled"})), []
    for _ in range(4):
        method.step([1] * 4, [1] * 4, reference_lengths=(9, 9, 9, 9))
        seen.append(method.rewards[0])
    assert seen == [2, 1, 2, 1]


@pytest.mark.slow
def test_crt_plus_with_constraints_resumes_exactly_on_a_quarter_of_the_samples(fit, run, tmp_path):
    scores = {"threes": f"{__file__}:threes", "size": f"{__file__}:tokens"}
    margins = dict.fromkeys(scores, -99)  # always behind, so that they take turns
    method = ["--config=methods/crt_plus", "--trainer.callbacks.StageSwitch.at_latest=4"]
    method += [f"--trainer.callbacks+={json.dumps(toys.entry('Constraints', scores=scores, margins=margins))}"]
    fit(*method, into=tmp_path / "whole")
    fit(*method, "--trainer.max_steps=2")
    fit(*method, "--ckpt_path=last")
    toys.assert_same_run(run, tmp_path / "whole")
    rows = toys.metrics(run)
    assert all(4 * row["reference/responses"] == row["policy/responses"] for row in rows)
    assert any(row["constraints/rectifying"] for row in rows)
