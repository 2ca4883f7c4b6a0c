"""The decision to ship. `pytest -s` prints the rates that the manual quotes."""

import numpy as np
import pytest

import saved
import toys
from crt_lightning import report, select
from crt_lightning.compare import gate
from crt_lightning.core.condition import Condition

RULE = gate.Rule()
PRICES = {"price_in": 1, "price_out": 4, "requests_per_day": 1e6, "price_gpu_hour": 3}


def spread_loss(draw, questions, losses):
    skill = draw.beta(1.6, 0.4, questions)
    return (draw.binomial(16, skill * (1 - np.array(losses)[:, None] / 0.8)) - draw.binomial(16, skill)) / 16


def rare_loss(draw, questions, losses):
    return -1.0 * (draw.random((len(losses), questions)) < np.array(losses)[:, None])


def samples(changes):
    return [[gate.Sample(each)] for each in changes]


def chosen(changes, rule=RULE):
    """As `select` does it. Later checkpoints are shorter."""
    count, split = len(changes), round(changes.shape[1] * rule.reserve)
    if count == 1 or not split:
        passes = gate.bounds_and_passes(samples(changes), rule, None)[1]
    else:
        order = gate.safest_first(changes[:, split:].mean(1), range(count, 0, -1), [False] * count, rule)
        passes = gate.bounds_and_passes(samples(changes[:, :split]), rule, order)[1]
    return max(np.flatnonzero(passes), default=None)


def rates(model, questions, losses, trials=1000, rule=RULE):
    """How often an unharmed checkpoint is chosen, and how often one that is over the margin."""
    draw = np.random.default_rng(2026)
    picks = [chosen(model(draw, questions, losses), rule) for _ in range(trials)]
    lost = np.array([np.nan if pick is None else losses[pick] for pick in picks])
    print(f"{model.__name__}, {questions} questions, {losses}: {np.mean(lost == 0):.1%}, {np.mean(lost > 0.02):.1%}")
    best = max(np.flatnonzero(np.equal(losses, 0)), default=-1)
    print(f"  the shortest of the unharmed: {picks.count(best) / trials:.1%}")
    return np.mean(lost == 0), np.mean(lost > 0.02)


@pytest.mark.parametrize(
    "losses",
    [[0] * 12, [0] + [0.05] * 11, [0.0201] * 5 + [0] + [0.0201] * 6, [0] * 6 + [0.0201, 0.03, 0.04, 0.05, 0.06, 0.07]],
)
def test_an_unharmed_checkpoint_among_12_is_chosen_half_the_time_on_500_questions(losses):
    right, wrong = rates(spread_loss, 500, losses)
    assert right >= 0.5 and wrong <= 0.05


@pytest.mark.parametrize("model", [spread_loss, rare_loss])
@pytest.mark.parametrize(("questions", "checkpoints"), [(30, 1), (200, 1), (200, 12), (500, 12), (2000, 12)])
def test_a_loss_just_over_the_margin_passes_at_most_5_percent_of_the_time(model, questions, checkpoints):
    """The hardest case is a rare loss that none of 150 tested questions shows: 0.9799 ** 150 is 4.8%."""
    trials = 8000 if (model, questions, checkpoints) == (rare_loss, 200, 12) else 500
    assert rates(model, questions, [0.0201] * checkpoints, trials)[1] <= 0.05 + 2 * (0.05 * 0.95 / 8000) ** 0.5


def test_the_test_is_not_needlessly_cautious_and_holds_without_a_split():
    assert 0.02 < rates(rare_loss, 20_000, [0.0201], trials=2000)[1] <= 0.05
    assert rates(spread_loss, 1000, [0.0201] * 12, trials=300, rule=gate.Rule(reserve=0))[1] <= 0.05


@pytest.mark.parametrize("questions", [2, 3, 5, 10, 50, 500])
def test_a_slice_at_its_margin_is_seldom_called_worse(questions):
    draw = np.random.default_rng(2026)
    for model in (spread_loss, rare_loss):
        blocks = [gate.is_clearly_under(-0.05, *samples(model(draw, questions, [0.05])), 0.05) for _ in range(1000)]
        assert np.mean(blocks) <= 0.055


def test_the_advised_number_of_questions_settles_it():
    needed = round(gate.questions_to_pass(2 * 0.8 * 0.2 * 2 / 3 / 16, RULE))  # the variance of spread_loss
    assert 0.75 < rates(spread_loss, needed, [0])[0] < 0.85


def test_the_commands_name_the_shortest_that_holds(command, tmp_path):
    run = saved.save_run(tmp_path / "run", {0: (0.8, 100), 10: (0.8, 70), 20: (0.8, 50), 30: (0.5, 20)}, questions=400)
    output = command("select", run)
    assert "Ship this: run step 20 is 50% shorter" in output and output.endswith("\nexports/step-20\n")
    verdict = command("report", run, "--out", tmp_path / "r.html")
    assert verdict.startswith("Ship this: run step 20") and "300 questions that were kept for the test" in verdict
    assert [each.status for each in select(run).candidates] == ["passes", "passes", "less accurate"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({0: (0.8, 100), 1: (0.8, 10)}, "About 110 more questions should settle it"),
        ({0: (0.8, 100), 1: (0.5, 10)}, "Do not ship: run step 1 is shorter, but less accurate"),
        ({0: (0.5, 100), 1: (0.9, 120)}, "Do not ship: run step 1 is no shorter"),
        ({0: (0.5, 1000), 1: (0.9, 998)}, "Do not ship: run step 1 is no shorter"),
        ({0: (0.0, 100), 1: (0.0, 10)}, "Cannot tell yet: no model gets any question right"),
    ],
)
def test_select_says_why_nothing_is_chosen(command, tmp_path, steps, message):
    assert message in command("select", saved.save_run(tmp_path / "run", steps), status=3)


def test_the_questions_that_were_asked_for_are_enough(tmp_path):
    steps = {0: (0.8, 100), 1: (0.8, 10), 2: (0.8, 9)}
    first = select(saved.save_run(tmp_path / "few", steps))
    assert first.decision == "cannot tell yet"
    assert select(saved.save_run(tmp_path / "more", steps, 40 + first.more_questions)).decision == "ship this"


def customers(path, steps):
    """A step has the accuracy of the small customer's 12 questions, of the tiny one's 2, and of the 586 others."""
    sizes, names = [12, 2, 586], ["small", "tiny", "large"]
    for step, (*accuracies, length) in steps.items():
        correct = np.arange(100) < 100 * np.repeat(accuracies, sizes)[:, None]
        folder = path / (f"step-{step}" if step else "base")
        saved.save(folder, {"own": (correct, np.full(correct.shape, length))}, "run", step or None, not step)
        rows = toys.read_rows(folder / "own/questions.jsonl")
        columns = ({"columns": {"customer": str(name)}} for name in np.repeat(names, sizes))
        toys.write_rows(folder / "own/questions.jsonl", map(dict.__or__, rows, columns))
    return path


def test_a_ruined_slice_blocks_a_checkpoint_that_is_better_on_the_mean(tmp_path):
    run = customers(tmp_path / "run", {0: (0.92, 0.9, 0.7, 100), 2: (0, 0.9, 0.8, 53)})
    verdict = report(run, tmp_path / "r.html").verdict
    assert verdict.startswith("Do not ship") and "customer small (92% to 0% on 12 questions)" in verdict
    customers(run, {1: (0.92, 0.5, 0.7, 70)})
    choice = select(run, by="customer")
    assert choice.chosen.step == 1 and "Too small to tell" in choice.explanation
    assert "points: customer tiny (90% to 50% on 2 questions), customer small" in choice.explanation


def test_a_gain_on_one_benchmark_does_not_hide_the_collapse_of_another(tmp_path):
    def results(name, first, second, length, questions=300):
        return saved.save(
            tmp_path / name, {"a": saved.steady(300, first, length), "b": saved.steady(questions, second, length)}, name
        )

    explanation = select([results("old", 0.9, 0.4, 100), results("new", 0.5, 0.8, 50)]).explanation
    assert explanation.startswith("Do not ship") and "benchmark a (90% to 50%" in explanation
    assert (
        "b, with only 9" in select([results(name, 0.9, 0.4, n, 9) for name, n in (("c", 100), ("d", 50))]).explanation
    )


def with_free(path, free, **steps):
    run = saved.save_run(path, {0: (0.8, 100), **{int(name[1:]): each for name, each in steps.items()}}, questions=400)
    results = {"gsm8k": saved.steady(400, *free)}
    saved.save(
        run / "free-baselines/b", results, "start", is_base=True, described={"condition": Condition(thinking_budget=40)}
    )
    return run


@pytest.mark.parametrize(
    ("free", "trained", "step", "advises_against_training"),
    [
        ((0.8, 50), (0.8, 70), None, True),
        ((0.8, 50), (0.8, 49), None, True),
        ((0.8, 50), (0.3, 20), None, True),
        ((0.8, 50), (0.8, 40), 1, False),
        ((0.5, 20), (0.8, 70), 1, False),
    ],
)
def test_a_free_setting_wins_unless_training_does_clearly_better(
    tmp_path, free, trained, step, advises_against_training
):
    choice = select(with_free(tmp_path / "run", free, s1=trained))
    assert choice.chosen.step == step and bool(choice.chosen.setting) == advises_against_training
    assert ("do not train; use this setting: end the reasoning at 40" in choice.explanation) == advises_against_training


def test_a_sweep_in_another_dtype_is_still_free_and_one_of_another_model_is_not(tmp_path):
    file = with_free(tmp_path / "run", (0.8, 51), s1=(0.8, 50)) / "free-baselines/b/model.json"
    file.write_text(file.read_text().replace("start None", "another hash"))
    assert "do not train" in select(tmp_path / "run").explanation
    file.write_text(file.read_text().replace("start", "other"))
    assert "are not free" in select(tmp_path / "run").explanation


def test_each_sweeps_copy_of_the_base_and_its_settings_counts_once(tmp_path):
    runs = [with_free(tmp_path / name, (0.8, 50), s1=(0.8, 40)) for name in "ab"]
    assert [each.label for each in select(runs).candidates] == ["a step 1", "start, thinking budget 40", "b step 1"]


def test_money_is_counted_from_both_prices_and_training_earns_only_what_the_free_setting_does_not(tmp_path):
    run = with_free(tmp_path / "run", (0.8, 60), s1=(0.8, 40))
    text = report(run, tmp_path / "r.html", **PRICES, gpu_hours=400).text
    # A request has 30 tokens in, and 100, 60 or 40 out.
    assert "goes from 0.43 to 0.19 (-56%)" in text and "saves 7,200.00 a month" in text
    assert "costs 1,200.00, and against start, thinking budget 40, pays for itself in 15.0 days" in text
    assert "0.00054" in text and "0.00024" in text  # a correct answer
    assert "Give --gpu_hours" in report(run, tmp_path / "r.html", **PRICES).text
    assert "1,000 requests" not in report(run, tmp_path / "r.html").text


def test_the_verdict_tells_of_cut_off_responses_and_of_another_decoding_than_the_runs(tmp_path):
    run = saved.save_run(tmp_path / "run", {0: (0.8, 100), 1: (0.8, 50)}, questions=200)
    ending = "0.25 of an output token. The margin of 2 points was set with --margin."
    assert select(run, margin=0.02).explanation.endswith(f"costs 47% less, if an input token costs {ending}")
    for path in run.glob("*/gsm8k/responses.jsonl"):
        toys.write_rows(path, [row | {"truncated": row["sample"] > 7} for row in toys.read_rows(path)])
    (run / "run.json").write_text('{"decoding": {"max_tokens": 9, "temperature": 1, "top_p": 1}}')
    explanation = select(run, production_cap=100).explanation
    assert "cut off 20% of its responses" in explanation and "promise at temperature 1 and top-p 1" in explanation
