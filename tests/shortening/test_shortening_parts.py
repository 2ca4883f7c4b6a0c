"""The choices that `shorten` makes: columns, the grader, the cap, and the shares of the time."""

import re
from dataclasses import asdict, astuple, replace
from datetime import timedelta

import pytest

import toys
from crt_lightning import CRTError
from crt_lightning.callbacks import EarlyExits, TokenPrice
from crt_lightning.compare.gate import Rule
from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import ACCURACY
from crt_lightning.grading import Attempt
from crt_lightning.settings.run import DataSettings, ModelSettings, RunSettings, TrainerSettings
from crt_lightning.settings.shortening import ShortenSettings
from crt_lightning.shortening import budget, findings
from crt_lightning.shortening.findings import Declined, FreeSetting, Survey
from crt_lightning.shortening.graders import suited_to
from crt_lightning.shortening.method import ExitsSize, Method, method_for
from crt_lightning.shortening.request import Request
from crt_lightning.shortening.rows import Columns, kind_of_answers
from crt_lightning.shortening.survey import usual_cap
from crt_lightning.training.planner import Circumstances

SURVEY = Survey(
    64, 0.9, 0.06, 100.0, 98.0, 0.0, 0.0, 0.0, 512, 256, seconds_a_response=1.0, seconds_a_batch=10, seconds_taken=0
)
ESSAY = "In 1789 much happened. " + "It is a long story, with many causes and many effects. " * 3


@pytest.mark.parametrize(
    ("time", "seconds"), [("2h", 7200), ("1h30m", 5400), ("1.5 hours", 5400), ("45 min", 2700), (timedelta(1), 86400)]
)
def test_times(time, seconds):
    assert ShortenSettings("model", "data", "out", time=time).seconds == seconds


@pytest.mark.parametrize("time", ["90", "1:30", "2 weeks", "0m"])
def test_a_time_that_is_unclear_is_refused(time):
    with pytest.raises(CRTError, match="--time"):
        ShortenSettings("model", "data", "out", time=time)


@pytest.mark.parametrize(
    ("row", "question", "answer", "kind"),
    [
        ({"question": "a?", "answer": "1/2"}, None, "answer", "maths"),
        ({"Input": "a?", "Target": 4.0}, "Input", "Target", "maths"),
        ({"question": "a?", "choices": ["x", "y"], "answer": 1}, None, "answer", "letters"),
        ({"question": "a?", "answer": "New York City"}, None, "answer", "text"),
        ({"instruction": "Add.", "input": "1 2", "target": "3"}, None, "target", None),
        ({"model": "m", "input": "a?"}, None, "", None),
        ({"messages": [{"role": "user", "content": "a?"}]}, None, "", None),
    ],
)
def test_columns_and_the_kind_of_answers(row, question, answer, kind, tmp_path):
    found = Columns.of(DataSettings(train_files=[str(toys.write_rows(tmp_path / "rows.jsonl", [row]))]))
    assert (found.settings.question_column, found.answer) == (question, answer)
    assert not kind or kind_of_answers(found.settings) == kind


@pytest.mark.parametrize(
    ("kind", "response", "grader"),
    [
        ("maths", "so \\boxed{4}", "maths"),
        ("maths", "so she has 4 apples.", "last number"),
        ("letters", "B", "letters"),
        ("none", "<think>hm</think>\\boxed{4}", "none"),
        ("none", f"{ESSAY} So she has 4 apples.", "vote on last number"),
        ("none", "<think>Is it 1 or 2?</think>positive", "vote on text"),
    ],
)
def test_the_grader_follows_how_the_base_answers(kind, response, grader):
    assert suited_to(kind, [Attempt("", response)] * 16) == grader


def test_a_vote_on_essays_is_declined():
    with pytest.raises(Declined, match="PairwiseJudge"):
        suited_to("none", [Attempt("", ESSAY)] * 16)


def test_the_cap_spares_right_responses_and_not_a_rambling_wrong_one():
    assert usual_cap([100] * 99 + [4000], [True] * 99 + [False]) == 160
    assert usual_cap([100] * 99 + [400], [True] * 100) == 608


@pytest.mark.parametrize(("seconds", "size"), [(60, (100, 1)), (4000, (600, 1)), (20_000, (1000, 3)), (1e9, (1000, 8))])
def test_the_verdict_takes_more_questions_before_more_responses(seconds, size):
    found = budget.verdict_size(SURVEY, 1000, seconds, cap=512, is_greedy=False)
    assert (found.questions, found.samples) == size
    assert budget.verdict_size(SURVEY, 1000, seconds, cap=512, is_greedy=True).samples == 1


def test_the_outlook_agrees_with_the_number_of_questions_that_it_names():
    def least(questions):
        return budget.VerdictSize(questions, 8, 512, 0).least_change(SURVEY, Rule(margin=0.01))

    enough = budget.VerdictSize(100, 8, 512, 0).questions_for_a_tie(SURVEY, Rule(margin=0.01))
    assert least(enough) < 0 < least(enough // 4)


def test_the_time_that_a_refusal_names_is_enough_and_allows_for_slow_small_batches():
    for a_batch, advised in ((1, 14), (100, 26)):
        with pytest.raises(Declined, match=rf"too little time.* needs about {advised}m\."):
            budget.require_time(60, 10, 1.0, a_batch)
        budget.require_time(advised * 60, 10, 1.0, a_batch)


@pytest.mark.parametrize("has_reasoning", [False, True])
@pytest.mark.parametrize("growth", [1, 2.3, 16])
def test_the_time_that_a_probe_advises_covers_the_survey_and_the_job_with_whole_responses(has_reasoning, growth):
    with pytest.raises(Declined, match=rf"takes about {round(100 * growth)} seconds") as refusal:
        budget.require_time_to_survey(7200, 780, 100, 570, has_reasoning, growth)
    assert ("guesses" in str(refusal.value)) == (growth > 1)
    hours, minutes = re.search(r"needs about (\d+)h(\d*)", str(refusal.value)).groups("0")
    advised, a_response = 3600 * int(hours) + 60 * int(minutes or 0), 100 * growth
    questions = budget.questions_to_survey(advised, a_response, has_reasoning, votes=0)
    spent = 780 + questions * findings.SAMPLES * (4 if has_reasoning else 2) * a_response
    survey = replace(SURVEY, seconds_a_response=a_response, seconds_a_batch=570 * growth, seconds_taken=spent)
    left = budget.time_for_training(advised, spent, budget.verdict_size(survey, 1000, advised, 512, is_greedy=False))
    assert left >= budget.FEWEST_TRAINED * budget.COST_OF_TRAINING * a_response


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"accuracy": 0.0}, "no accuracy to guard.*It needs 2%"),
        ({"accuracy": 1.0}, "sometimes gets wrong"),
        ({"length": 3.0, "beyond_answer": 2.0}, "no thinking to cut.*It needs 10"),
        ({"no_majority": 0.7}, "no majority answer to 70%"),
    ],
)
def test_a_model_with_nothing_to_learn_is_declined(changes, reason):
    def require_all(survey):
        findings.require_something_to_learn(survey, ACCURACY)
        findings.require_some_mistakes(survey, ACCURACY)

    require_all(SURVEY)
    with pytest.raises(Declined, match=reason):
        require_all(replace(SURVEY, **changes))


def test_a_free_setting_must_save_much_and_seem_to_lose_little():
    lossy, slight, good = (FreeSetting({}, *figures) for figures in [(-0.02, 0.9), (0.01, 0.2), (-0.005, 0.5)])
    assert findings.good_free_setting(replace(SURVEY, free=[lossy, slight]), 0.01) is None
    assert findings.good_free_setting(replace(SURVEY, free=[lossy, slight, good]), 0.01) is good


def test_the_survey_says_where_a_free_setting_lost_by_giving_no_answer():
    unboxed = FreeSetting(Condition("Be brief.").to_stored(), -0.19, 0.53, unanswered=0.21)
    wrong = FreeSetting(Condition(thinking_budget=9).to_stored(), -0.19, 0.53, unanswered=0.05)

    def words(*free):
        return findings.survey_in_words(replace(SURVEY, unanswered=0.04, free=free), ACCURACY, "temperature 1")

    *_, first, second, advice = words(unboxed, wrong).splitlines()
    assert first.endswith("53% shorter, 21% with no answer that the grader can find") and second.endswith("shorter")
    assert "--model.grader" in advice and "--model.grader" not in words(wrong)


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    folder = toys.save(tmp_path_factory.mktemp("model"), words=toys.byte_tokenizer(toys.TEMPLATE))

    def choose(seconds, *flags, rows=2000, thinking=80, cut_off=0.0, **case):
        request = Request.of(ShortenSettings(folder, "rows.jsonl", "out"), flags, {})
        survey = replace(SURVEY, thinking=thinking, cut_off=cut_off)
        return method_for(request, request.settings, survey, Circumstances(rows, 10**6, **case), seconds)

    return choose


def test_the_method_follows_the_time_and_the_rows(choose):
    assert choose(10**6).name == "crt_steady"
    assert choose(10**6, rows=400).name == choose(150_000).name == "crt_exits and then crt_steady"
    assert choose(10**6, rows=300).name == choose(50_000).name == "crt_exits"
    assert choose(10**6, rows=400).exits.thoughts == 192
    default = EarlyExits()
    usual = ExitsSize(32, default.batches, default.learning_steps, default.passes, default.reading_steps, None)
    assert choose(8000).exits == usual
    for seconds in (600, 1500, 4000, 8000):
        method = choose(seconds, "--trainer.callbacks.AccuracyGuard.epsilon=0.01")
        assert method.name == "crt_exits" and 0.5 * seconds < method.exits.seconds(SURVEY, 1) <= seconds
        assert Method.from_stored(asdict(method)) == method


@pytest.mark.parametrize(
    ("seconds_a_response", "devices", "batch_size", "steps"),
    [(0.1, 1, 32, 2), (4, 1, 32, 4), (4, 2, 32, 2), (60, 1, 32, 8), (60, 1, 8, 32), (0.1, 1, 256, 1)],
)
def test_a_slow_sampler_reads_the_same_thoughts_in_more_steps(seconds_a_response, devices, batch_size, steps):
    survey = replace(SURVEY, seconds_a_response=seconds_a_response)
    size = ExitsSize(32, 8, 6, 8.0).with_batches_of(batch_size, survey, devices)
    assert (size.reading_steps, size.thoughts) == (steps, 256)
    given = RunSettings(model=ModelSettings("m"), trainer=TrainerSettings(callbacks=[TokenPrice()]))
    (exits,) = Method("", "", size).applied_to(given).trainer.callbacks
    assert (exits.batches, exits.reading_steps, exits.own_steps) == (256 // batch_size, steps, size.steps)


def test_a_large_model_in_little_time_gets_adapters_on_its_top_blocks_and_more_thoughts(choose):
    method = choose(1500, needs_adapters=True)
    assert method.exits.thoughts > choose(1500).exits.thoughts and method.exits.seconds(SURVEY, 1) <= 1500
    lora = method.applied_to(RunSettings(model=ModelSettings("m"), trainer=TrainerSettings(callbacks=[]))).model.lora
    assert (lora.rank, lora.top_blocks) == (32, 4)
    for unchanged in (choose(8000, needs_adapters=True), choose(1500, "--model.lora.rank=8", needs_adapters=True)):
        assert not unchanged.exits.top_blocks


@pytest.mark.parametrize(
    ("flags", "thinking", "reason"),
    [
        ([], 10, "10% of a response is thought"),
        (["--model.grader=Verifier", "--model.grader.function=math.isfinite"], 80, "Verifier reads none"),
        (["--data.guard_fraction=0"], 80, "exits need rows for the guard"),
        (["--config=methods/crt_steady"], 80, "you have named it"),
        (["--trainer.max_steps=9"], 80, "given settings for it"),
    ],
)
def test_exits_are_passed_over_with_the_reason(choose, flags, thinking, reason):
    method = choose(5000, *flags, thinking=thinking)
    assert not method.exits and reason in method.reason


def test_exits_are_passed_over_where_the_cap_cuts_off_most_responses(choose):
    assert choose(5000, cut_off=0.5).exits
    method = choose(5000, cut_off=0.6)
    assert not method.exits and "the cap cuts off 60%" in method.reason


def test_exits_that_the_user_named_keep_their_size(choose):
    method = choose(600, "--config=methods/crt_exits", "--trainer.callbacks.EarlyExits.passes=2")
    assert astuple(method.exits) == (32, 8, 6, 2, 2, None) and not method.has_grpo
