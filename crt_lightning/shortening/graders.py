"""Picks the grader: its family from the data's answers, and where to look for an answer from the base's responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from crt_lightning.grading import (
    Attempt,
    ChoiceGrader,
    EnvironmentGrader,
    ExactGrader,
    Grader,
    JsonGrader,
    MathGrader,
    ReferenceVote,
)
from crt_lightning.shortening.findings import Declined

_NEARLY_ALL, _MOST, _MANY = 0.9, 0.75, 0.5
_LONGEST_ANSWER = 8  # in words
_ENDING = 80  # in characters


@dataclass(frozen=True)
class GraderChoice:
    build: Callable[[], Grader]
    reason: str


def _last_number() -> MathGrader:
    return MathGrader("last_number")


def _any_case() -> ExactGrader:
    return ExactGrader(ignore_case=True)


_BY_VOTE = "ReferenceVote, the original model's majority answer, since the data has no answers. It compares"
# A job's record stores these names. The first six are also the kinds of answers that data may have.
GRADERS = {
    "maths": GraderChoice(MathGrader, "MathGrader, since the answers are maths and the model marks its own"),
    "letters": GraderChoice(ChoiceGrader, "ChoiceGrader, since the answers are the letters of options"),
    "text": GraderChoice(_any_case, "ExactGrader, ignoring case, since the answers are text"),
    "json": GraderChoice(JsonGrader, "JsonGrader, since the answers are JSON or tool calls"),
    "rewards": GraderChoice(EnvironmentGrader, "EnvironmentGrader, which takes a get_reward of 1 or more as correct"),
    "none": GraderChoice(ReferenceVote, f"{_BY_VOTE} the answers that the model marks, with MathGrader"),
    "last number": GraderChoice(
        _last_number, "MathGrader on each response's last number, since the model does not always mark its answer"
    ),
    "vote on last number": GraderChoice(lambda: ReferenceVote(_last_number()), f"{_BY_VOTE} the closing numbers"),
    "vote on json": GraderChoice(lambda: ReferenceVote(JsonGrader()), f"{_BY_VOTE} tool calls and JSON by their value"),
    "vote on text": GraderChoice(lambda: ReferenceVote(_any_case()), f"{_BY_VOTE} the short answers as text"),
}


def suited_to(kind: str, finished: Sequence[Attempt]) -> str:
    """The grader's name, given the data's kind of answers and some of the base's responses."""

    def share(has_answer: Callable[[Attempt], object]) -> float:
        return fmean(bool(has_answer(each)) for each in finished)

    # Many turns of an agent's log are free text. Those have no majority, and are not trained on.
    if kind == "none" and finished and share(JsonGrader().is_structured) >= _MANY:
        return "vote on json"
    if kind not in ("maths", "none") or not finished or share(MathGrader().extract) >= _NEARLY_ALL:
        return kind
    if kind == "maths":
        return "last number"
    # With no gold answer to check it by, a number in the middle of an essay must not pass for its answer.
    number, text = _last_number(), _any_case()
    if share(lambda each: 0 < len((text.extract(each) or "").split()) <= _LONGEST_ANSWER) >= _NEARLY_ALL:
        return "vote on last number" if share(number.extract) >= _NEARLY_ALL else "vote on text"
    if share(lambda each: (found := number.extract(each)) and found in each.response[-_ENDING:]) >= _MOST:
        return "vote on last number"
    raise Declined(
        "the data has no answers, and the model's responses are free text, which a vote cannot compare. Add a column "
        "of answers, or give --model.grader PairwiseJudge with a judge's --model.grader.url and --model.grader.model."
    )
