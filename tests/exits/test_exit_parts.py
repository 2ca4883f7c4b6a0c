"""The arithmetic of crt_exits, its cues and its guard, each without a run."""

import itertools
import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import toys
from crt_lightning import CRTError
from crt_lightning.exits import stopping
from crt_lightning.exits.branches import Exit, Tree
from crt_lightning.exits.cues import BOX, Cue, cue_in, usual_cue, usual_endings, why_unsuited
from crt_lightning.exits.frozen_blocks import FrozenBlocks
from crt_lightning.exits.learner import Learner
from crt_lightning.exits.phase import Exits, rate_for
from crt_lightning.exits.reading import between_neighbours, closing_in, require_useful_exits
from crt_lightning.exits.replay import Replay, Residual, flattery, spill
from crt_lightning.exits.thought import Excerpt, Thought, share_needed
from crt_lightning.grading import (
    Attempt,
    BySource,
    ChoiceGrader,
    CodeGrader,
    ExactGrader,
    MathGrader,
    ReferenceVote,
    Verifier,
)
from crt_lightning.grading.interface import THINK_TAGS
from crt_lightning.models.attention import takes_layouts, use_own_attention
from crt_lightning.models.lora import choose_trained_weights
from crt_lightning.sampling import Decoding
from crt_lightning.settings.run import ModelSettings
from crt_lightning.settings.update import LoraSettings

CLOSING = toys.WORDS.index("</think>")
PLAIN = partial(stopping.chances_as_served, temperature=1.0, served=Decoding())


def thought(correct, name="q", **changes):
    """Of two prompt tokens and then two for each boundary. The original never stops at one."""
    boundaries = 4 + 2 * np.arange(len(correct) - 1)
    ids = np.array([0, 7, *[4, 7] * len(correct), CLOSING, 5, 1])
    own = np.append(np.full(len(ids) - 2, -0.1), np.full(len(boundaries), -30.0))
    lengths = np.append(boundaries + 1, len(ids) - 2).astype(float)
    arrays = ids, boundaries, np.array(correct, float), lengths, own
    whole = Thought(name, "", True, False, bool(correct[-1]), 2, CLOSING, 3, *arrays)
    return replace(whole, **changes)


def with_odds(each, odds):
    return np.append(each.original[: each.response_length], -np.logaddexp(0, -np.array(odds, float)))


def learner_of(policy, temperature=1.0, token_budget=64, room=2**20):
    return Learner(policy, FrozenBlocks(policy, room), temperature, Decoding(temperature=temperature), token_budget)


def excerpt(each):
    return Excerpt.to_train_on(each, np.random.default_rng(0))


def as_read(learner, thoughts):
    found = learner.read([Tree(each, []) for each in thoughts], "")
    return [replace(each, original=own) for each, (own, _) in zip(thoughts, found, strict=True)]


def test_the_expectation_and_the_gains_are_those_of_every_way_to_stop():
    chances, values = np.random.default_rng(0).random(4), np.random.default_rng(1).random(5)

    def by_listing(first):
        ways = itertools.product([True, False], repeat=4 - first)
        return sum(
            np.where(way, chances[first:], 1 - chances[first:]).prod() * values[first + [*way, True].index(True)]
            for way in ways
        )

    assert stopping.expected(chances, values) == pytest.approx(by_listing(0))
    gains = [values[place] - by_listing(place + 1) for place in range(4)]
    assert stopping.gains_from_stopping(chances, values) == pytest.approx(gains)
    assert stopping.gains_in_hindsight(np.array([0.0, 5, 1, 3, 2])).tolist() == [-5, 2, -2, 1]


@pytest.mark.parametrize(
    ("served", "chances"),
    [
        (Decoding(temperature=1.0), [0.03, 0.25, 0.97]),
        (Decoding(temperature=0.5), [0.00096, 0.1, 0.99904]),
        (Decoding(top_p=0.95), [0, 0.25, 1]),
        (Decoding(min_p=0.1), [0, 0.25, 1]),
        (Decoding(temperature=0.0), [0, 0, 1]),
    ],
)
def test_the_chance_of_stopping_is_that_of_productions_decoding(served, chances):
    odds = torch.tensor([0.03, 0.25, 0.97]).logit().numpy()
    assert stopping.chances_as_served(odds, 1.0, served) == pytest.approx(chances, abs=1e-5)


@pytest.mark.parametrize(("risk", "stops"), [(0.05, True), (0.15, False)])
def test_the_loss_is_least_at_a_firm_choice_on_the_side_that_pays(risk, stops):
    """A stop saves 0.1, and at this risk it loses the answer."""
    odds = torch.linspace(-20, 20, 401)
    loss = sum(share * stopping.stop_loss(odds, torch.tensor(gain)) for share, gain in ((1 - risk, 0.1), (risk, -0.9)))
    assert odds[loss.argmin()].sigmoid().item() == pytest.approx(float(stops), abs=0.09)


@pytest.mark.parametrize("packs", [False, True])
def test_the_gradient_is_that_of_the_loss_on_whole_distributions(packs):
    original, policy = toys.model(seed=0), toys.model(seed=1)
    drafts, temperature = [thought([0, 1, 1]), thought([1]), thought([1, 0, 0, 1])], 0.7
    lessons = [
        (each, each.correct - 0.05 * each.lengths) for each in as_read(learner_of(original, temperature), drafts)
    ]

    def plainly(each, rewards):
        def chances(model):
            table = (model(torch.tensor(each.input_ids)[None]).logits[0] / temperature).softmax(1)
            stops = table[each.boundaries - 1, CLOSING]
            left = torch.ones(len(table)).index_copy(0, torch.tensor(each.boundaries - 1), 1 - stops)
            return (table[np.arange(each.width), each.token_ids[1:]] / left)[1:], stops, left[1:].detach()

        (tokens, stops, left), before = chances(policy), chances(original)[0].detach()
        drift = before * (before / tokens).log() + (1 - before) * ((1 - before) / (1 - tokens)).log()
        gains = torch.tensor(stopping.gains_from_stopping(stops.detach().numpy(), rewards))
        return 80 * (left * drift).mean() + stopping.stop_loss(stops.logit(), gains).sum()

    loss = sum(itertools.starmap(plainly, lessons)) / 3
    expected = torch.autograd.grad(loss, list(policy.parameters()))
    if packs:
        use_own_attention(policy)
    lessons = [(excerpt(each), rewards) for each, rewards in lessons]
    found = learner_of(policy, temperature, 16).accumulate_gradient(lessons, torch.Tensor.backward, "", True)
    assert found["loss"] == pytest.approx(loss.item(), 1e-4)
    torch.testing.assert_close([each.grad for each in policy.parameters()], list(expected), atol=1e-4, rtol=1e-3)


def test_excerpts_of_long_thoughts_have_the_whole_loss_on_average():
    random, thoughts = np.random.default_rng(0), [thought([1] * 500), thought([0, 1]), thought([1] * 900)]
    thoughts = [replace(each, boundaries=each.boundaries[::50]) for each in thoughts]
    scores = [-random.uniform(1, 3, len(each.targets)) for each in thoughts]
    thoughts = [
        replace(each, original=own - random.random(len(own))) for each, own in zip(thoughts, scores, strict=True)
    ]
    gains = random.normal(size=sum(len(each.boundaries) for each in thoughts))

    def loss_and_drift(excerpts):
        own = [
            np.append(whole[each.tokens], whole[each.thought.response_length :])
            for each, whole in zip(excerpts, scores, strict=True)
        ]
        return [*stopping.losses(torch.tensor(np.concatenate(own)), excerpts, gains).values()]

    whole = loss_and_drift([Excerpt(each, np.ones(each.response_length)) for each in thoughts])
    sampled = [[Excerpt.to_train_on(each, random) for each in thoughts] for _ in range(100)]
    assert [len(each.targets) for each in sampled[0]] == [192 + 2 * 10, 7 + 1, 192 + 2 * 18]
    assert np.mean([*map(loss_and_drift, sampled)], 0) == pytest.approx(np.array(whole), 0.015)


@pytest.mark.parametrize(
    ("changes", "packs"),
    [({}, False), ({}, True), ({"kind": "qwen3", "use_sliding_window": True, "sliding_window": 3}, True)],
)
@torch.no_grad()
def test_one_pass_gives_what_greedy_decoding_does_at_every_exit(changes, packs):
    window = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2} if changes else {}
    policy, generator = toys.model(initializer_range=0.5, **changes, **window), np.random.default_rng(0)

    def greedy(ids):
        for _ in range(4):
            ids = [*ids, policy(torch.tensor([ids])).logits[0, -1].argmax().item()]
        return ids[-4:]

    trees, answers, scores = [], [], []
    for each in map(thought, ([0, 1, 1], [1], [1, 0, 0, 1, 1], [1, 1])):
        each = replace(each, token_ids=np.append([0, 7], generator.integers(3, 10, each.response_length)))
        exits, own = [], []
        for place in each.boundaries:
            said, agreed = greedy([*each.token_ids[:place], CLOSING, 7]), generator.integers(4)
            draft = [token if at < agreed else (token + 1) % 10 for at, token in enumerate(said[:3])]
            exits.append(Exit(place, [CLOSING, 7], draft))
            own.append(said[: agreed + 1])
        table = policy(torch.tensor(each.input_ids)[None]).logits[0].log_softmax(1)
        trees, answers = [*trees, Tree(each, exits)], [*answers, own]
        scores.append(table[each.trained - 1, each.targets].numpy())
    assert len({tuple(answer) for own in answers for answer in own}) > 4
    if packs:
        use_own_attention(policy)
    assert takes_layouts(policy) == packs
    found = (learner := learner_of(policy)).read(trees, "")
    assert [own for _, own in found] == answers
    np.testing.assert_allclose(np.concatenate([own for own, _ in found]), np.concatenate(scores), atol=1e-4)
    closings = learner.log_probs_of_closing([tree.thought for tree in trees], "")
    expected = [own[tree.thought.response_length :] for own, tree in zip(scores, trees, strict=True)]
    np.testing.assert_allclose(np.concatenate(closings), np.concatenate(expected), atol=1e-4)


@pytest.mark.parametrize(("packs", "recomputes"), [(False, False), (True, False), (True, True)])
def test_frozen_blocks_run_once_for_each_thought_and_the_gradient_is_the_same(packs, recomputes):
    policy, calls = toys.model(num_hidden_layers=3), []
    if packs:
        use_own_attention(policy)
    choose_trained_weights(policy, LoraSettings(rank=2, top_blocks=1))
    trained = {name: each for name, each in policy.named_parameters() if each.requires_grad}
    assert {name.split(".")[2] for name in trained} == {"2"}
    if recomputes:
        policy.train().gradient_checkpointing_enable({"use_reentrant": False})
    policy.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))

    def gradient(room):
        learner, thoughts = learner_of(policy, room=room), [thought([0, 1, 1]), thought([1]), thought([1, 0, 0, 1])]
        exits = [[Exit(place, [CLOSING, 7, 7], [5, 5, 5]) for place in each.boundaries] for each in thoughts]
        learner.read([*map(Tree, thoughts, exits)], "")
        lessons = [(excerpt(each), each.correct) for each in thoughts]
        calls.clear()
        policy.zero_grad()
        learner.accumulate_gradient(lessons, torch.Tensor.backward, "", False)
        return [each.grad for each in trained.values()], bool(calls)

    (plain, ran), (skipping, ran_again) = gradient(room=0), gradient(room=2**20)
    assert ran and not ran_again and any(each.any() for each in plain)
    torch.testing.assert_close(skipping, plain, atol=1e-6, rtol=1e-4)


def test_frozen_blocks_that_hand_more_to_later_ones_are_not_skipped(capsys):
    policy, lower = toys.model(num_hidden_layers=2), []
    choose_trained_weights(policy, LoraSettings(rank=2, top_blocks=1))
    policy.model.layers[0].mlp.register_forward_hook(lambda _, __, output: lower.append(output))
    policy.model.layers[1].register_forward_hook(lambda _, __, output: output + lower.pop())
    learner = learner_of(policy)
    (read,) = as_read(learner, [thought([0, 1])])
    assert learner.log_probs_of_closing([read], "")[0] == pytest.approx(read.original[-1:], abs=1e-5)
    assert "Skipping the frozen blocks does not fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("grader", "prompt", "ending", "cue"),
    [
        (MathGrader(), "", "\n\n9 * 2 = 18, so she makes $\\boxed{18}$ a day.", Cue("\n\n", "\\boxed{", "}")),
        (MathGrader("last_number"), "", "\nShe makes 18 dollars.", Cue("\n", "\\boxed{", "}")),
        (MathGrader("last_number"), "", "\n18", Cue("\n", "", "")),
        (MathGrader(), "Answer in <answer> tags.", " So <answer>18</answer>", Cue(" ", "<answer>", "</answer>")),
        (MathGrader(), 'End with "Answer: <number>".', "\nIt is 18.\nAnswer: 18", Cue("\n", "Answer: ", "")),
        (MathGrader(), 'Give the number after "####".', "\n9 * 2 = 18\n#### 18", Cue("\n", "#### ", "")),
        (ChoiceGrader(), "", "\nNot A. \\boxed{B}. B is best.", Cue("\n", "\\boxed{", "}")),
        (ExactGrader(), "", "\n\nParis", Cue("\n\n", "", "")),
        (ReferenceVote(), "", "\\boxed{\\frac{1}{2}}", Cue("", "\\boxed{", "}")),
        (MathGrader(), "", "\nI give up.", None),
    ],
)
def test_the_cue_is_the_models_own_mark_and_holds_none_of_its_working(grader, prompt, ending, cue):
    assert cue_in(Attempt("18", f"<think>Hm.</think>{ending}", prompt), "</think>", grader.extract) == cue


def test_with_no_answer_to_go_by_the_cue_is_a_box_after_the_models_own_gap():
    responses, own = ["Hm", "Hm</think> ", "Hm</think>\nSo the"], Cue(" ", "#", "")
    assert usual_cue([None, own, None], responses, "</think>") == own
    assert usual_cue([None] * 3, responses, "</think>") == Cue("\n", "\\boxed{", "}")
    assert usual_cue([None] * 2, responses[:2], "</think>") == Cue("\n\n", "\\boxed{", "}")


def test_the_end_of_a_cue_is_left_to_the_model_where_it_shares_a_token_with_an_answer():
    encode = re.compile(r"\{-|\\boxed|\d+|.").findall
    assert replace(BOX, gap="").split("18", encode) == (["\\boxed", "{"], ["18"])
    assert replace(BOX, gap="").split("-2", encode) == (["\\boxed"], ["{-", "2"])
    assert Cue("", "#", "").split("18", encode) == (["#"], ["18"])


def test_boundaries_are_of_the_kinds_at_which_the_model_closes():
    assert usual_endings([".\n", "}\n", "\n\n", ".\n", ".\n", "."]) == usual_endings([]) == {"\n"}
    assert usual_endings(["=7", "=2", "(+3)"]) == {"0", ")"}
    assert [closing_in([3, 9, 4, 9, 5, 9, 5], closing) for closing in ([9], [9, 5], [6])] == [1, 3, 7]


def test_a_boundary_that_was_not_tried_needs_both_neighbours_to_be_right():
    assert between_neighbours(7, np.array([0, 2, 4, 6]), np.array([0.0, 1, 1, 0])).tolist() == [0, 0, 1, 1, 1, 0, 0]


def test_what_exits_cannot_be_read_with_is_named():
    def reason(words=None, **model):
        return why_unsuited(ModelSettings("toy", **model), words or toys.byte_tokenizer(toys.TEMPLATE), THINK_TAGS)

    assert reason(grader=BySource({"a": ReferenceVote(), "b": ChoiceGrader()})) is None
    assert "Verifier reads none" in reason(grader=BySource({"a": MathGrader(), "b": Verifier(lambda response: True)}))
    assert "CodeGrader reads none" in reason(grader=CodeGrader.__new__(CodeGrader))
    assert "no token of its own" in reason(toys.tokenizer(), grader=MathGrader())
    assert "warm_start" in reason(grader=MathGrader(), warm_start="earlier")


def test_reading_stops_as_soon_as_it_shows_that_exits_are_of_no_use():
    require_useful_exits([thought([0, 1])] * 7, is_last=False)
    with pytest.raises(CRTError, match="no forced answer was right, where 8 of 8"):
        require_useful_exits([thought([0, 1])] * 8, is_last=False)
    with pytest.raises(CRTError, match="no thought"):
        require_useful_exits([thought([1])], is_last=True)
    with pytest.raises(CRTError, match="too few thoughts"):
        require_useful_exits([thought([1, 1], "a"), thought([1, 1], "b")], is_last=True)


def test_a_thought_comes_back_from_its_stored_form():
    first = thought([1, 0, 1, 1])
    again = Thought.from_stored(first.stored)
    assert again.stored == first.stored and again.boundaries.dtype == np.int64
    assert share_needed([again, thought([1, 0])]) == 9 / 11


def test_the_replay_gives_the_accuracy_and_the_length_of_the_policys_stops():
    thoughts = [thought([0, 1, 1], "a"), thought([1, 1], "b"), thought([1], "c")]
    replay = Replay(thoughts, [*map(with_odds, thoughts, [[0, 30], [30], []])], PLAIN)
    assert replay.gain().mean == pytest.approx(-0.5 / 3, abs=1e-4)
    assert replay.length_ratio() == pytest.approx((6 + 5 + 5) / (9 + 7 + 5), abs=1e-4)


def test_giving_up_on_a_thought_that_our_cap_cut_off_is_a_loss():
    thoughts = [thought([0, 0], name, is_cut_off=True) for name in "ab"]
    assert Replay(thoughts, [with_odds(each, [30]) for each in thoughts], PLAIN).gain().mean == pytest.approx(-1, 1e-4)


def test_the_price_moves_halfway_to_where_the_loss_is_just_allowed():
    """Every early stop is wrong, so the loss is the chance of stopping."""
    thoughts = [thought([0, 1], str(name)) for name in range(200)]
    replay = Replay(thoughts, [with_odds(each, [-3]) for each in thoughts], PLAIN)
    for allowance in (0.0, 0.02, 0.15):
        allowed = (math.log((allowance + 1 / 200) / (1 - allowance - 1 / 200)) + 3) / stopping.SHARPNESS
        assert allowed - 0.05 <= 2 * replay.price_change(allowance) <= allowed
    assert (replay.price_change(-0.01), replay.price_change(1)) == pytest.approx((-0.7, 0.175))


def test_the_price_waits_for_a_model_that_has_yet_to_learn_to_stop():
    thoughts = [thought([1, 1], name) for name in "ab"]
    changes = [
        Replay(thoughts, [with_odds(each, [odds]) for each in thoughts], PLAIN).price_change(0) for odds in (-20, -2)
    ]
    assert changes == pytest.approx([0, 0.175])


def test_a_wrong_stop_is_never_trained_beyond_the_reach_of_a_gradient():
    odds = torch.tensor([7.0, 9.0], requires_grad=True)
    stopping.stop_loss(odds, torch.ones(2)).sum().backward()
    assert odds.grad[0] < 0 < odds.grad[1]


def test_a_noisy_gain_earns_less_than_a_sure_one():
    def change(gained, lost):
        endings = [[1, 0]] * gained + [[0, 1]] * lost + [[1, 1]] * (400 - gained - lost)
        thoughts = [thought(each, str(name)) for name, each in enumerate(endings)]
        return Replay(thoughts, [with_odds(each, [0]) for each in thoughts], PLAIN).price_change(0)

    assert change(4, 0) > 0 > change(44, 40)


def test_real_responses_overrule_the_replay_only_beyond_their_own_luck():
    def residuals(surprises, answer_length=0):
        return [Residual(str(name), "", each, 0, answer_length) for name, each in enumerate(surprises)]

    assert flattery([]) == flattery(residuals([-1, 0, 0, 0.5])) == flattery(residuals([0.2] * 50)) == 0
    assert flattery(residuals([-1] * 20 + [0] * 80)) == pytest.approx(0.2 - 1.2816 * 0.0402, abs=1e-3)
    assert flattery(residuals([-1, 0, 0, 0.5]) * 50) == 0  # the same four questions again are no more evidence
    assert (spill(residuals([0], 12)), spill(residuals([0], -12))) == (12, 0)


def test_a_real_response_is_checked_against_its_own_problems_thought():
    thoughts = [thought([1, 1], "a"), thought([0, 1], "b")]
    replay = Replay(thoughts, [with_odds(each, [30]) for each in thoughts], PLAIN)
    batch = toys.rollouts([[9], [4]], [[True], [True]], ids=["b", "unread"])
    batch.responses[0][0].token_ids[2] = CLOSING
    (check,) = replay.residuals(batch, [CLOSING])
    assert check == Residual("b", "", pytest.approx(1, 1e-4), pytest.approx(4, 1e-4), 4)


def test_the_rate_is_higher_for_adapters_on_fewer_blocks():
    forms = [LoraSettings(rank=None), *(LoraSettings(rank=32, top_blocks=top) for top in (None, 99, 4))]
    assert [rate_for(3_075_000_000, 36, each) for each in forms] == [3.4e-5, 3.4e-4, 3.4e-4, 1e-3]


def test_each_pass_meets_every_thought_once():
    phase = Exits(5, reading_steps=2, batches=2, passes=2, lr=None, weights=1, blocks=1)
    met = [place for step in (2, 3, 4, 5) for update in phase.mini_batches(step, 30) for place in update]
    assert sorted(met[:30]) == sorted(met[30:]) == list(range(30)) and met[:30] != met[30:]
    assert [len(phase.mini_batches(step, 600)) for step in (2, 3, 4, 5)] == [30] * 4
    assert len(phase.mini_batches(2, 4)) == 2
    assert [len(replace(phase, steps=steps).mini_batches(3, 600)) for steps in (3, 8)] == [90, 15]
