"""What the survey found of the original model, and whether that leaves anything for training to do."""

from dataclasses import dataclass, field, replace
from typing import Any

from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import Measure

SAMPLES = 2  # responses to each question
_AS_GOOD_AS_TRAINING = 0.4  # the saving
_NOTABLY_MORE_UNANSWERED = 0.03
_LOWEST_ACCURACY, _FEWEST_TOKENS_TO_CUT, _MOST_WITHOUT_MAJORITY = 0.02, 10, 0.5


class Declined(Exception):
    """Training would be in vain. The message says why, and what would be enough."""


@dataclass(frozen=True)
class FreeSetting:
    """`stored` is its condition's stored form. `change` and `saving` are against the base, as fractions.

    `unanswered` is the share of its responses in which the grader found no answer.
    """

    stored: dict[str, Any]
    change: float
    saving: float
    unanswered: float = 0.0

    @property
    def condition(self) -> Condition:
        return Condition.from_stored(self.stored)


@dataclass(frozen=True)
class Survey:
    """The base on `questions` rows. `variance` is that of being right, among the responses to one question.

    `beyond_answer` is the mean tokens that are not the answer, and `thinking` those between the reasoning tags.
    `usual_cap` fits nearly every useful response. `calls` are those of a mean episode, and None without tools.
    `seconds_a_response` includes its share of any vote, and `seconds_a_batch` is the least that a batch takes.
    `seconds_taken` is the job's time up to the end of the survey.
    """

    questions: int
    accuracy: float
    variance: float
    length: float
    beyond_answer: float
    cut_off: float
    unanswered: float
    no_majority: float
    cap: int
    usual_cap: int
    seconds_a_response: float
    seconds_a_batch: float
    seconds_taken: float
    free: list[FreeSetting] = field(default_factory=list)
    thinking: float = 0.0
    calls: float | None = None

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Survey":
        return replace(cls(**stored), free=[FreeSetting(**each) for each in stored["free"]])


def require_something_to_learn(survey: Survey, measure: Measure) -> None:
    responses = f"{survey.questions * SAMPLES:,} responses"
    if survey.no_majority > _MOST_WITHOUT_MAJORITY:
        raise Declined(
            f"the model has no majority answer to {survey.no_majority:.0%} of the questions, so its vote cannot stand "
            "in for answers. Add a column of answers, or give --model.grader PairwiseJudge."
        )
    if survey.accuracy < _LOWEST_ACCURACY:
        raise Declined(
            f"only {survey.accuracy:.1%} of the model's {responses} are {measure.passing}, so there is no {measure} to "
            f"guard. {survey.cut_off:.0%} were cut off, and {survey.unanswered:.0%} gave no answer that the grader "
            f"could find. It needs {_LOWEST_ACCURACY:.0%}: add easier questions, ask for the answer's form with "
            "--data.user_prompt, or give --model.grader."
        )
    if survey.beyond_answer < _FEWEST_TOKENS_TO_CUT and not survey.calls:
        raise Declined(
            f"there is no thinking to cut. A response has {survey.length:.1f} tokens, and only "
            f"{survey.beyond_answer:.1f} of them are not the answer. It needs {_FEWEST_TOKENS_TO_CUT} or more. If the "
            "model thinks in production, give its --data.system_prompt or --data.chat_template_kwargs."
        )


def require_some_mistakes(survey: Survey, measure: Measure) -> None:
    if survey.accuracy == 1:
        raise Declined(
            f"all of the model's {survey.questions * SAMPLES:,} responses are {measure.passing}, so these questions "
            "cannot show where it needs its tokens, and it might learn to skimp on harder ones. Add questions that it "
            "sometimes gets wrong, a few in a hundred at least, or give --train_anyway."
        )


def good_free_setting(survey: Survey, margin: float) -> FreeSetting | None:
    """The most accurate of those that seem to save as much as training usually does."""
    good = (each for each in survey.free if each.saving >= _AS_GOOD_AS_TRAINING and each.change >= -margin)
    return max(good, key=lambda each: (each.change, each.saving), default=None)


def survey_in_words(survey: Survey, measure: Measure, decoding: str) -> str:
    calls, words = (
        ("", ("shorter", "longer")) if survey.calls is None else (f"{survey.calls:.1f} calls, ", ("cheaper", "dearer"))
    )
    lines = [
        f"The original, on {survey.questions:,} of the training questions at {decoding}:",
        f"  {'as it is':26}{measure} {survey.accuracy:.1%}, {survey.length:,.1f} tokens, "
        f"{calls}{survey.cut_off:.0%} cut off",
    ]
    unread = [each for each in survey.free if each.unanswered - survey.unanswered >= _NOTABLY_MORE_UNANSWERED]
    for each in survey.free:
        length = f"{abs(each.saving):.0%} {words[each.saving < 0]}"
        cause = f", {each.unanswered:.0%} with no answer that the grader can find" * (each in unread)
        lines.append(f"  {each.condition.name:26}{100 * each.change:+z.1f} points, {length}{cause}")
    if unread:
        lines.append(
            "  Those count as wrong, but may only have left out the answer's form, such as a box. If production does "
            "not need that form, give a more lenient --model.grader"
        )
    return "\n".join(lines)
