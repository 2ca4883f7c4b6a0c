"""Shares the time out among the survey, training and the verdict, and says when there is too little of anything."""

import math
from dataclasses import dataclass

from crt_lightning.compare.gate import Rule, least_change_to_pass, questions_to_pass, round_up
from crt_lightning.core.measure import Measure
from crt_lightning.shortening.rows import MOST_SURVEYED
from crt_lightning.shortening.survey import SAMPLES, FreeSetting, Survey

# The race holds its promise on a little over this. Fewer leave the guard a margin so wide that little can be saved.
FEWEST_QUESTIONS = 500
_SURVEY_SHARE, _VERDICT_SHARE, _SLACK = 0.12, 0.3, 0.05
_FEWEST_SURVEYED, _FEWEST_JUDGED, _MOST_SAMPLES = 64, 100, 8
FEWEST_TRAINED = 160  # responses
# A response that is trained on costs this many that are only sampled, with its update and the reference's.
COST_OF_TRAINING = 3.0
# Even a CPU draws the responses of a large batch faster than those of a probe's few.
_GAIN_OF_A_FULL_BATCH = {"cpu": 3.0, "cuda": 50.0}
_AS_GOOD_AS_TRAINING = 0.4  # the saving
_LOWEST_ACCURACY, _FEWEST_TOKENS_TO_CUT, _MOST_WITHOUT_MAJORITY = 0.02, 10, 0.5


class Declined(Exception):
    """Training would be in vain. The message says why, and what would be enough."""


@dataclass(frozen=True)
class VerdictSize:
    """`samples` responses of each model to each of `questions`, under a `cap`."""

    questions: int
    samples: int
    cap: int
    seconds: float

    def least_change(self, survey: Survey, rule: Rule) -> float:
        return least_change_to_pass(self._variance(survey), self.questions, rule)

    def questions_for_a_tie(self, survey: Survey, rule: Rule) -> int:
        return round_up(questions_to_pass(self._variance(survey), rule))

    def _variance(self, survey: Survey) -> float:
        """Both models' luck, and the change in which questions are solved. On the race that is half of one's luck."""
        return survey.variance * (2 / self.samples + 0.5)


def in_full_batches(seconds_a_response: float, device: str) -> float:
    return seconds_a_response / _GAIN_OF_A_FULL_BATCH[device]


def questions_to_survey(seconds: float, seconds_a_response: float, has_reasoning: bool, votes: int) -> int:
    """The free settings of a model that reasons come to about four times its own responses."""
    affordable = _SURVEY_SHARE * seconds / (seconds_a_response * (SAMPLES * (5 if has_reasoning else 2) + votes))
    return int(min(max(affordable, _FEWEST_SURVEYED), MOST_SURVEYED))


def verdict_size(survey: Survey, rows: int, seconds: float, cap: int) -> VerdictSize:
    """More questions tell more than further responses do, so those come first."""
    affordable = _VERDICT_SHARE * seconds / (2 * survey.seconds_a_response)
    questions = int(min(max(affordable, _FEWEST_JUDGED), rows))
    samples = int(min(max(affordable / questions, 1), _MOST_SAMPLES))
    return VerdictSize(questions, samples, cap, 2 * questions * samples * survey.seconds_a_response)


def time_for_training(seconds: float, spent: float, verdict: VerdictSize) -> float:
    return (1 - _SLACK) * seconds - spent - verdict.seconds


def require_time(seconds: float, spent: float, seconds_a_response: float, is_surveyed: bool) -> None:
    """For the smallest job that is worth doing."""
    survey = 0 if is_surveyed else 2 * SAMPLES * _FEWEST_SURVEYED
    responses = survey + COST_OF_TRAINING * FEWEST_TRAINED + 2 * _FEWEST_JUDGED
    if (needed := spent + responses * seconds_a_response) > seconds:
        raise too_little_time(needed, seconds_a_response)


def too_little_time(needed: float, seconds_a_response: float) -> Declined:
    return Declined(
        f"there is too little time. A response takes about {seconds_a_response:.2g} seconds here, so even a small job "
        f"needs about {in_words(1.25 * needed)}. Give at least that as --time, or use a faster machine."
    )


def require_rows(independent: int, rows: int) -> None:
    if independent < FEWEST_QUESTIONS:
        counted = f" ({rows:,} rows, of which a conversation or a set of near-duplicates counts once)"
        raise Declined(
            f"there are too few questions: {independent:,}{counted * (rows > independent)}. It needs at least "
            f"{FEWEST_QUESTIONS}, to share among training, the guard and the verdict. A verdict to ship usually takes "
            "about 3,000."
        )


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
    if survey.beyond_answer < _FEWEST_TOKENS_TO_CUT:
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
            "sometimes gets wrong, a few in a hundred at least."
        )


def good_free_setting(survey: Survey, margin: float) -> FreeSetting | None:
    """The most accurate of those that seem to save as much as training usually does."""
    good = (each for each in survey.free if each.saving >= _AS_GOOD_AS_TRAINING and each.change >= -margin)
    return max(good, key=lambda each: (each.change, each.saving), default=None)


def in_words(seconds: float) -> str:
    """Rounded up, and as --time takes it."""
    if seconds < 90:
        return f"{math.ceil(seconds)}s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours}h" * bool(hours) + f"{minutes}m" * bool(minutes)
