"""The GRPO loss against published values, and against a naive version on one padded batch."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from crt_lightning.core.problem import Problem
from crt_lightning.grading import Verdict
from crt_lightning.grpo import LossSettings, group_advantages
from crt_lightning.grpo import log_probs as log_probs_module
from crt_lightning.grpo.examples import Example, examples_of
from crt_lightning.grpo.loss import clipped_loss, importance_weights, k3_divergence
from crt_lightning.grpo.packing import collate, deal
from crt_lightning.grpo.update import Objective
from crt_lightning.models.attention import takes_layouts, use_own_attention
from crt_lightning.models.lean_layers import use_lean_layers, use_sliced_head
from crt_lightning.rollouts import Response, Rollouts

TEMPERATURE = 0.6
REWARDS = torch.tensor([[1.0, 0, 0, 1], [0.3, 0.3, 0.3, 0.3], [-0.2, -0.9, -0.5, -0.1]])


def test_published_values():
    advantages = group_advantages(torch.tensor([[1.0, 0, 1, 0]]))[0]
    assert advantages.tolist() == pytest.approx([0.866024, -0.866024] * 2, abs=1e-6)
    per_token = advantages.repeat_interleave(torch.tensor([400, 800, 1200, 2000]))
    assert clipped_loss(per_token * 0, per_token, LossSettings())[0].mean() == pytest.approx(0.236188, abs=1e-6)
    loss, clipped = clipped_loss(torch.tensor([1.5, 0.5, 0.5, 5]).log(), torch.tensor([1, 1, -1, -1]), LossSettings())
    assert loss.tolist() == pytest.approx([-1.2, -0.5, 0.8, 3])
    assert clipped.tolist() == [True, False, True, True]
    assert k3_divergence(torch.tensor(0.0), torch.tensor(-0.5)) == pytest.approx(0.106531, abs=1e-6)
    assert k3_divergence(torch.tensor(-100.0), torch.tensor(0.0)) == 10


@given(st.floats(-1e6, 1e6), st.integers(1, 17), st.sampled_from([torch.float32, torch.float64]))
def test_equal_rewards_give_exactly_no_advantage(reward, size, dtype):
    assert group_advantages(torch.full((2, size), reward, dtype=dtype)).eq(0).all()


def scores(model, prompt, tokens):
    """One sequence alone: each response token's log-probability, and the entropy there."""
    logits = model(torch.tensor([prompt + tokens.tolist()])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / TEMPERATURE)
    return distribution.log_prob(tokens), distribution.entropy()


@torch.no_grad()
def random_rollouts(sampler):
    """Uneven prompts and responses, which end on the token that also pads. Many begin alike, and some are equal."""
    torch.manual_seed(1)
    problems = [Problem(str(n), "", "", "", "", [7, *torch.randint(10, (n,)).tolist()]) for n in (0, 5, 2)]

    def response(problem):
        stem, rest = torch.arange(3, 3 + torch.randint(3, ())), torch.randint(10, (int(torch.randint(4, ())) ** 2,))
        tokens = torch.cat([stem, rest, torch.tensor([toys.EOS])])
        return Response(tokens, scores(sampler, problem.prompt_ids, tokens)[0], "", False, Verdict.WRONG)

    return Rollouts(problems, [[response(problem) for _ in range(4)] for problem in problems])


def naive_loss(policy, old_policy, reference, rollouts, rewards, settings):
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)
    rows = [(p.prompt_ids, r) for p, group in zip(rollouts.problems, rollouts.responses, strict=True) for r in group]
    ids, attention, mask, sampled = torch.full((len(rows), 24), toys.EOS), *torch.zeros(3, len(rows), 24)
    for row, (prompt, response) in enumerate(rows):
        end = len(prompt) + len(response.token_ids)
        ids[row, :end], attention[row, :end] = torch.tensor(prompt + response.token_ids.tolist()), 1
        mask[row, len(prompt) : end], sampled[row, len(prompt) : end] = 1, response.log_probs

    def score(model):
        table = (model(ids, attention_mask=attention).logits[:, :-1] / TEMPERATURE).log_softmax(2)
        return table.gather(2, ids[:, 1:, None]).squeeze(2), -(table.exp() * table).sum(2)

    (log_probs, entropy), old, frozen = score(policy), score(old_policy)[0].detach(), score(reference)[0].detach()
    ratio = (log_probs - old).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    loss = torch.where(advantages < 0, torch.minimum(loss, -3 * advantages), loss)
    loss = loss * (old - sampled[:, 1:]).exp().clamp(max=settings.importance_cap)
    kl = ((frozen - log_probs).exp() - (frozen - log_probs) - 1).clamp(max=10)
    loss = loss + settings.kl_weight * kl - settings.entropy_weight * entropy
    return (loss * mask[:, 1:]).sum() / mask.sum()


def packed(model):
    model = copy.deepcopy(model)
    for use in (use_lean_layers, use_own_attention, use_sliced_head):
        use(model)
    return model


def assert_same_loss_and_gradient(objective, mini_batch, expected, plain=None):
    parameters = list(objective.policy.parameters())
    metrics = objective.accumulate_gradient(mini_batch, torch.Tensor.backward)
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    gradient = torch.autograd.grad(expected, list(plain.parameters()) if plain else parameters)
    assert max(part.abs().max() for part in gradient) > 1e-2
    torch.testing.assert_close([parameter.grad for parameter in parameters], list(gradient), rtol=1e-3, atol=1e-5)
    return metrics


@pytest.mark.parametrize("kind", toys.ARCHITECTURES)
@pytest.mark.parametrize("token_budget", [1, 40, 10_000])
@pytest.mark.parametrize("settings", [LossSettings(), LossSettings(kl_weight=0.3, entropy_weight=0.2)])
def test_loss_and_gradient_are_the_naive_ones_for_any_token_budget(kind, token_budget, settings, monkeypatch):
    monkeypatch.setitem(log_probs_module._LOGITS_PER_SLICE, "cpu", 70)
    monkeypatch.setattr(log_probs_module, "_WORDS_A_MULTIPLE_OF", 3)
    policy, reference = toys.model(kind), toys.model(kind, seed=1)
    rollouts = random_rollouts(policy)
    objective = Objective(packed(policy), packed(reference) if settings.kl_weight else None, settings, TEMPERATURE)
    assert takes_layouts(objective.policy)
    layouts, attention = [], next(each for each in objective.policy.modules() if "Attention" in type(each).__name__)
    attention.register_forward_pre_hook(lambda _, __, named: layouts.append("layout" in named), with_kwargs=True)
    (mini_batch,) = objective.plan(examples_of(rollouts, group_advantages(REWARDS)), None, token_budget)
    expected = naive_loss(policy, policy, reference, rollouts, REWARDS.double(), settings)
    assert assert_same_loss_and_gradient(objective, mini_batch, expected, policy)["sampler_gap"] < 1e-5
    assert set(layouts) == {True}


def test_a_sampler_that_is_off_is_measured_and_corrected_for():
    policy = toys.model()
    rollouts, objective = random_rollouts(toys.model(seed=3)), Objective(policy, None, LossSettings(), TEMPERATURE)
    (mini_batch,) = objective.plan(examples_of(rollouts, group_advantages(REWARDS)), None, 40)
    expected = naive_loss(policy, policy, policy, rollouts, REWARDS.double(), LossSettings())
    assert assert_same_loss_and_gradient(objective, mini_batch, expected)["sampler_gap"] > 0.3


def test_the_correction_does_not_depend_on_length():
    noise = 0.05 * torch.randn(4000, generator=torch.Generator().manual_seed(0))
    means = [importance_weights(noise[:length], torch.zeros(length), 2.0).mean() for length in (100, 4000)]
    assert means == pytest.approx([1, 1], abs=0.02)


def test_a_later_mini_batch_is_clipped_against_the_policy_that_was_sampled():
    policy, old_policy = toys.model(), toys.model()
    rollouts, objective = random_rollouts(policy), Objective(policy, None, LossSettings(), TEMPERATURE)
    _, later = objective.plan(examples_of(rollouts, group_advantages(REWARDS)), 2, 40)
    policy.load_state_dict(toys.model(seed=2).state_dict())
    last = Rollouts(rollouts.problems[2:], rollouts.responses[2:])
    expected = naive_loss(policy, old_policy, old_policy, last, REWARDS[2:], LossSettings())
    assert 0 < assert_same_loss_and_gradient(objective, later, expected)["clipped"] < 1


def trajectory(prompt, response):
    drawn = Response(torch.tensor(response), torch.zeros(len(response)), "", False, Verdict.WRONG)
    return Example.sampled(np.array(prompt), drawn, 1.0)


# Two words, so that sequences often share a beginning, contain one another or are equal.
words = st.lists(st.sampled_from([toys.EOS, 5]), min_size=1, max_size=8)
trajectories = st.lists(st.builds(trajectory, words, words), min_size=1, max_size=12)


@pytest.mark.parametrize(("kind", "packs"), [("llama", False), *((kind, True) for kind in toys.ARCHITECTURES)])
def test_every_sampled_token_is_scored_and_no_sequence_sees_its_neighbour(kind, packs):
    plain = toys.model(kind).requires_grad_(False)
    policy = packed(plain) if packs else plain
    assert takes_layouts(policy) == packs

    @given(trajectories)
    def check(rows):
        together = log_probs_module.response_log_probs(policy, collate(rows, packs, policy.device), TEMPERATURE)[0]
        alone = [
            scores(plain, row.token_ids[~row.is_sampled].tolist(), torch.tensor(row.token_ids[row.is_sampled]))[0]
            for row in rows
        ]
        torch.testing.assert_close(together, torch.cat(alone))

    check()


@given(trajectories)
def test_packing_computes_each_distinct_beginning_once(rows):
    ((part,),) = deal(rows, 1000, 1, packed=True)
    beginnings = {tuple(row.input_ids[: end + 1]) for row in rows for end in range(row.width)}
    assert collate(part, True, "cpu").inputs["input_ids"].numel() == len(beginnings)


@given(trajectories, st.integers(1, 60), st.integers(1, 4), st.booleans())
def test_micro_batches_keep_to_the_budget_lose_nothing_and_are_shared_evenly(rows, budget, ranks, packs):
    shares = deal(rows, budget, ranks, packs)
    parts = [part for share in shares for part in share]
    assert sorted(id(row) for part in parts for row in part) == sorted(map(id, rows))
    assert all(len(part) <= 1 or collate(part, packs, "cpu").inputs["input_ids"].numel() <= budget for part in parts)
    assert len(set(map(len, shares))) == 1
    tokens = [sum(row.width for part in share for row in part) for share in shares]
    assert max(tokens) - min(tokens) <= 2 * max(row.width for row in rows)


def test_a_rehearsed_response_is_imitated_with_no_importance_weight():
    policy = toys.model()
    rollouts, weights = random_rollouts(policy), torch.tensor([[0.5, 0, 0, 0], [0, 0, 0, 0], [0, 0.2, 0, 1.5]])
    rollouts.rehearsed = random_rollouts(toys.model(seed=3))
    rollouts.rehearsed.advantages = weights
    objective = Objective(packed(policy), None, LossSettings(), TEMPERATURE)
    (mini_batch,) = objective.plan(examples_of(rollouts, group_advantages(REWARDS)), None, 40)
    imitation = sum(
        weight * scores(policy, problem.prompt_ids, response.token_ids)[0].sum()
        for problem, group, row in zip(rollouts.problems, rollouts.rehearsed.responses, weights, strict=True)
        for response, weight in zip(group, row, strict=True)
    )
    own = naive_loss(policy, policy, policy, rollouts, REWARDS.double(), LossSettings())
    metrics = objective.accumulate_gradient(mini_batch, torch.Tensor.backward)
    expected = torch.autograd.grad(own - imitation / rollouts.lengths.sum(), list(policy.parameters()))
    found = [parameter.grad for parameter in objective.policy.parameters()]
    torch.testing.assert_close(found, list(expected), rtol=1e-3, atol=1e-5)
    assert metrics["sampler_gap"] < 1e-5


def test_the_kl_and_entropy_terms_leave_rehearsed_responses_alone():
    def terms(rehearsed_weight):
        policy = toys.model()
        rollouts = random_rollouts(policy)
        rollouts.rehearsed = random_rollouts(toys.model(seed=3))
        rollouts.rehearsed.advantages = torch.full((3, 4), rehearsed_weight)
        settings = LossSettings(kl_weight=0.1, entropy_weight=0.1)
        objective = Objective(packed(policy), packed(toys.model(seed=1)), settings, TEMPERATURE)
        (mini_batch,) = objective.plan(examples_of(rollouts, group_advantages(REWARDS)), None, 40)
        metrics = objective.accumulate_gradient(mini_batch, torch.Tensor.backward)
        return [metrics[name] for name in ("kl", "entropy", "loss")]

    assert terms(1e-9) == pytest.approx(terms(0.0), abs=1e-5)


@pytest.mark.parametrize("packs", [False, True])
def test_tokens_between_the_trained_ones_are_context_and_imitation_alone_has_its_own_mean(packs):
    plain, ids = toys.model(), np.array([7, 4, 5, 6, 3, 8, 4, toys.EOS])
    weights, nothing = np.array([0, 0, 0.5, 2, 0, 0, 1, 1], np.float32), np.zeros(8, np.float32)
    objective = Objective(packed(plain) if packs else copy.deepcopy(plain), None, LossSettings(), TEMPERATURE)
    (mini_batch,) = objective.plan([[Example(ids, np.zeros(8, bool), nothing, nothing, weights)]], None, 40)
    objective.accumulate_gradient(mini_batch, torch.Tensor.backward)
    likelihood = (torch.tensor(weights[1:]) * scores(plain, [7], torch.tensor(ids[1:]))[0]).sum() / 4
    expected = torch.autograd.grad(-likelihood, list(plain.parameters()))
    found = [parameter.grad for parameter in objective.policy.parameters()]
    torch.testing.assert_close(found, list(expected), rtol=1e-3, atol=1e-5)
