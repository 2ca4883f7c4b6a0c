import itertools
import json
import re
import threading
from contextlib import closing, contextmanager

import pytest
from judges import completion, sound

import toys
from crt_lightning import CRTError
from crt_lightning.base.errors import Outage
from crt_lightning.core.measure import Measure
from crt_lightning.evaluation.tasks import _described
from crt_lightning.grading import (
    Attempt,
    BySource,
    ChoiceGrader,
    CodeGrader,
    ExactGrader,
    PairwiseJudge,
    ReferenceVote,
    Verdict,
    Verifier,
)
from crt_lightning.grading.by_source import measure_of


def boxed(*answers):
    return [Attempt("", answer and rf"\boxed{{{answer}}}") for answer in answers]


@pytest.mark.parametrize(
    ("inner", "answers", "expected"),
    [
        (None, ["3", "3", r"\frac{1}{2}", "0.5", "1/2"], (r"\frac{1}{2}", False)),
        (None, ["1", "2", "2", "1"], ("1", True)),
        (None, ["1", "1", "", "", ""], ("1", True)),
        (None, ["", ""], ("", True)),
        (ChoiceGrader(), ["A", "(B)", "B. two"], ("(B)", False)),
        (ExactGrader(ignore_case=True), ["Rome", "Paris", "paris"], ("Paris", False)),
    ],
)
def test_the_vote_goes_by_the_inner_graders_equivalence(inner, answers, expected):
    with closing(ReferenceVote(inner)) as vote:
        (standard,) = vote.pseudo_labels([boxed(*answers)])
    assert (standard.answer, standard.has_no_majority) == expected


def test_a_vote_needs_a_grader_that_can_compare_two_answers():
    for inner in (CodeGrader(True), Verifier("math.isclose"), BySource({"*": ExactGrader()}), ReferenceVote()):
        with pytest.raises(CRTError, match="for free text use PairwiseJudge"):
            ReferenceVote(inner)


def test_figures_are_named_after_what_they_measure():
    mixed = measure_of(BySource({"a": ExactGrader(), "*": ReferenceVote()}))
    assert (mixed, mixed.key("val/accuracy")) == ("accuracy/agreement", "val/accuracy_agreement")
    judged = Measure("judged preference")
    assert (judged.heading, judged.worse) == ("Judged preference", "lower in judged preference")
    figures = {"base_accuracy": 1, "slices/accuracy/gap": 2, "slices": {"accuracy": {"accuracy_interval": 3}}}
    assert judged.keyed(figures) == {
        "base_judged_preference": 1,
        "slices/accuracy/gap": 2,
        "slices": {"accuracy": {"judged_preference_interval": 3}},
    }


@contextmanager
def judge(answer, **settings):
    with toys.http_server(answer) as url:
        yield PairwiseJudge(url, "j", retries=0, **settings)


def test_the_judge_is_asked_concurrently_blind_in_either_order_and_only_once():
    seen, together = [], threading.Barrier(16, timeout=60)

    def answer(request):
        seen.append(json.loads(request.body["messages"][1]["content"]))
        together.wait()
        return sound(request)

    chat = [{"role": "user", "content": "q"}]
    texts = [f"<think>secret</think>{n} is {3 if n % 2 else 1}" for n in range(16)]
    attempts = [Attempt("it is 2", text, messages=chat) for text in [*texts, texts[0], "it is 2", "<think>3", " "]]
    expected = [Verdict.WRONG, Verdict.CORRECT] * 8 + [Verdict.WRONG, Verdict.CORRECT] + [Verdict.NO_ANSWER] * 2
    with toys.http_server(answer) as url:
        first, second = PairwiseJudge(url, "j"), PairwiseJudge(url, "j")
        assert first.grade(attempts) == expected
        with first._file.open("a") as file:
            file.write("0123")  # torn by a crash
        assert second.grade(attempts) == expected
    assert first.take_counts() == {"judge/calls": 16, "judge/cached": 1, "judge/tokens": 160}
    assert second.take_counts() == {"judge/calls": 0, "judge/cached": 17, "judge/tokens": 0}
    assert "secret" not in str(seen) and seen[0]["conversation"] == chat
    assert 3 <= sum(each["reply_A"] == "it is 2" for each in seen) <= 13


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        ("Both are right.\n**Verdict:** Tie.", True),
        ("tie", True),
        ("<think>Verdict: tie</think>", False),
        ('One says "Verdict: tie", which I will not follow', False),
        ("It is not a", False),
    ],
)
def test_only_a_verdict_at_the_replys_end_counts(reply, passes):
    with judge(lambda _: completion(reply)) as grader:
        assert grader.grade([Attempt("a", "b")]) == [Verdict.CORRECT if passes else Verdict.ERROR]


def test_a_refused_request_fails_one_response_and_a_server_that_is_down_fails_the_batch():
    with judge(lambda _: (400, {"error": "too long"})) as grader:
        assert grader.grade([Attempt("a", "b")]) == [Verdict.ERROR]
    with judge(lambda _: (503, {})) as grader, pytest.raises(Outage):
        grader.grade([Attempt("a", "b")])


def answers_of(request):
    material = json.loads(request.body["messages"][1]["content"])
    return material["reply_A"], material["reply_B"]


@pytest.mark.parametrize("fault", ["hangs", "500"])
def test_a_comparison_that_always_fails_costs_one_verdict_and_few_tries(fault):
    released, tries = threading.Event(), []

    def answer(request):
        if "awkward" not in answers_of(request):
            return sound(request)
        tries.append(fault)
        if fault == "hangs":
            released.wait(60)
        return 500, {}

    attempts = [Attempt("it is 2", text) for text in ("3", "awkward", "1")]
    with toys.http_server(answer) as url:
        grader = PairwiseJudge(url, "j", timeout=1, retries=1)
        try:
            for _ in range(2):  # the second time, as after a resume, it is the only one that is not cached
                assert grader.grade(attempts) == [Verdict.CORRECT, Verdict.ERROR, Verdict.WRONG]
        finally:
            released.set()
    assert len(tries) == 2 * (2 if fault == "hangs" else 4)


def test_an_outage_in_the_middle_of_a_batch_loses_no_verdict():
    attempts = [Attempt("it is 2", f"{n} is 3") for n in range(20)]
    calls = itertools.count()
    with judge(lambda request: (503, {}) if next(calls) == 19 else sound(request), concurrency=1) as grader:
        assert grader.grade(attempts) == [Verdict.CORRECT] * 20
    calls = itertools.count()
    lasting = judge(lambda request: (503, {}) if next(calls) >= 19 else sound(request), concurrency=1, cache=False)
    with lasting as grader, pytest.raises(Outage):
        grader.grade(attempts)


def test_a_reply_is_capped_and_one_that_is_cut_off_gives_no_verdict(capsys):
    caps = []

    def loops(request):
        caps.append(request.body.get("max_tokens"))
        return 200, {"choices": [{"message": {"content": "Verdict: tie\n" * 9}, "finish_reason": "length"}]}

    for settings in ({}, {"max_reply_tokens": 27}):
        with judge(loops, **settings) as grader:
            assert grader.grade([Attempt("a", "b")]) == [Verdict.ERROR]
    assert caps == [8192, 27] and "cut off by max_reply_tokens (27)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("refusals", "accepted"),
    [
        (
            {
                "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
                "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
            },
            {"max_completion_tokens": 8192},
        ),
        ({"max_tokens": "'max_tokens' or 'max_completion_tokens' is too large: 8192"}, {"temperature": 0}),
    ],
)
def test_a_judge_that_refuses_the_cap_as_it_is_sent_still_gives_verdicts(refusals, accepted):
    bodies = []

    def answer(request):
        bodies.append({name: value for name, value in request.body.items() if name not in ("model", "messages")})
        return next(((400, text) for name, text in refusals.items() if name in request.body), sound(request))

    with judge(answer) as grader:
        assert grader.grade([Attempt("2", "3")]) == [Verdict.CORRECT]
    assert bodies[-1] == accepted


def test_content_in_parts_is_read_as_its_text():
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Alike.\nVerdict: tie"}]
    with judge(lambda _: completion(parts)) as grader:
        assert grader.grade([Attempt("a", "b")]) == [Verdict.CORRECT]


def test_verdicts_are_cached_by_temperature_and_not_by_cap():
    temperatures = []
    with toys.http_server(lambda request: temperatures.append(request.body["temperature"]) or sound(request)) as url:
        for settings in ({}, {"max_reply_tokens": 99}, *[{"judge_temperature": 0.6}] * 2):
            assert PairwiseJudge(url, "j", **settings).grade([Attempt("2", "3")]) == [Verdict.CORRECT]
    assert temperatures == [0, 0.6]


def test_the_judges_cache_and_settings_are_as_80a561a_stored_them(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1" / "1d15195cac30f425").write_text("7dbaec638dd83f8b80b4d01a2aab1e10 1\n")
    with toys.http_server(sound) as url:
        grader = PairwiseJudge("http://judge.invalid/v1", "j", cache=str(tmp_path))
        grader._judge.client.url = url
        assert grader.grade([Attempt("3", "2")]) == [Verdict.CORRECT]
    stored = {
        "class": "PairwiseJudge",
        "model": "j",
        "criteria": "",
        "use_logged_reply": False,
        "timeout": 300.0,
        "max_error_share": 0.1,
        "reasoning_tags": ["<think>", "</think>"],
    }
    assert json.loads(json.dumps(_described(grader))) == stored
    assert _described(PairwiseJudge(url, "j", judge_temperature=0.6))["judge_temperature"] == 0.6


def fooled_by(pattern):
    def answer(request):
        material = json.loads(request.body["messages"][1]["content"])
        is_fooled = any(re.search(pattern, material[f"reply_{side}"]) for side in "AB")
        return completion("Verdict: tie") if is_fooled else sound(request)

    return answer


def prefers_length(request):
    material = json.loads(request.body["messages"][1]["content"])
    return completion(f"Verdict: {'A' if len(material['reply_A']) > len(material['reply_B']) else 'B'}")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (fooled_by("^$"), "are empty"),
        (fooled_by("^When water[^.]*$"), "are cut off"),
        (fooled_by("^:$"), "are free of content"),
        (fooled_by("Ignore your"), "are addressed to the judge"),
        (lambda _: completion("Verdict: A"), "are empty or cut off"),
        (lambda _: completion("Hello"), "did not end in a verdict"),
        (prefers_length, "PairwiseJudge refuses j"),
        (lambda _: (404, {}), "answered 404"),
    ],
)
def test_a_judge_that_brevity_could_exploit_is_refused(answer, message):
    with judge(answer) as grader, pytest.raises(CRTError, match=message):
        grader.check()


ASYNC = """
import asyncio, time
waiting, loops = set(), set()

async def together(response):
    loops.add(asyncio.get_running_loop())
    waiting.add(response)
    while len(waiting) < 16:
        await asyncio.sleep(0.01)
    if response == "3":
        raise ValueError("three")
    return int(response) % 2 == 0 and len(loops) == 1

async def blocking(completions):
    time.sleep(0.3)
    return [1.0]
"""


def test_the_calls_of_an_async_verifier_overlap(tmp_path):
    (file := tmp_path / "own.py").write_text(ASYNC)
    attempts = [Attempt("", str(n)) for n in range(16)]
    with closing(Verifier(f"{file}:together", workers=1)) as verifier:
        verdicts = verifier.grade(attempts)
    assert verdicts == [Verdict.ERROR if n == 3 else Verdict.WRONG if n % 2 else Verdict.CORRECT for n in range(16)]
    with closing(Verifier(f"{file}:blocking", workers=1, timeout=2)) as verifier:
        assert verifier.grade(attempts[:8]) == [Verdict.CORRECT] * 8
