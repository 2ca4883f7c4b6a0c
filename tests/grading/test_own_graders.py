import json
import os
import time
from contextlib import closing
from dataclasses import dataclass

import pytest

from crt_lightning import CRTError
from crt_lightning.grading import Attempt, BySource, ChoiceGrader, ExactGrader, Grader, MathGrader, Verdict, Verifier

RIGHT, WRONG = Verdict.CORRECT, Verdict.WRONG


def plain(response, answer, level):
    return response == answer and level == 3


async def awaited(response, columns):
    return float(response == "yes" and columns["level"] == 3)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    right = (data_source, extra_info) == ("quiz", {"index": 0}) and solution_str in ground_truth["target"]
    return {"score": 1.0 if right else 0.1}


def trl_reward(prompts, completions, completion_ids, **kwargs):
    assert prompts == [[{"role": "user", "content": "Well?"}]] and completion_ids == [[5]]
    return [2.0 * (turns[0]["content"] == gold) for turns, gold in zip(completions, kwargs["solution"], strict=True)]


def trl_text_reward(completions, **kwargs):
    return [float(text.startswith("y")) for text in completions]


def unruly(response):
    if response == "hang":
        time.sleep(600)
    if response == "die":
        os._exit(1)
    return {"yes": True, "pass": None, "words": "good"}[response]


def verdicts(function, responses, columns=None, **settings):
    attempts = [Attempt("yes", text, "", "Well?", "quiz", columns or {}, [5]) for text in responses]
    with closing(Verifier(f"{__file__}:{function}", workers=1, **settings)) as grader:
        return grader.grade(attempts)


@pytest.mark.parametrize(
    ("function", "columns"),
    [
        ("plain", {"level": 3}),
        ("awaited", {"level": 3}),
        ("compute_score", {"reward_model": {"ground_truth": {"target": ["yes"]}}, "extra_info": {"index": 0}}),
        ("trl_reward", {"solution": "yes"}),
        ("trl_text_reward", {"prompt": "Well?"}),
    ],
)
def test_each_style_of_function_gets_its_arguments(function, columns):
    assert verdicts(function, ["yes", "no"], columns) == [RIGHT, WRONG]


def test_a_function_that_hangs_dies_or_raises_costs_one_response(capsys):
    found = verdicts("unruly", ["what", "hang", "die", "pass", "yes"], timeout=2)
    assert found == [Verdict.ERROR, Verdict.TIMEOUT, Verdict.ERROR, Verdict.NO_ANSWER, RIGHT]
    assert "failed on 3 of 5 responses, first on one to 'Well?': KeyError: 'what'" in capsys.readouterr().err


def test_only_a_function_that_keeps_raising_stops_the_run():
    assert verdicts("unruly", ["what"] * 16 + ["yes"] * 48).count(RIGHT) == 48
    with pytest.raises(CRTError, match=r"(?s)KeyError.*max_error_share"):
        verdicts("unruly", ["what"] * 17 + ["yes"] * 47)


@pytest.mark.parametrize(
    ("function", "message"), [("absent", "cannot load"), ("plain", "asks for level"), ("unruly", "returned 'good'")]
)
def test_a_function_that_does_not_fit_is_refused_at_once(function, message):
    with pytest.raises(CRTError, match=message):
        verdicts(function, ["words"])


def test_exact_match():
    right = ["New  York\n", r"<think>Rome</think>So \boxed{\text{New York}}.", "It is <answer>New York</answer>."]
    attempts = [Attempt("New York", text) for text in [*right, "new york", "New York City", "<think>New York"]]
    assert ExactGrader().grade(attempts) == [RIGHT] * 3 + [WRONG, WRONG, Verdict.NO_ANSWER]
    assert ExactGrader(ignore_case=True).grade(attempts[3:5]) == [RIGHT, WRONG]


def test_other_reasoning_tags():
    attempts = [Attempt("4", text) for text in (r"[T]\boxed{4}", r"[T]\boxed{4}[/T]", r"[T][/T]\boxed{4}")]
    assert MathGrader(reasoning_tags=("[T]", "[/T]")).grade(attempts) == [Verdict.NO_ANSWER] * 2 + [RIGHT]


def test_each_source_gets_its_own_grader():
    grader = BySource({"quiz*": ChoiceGrader(), "codes": ExactGrader(), "sums": MathGrader()})
    cases = [("codes", "007", "7"), ("quiz-1", "B", "(b)"), ("sums", "007", "7"), ("codes", "7", "7")]
    attempts = [Attempt(gold, rf"\boxed{{{answer}}}", source=source) for source, gold, answer in cases]
    assert grader.grade(attempts) == [WRONG, RIGHT, RIGHT, RIGHT]
    with pytest.raises(CRTError, match="no grader for the source 'other'"):
        grader.grade([Attempt("1", "1", source="other")])


def test_a_grader_can_be_a_dataclass():
    @dataclass
    class Always(Grader):
        verdict: Verdict

        def grade(self, attempts):
            return [self.verdict] * len(attempts)

    grader = BySource({"a": Always(RIGHT), "b": Always(WRONG)})
    assert grader.grade([Attempt("1", "1", source=source) for source in "aba"]) == [RIGHT, WRONG, RIGHT]


def test_grade_takes_a_verifier_and_several_tables(command, tmp_path):
    (tmp_path / "a.csv").write_text("Answer;Output\nno;yes\n")
    (tmp_path / "b.jsonl").write_text('{"output": "no"}')
    flags = ["--grader=Verifier", f"--grader.function={__file__}:trl_text_reward", "--grader.chat=false"]
    output = command("grade", tmp_path / "a.csv", tmp_path / "b.jsonl", "--response_column=output", *flags)
    assert [json.loads(line)["correct"] for line in output.splitlines()[:2]] == [True, False]
