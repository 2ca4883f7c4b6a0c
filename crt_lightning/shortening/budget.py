"""Shares the time out among the survey, training and the verdict, and says when there is too little."""

import math
from dataclasses import dataclass

from crt_lightning.compare.gate import Rule, least_change_to_pass, questions_to_pass, round_up
from crt_lightning.shortening.findings import SAMPLES, Declined, Survey
from crt_lightning.shortening.rows import MOST_SURVEYED

_SURVEY_SHARE, _VERDICT_SHARE, _SLACK = 0.12, 0.3, 0.05
_FEWEST_SURVEYED, _FEWEST_JUDGED, _MOST_SAMPLES = 64, 100, 8
FEWEST_TRAINED, _FEWEST_STEPS = 160, 5  # responses, and the steps that they make
# How far an estimate may exceed the time. One from sampling alone is rough, and one from a timed step is not.
_ROUGH_TOLERANCE, _TOLERANCE = 2.0, 1.2
# A response that is trained on costs this many that are only sampled, with its update and the reference's.
COST_OF_TRAINING = 2.5
# Even a CPU draws the responses of a large batch faster than those of a probe's few.
_GAIN_OF_A_FULL_BATCH = {"cpu": 3.0, "cuda": 50.0}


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
    affordable = _SURVEY_SHARE * seconds / (seconds_a_response * (_cost_of_surveying(has_reasoning) + votes))
    return int(min(max(affordable, _FEWEST_SURVEYED), MOST_SURVEYED))


def _cost_of_surveying(has_reasoning: bool) -> int:
    """Of one question, in responses. A model that reasons has more free settings to try."""
    return SAMPLES * (4 if has_reasoning else 2)


def verdict_size(survey: Survey, rows: int, seconds: float, cap: int, is_greedy: bool) -> VerdictSize:
    """More questions tell more than further responses do, so those come first."""
    least = _least_for_training(survey.seconds_a_response, survey.seconds_a_batch)
    spare = (1 - _SLACK) * seconds - survey.seconds_taken - least
    affordable = min(_VERDICT_SHARE * seconds, spare) / (2 * survey.seconds_a_response)
    questions = int(min(max(affordable, _FEWEST_JUDGED), rows))
    samples = int(min(max(affordable / questions, 1), 1 if is_greedy else _MOST_SAMPLES))
    return VerdictSize(questions, samples, cap, 2 * questions * samples * survey.seconds_a_response)


def time_for_training(seconds: float, spent: float, verdict: VerdictSize) -> float:
    return (1 - _SLACK) * seconds - spent - verdict.seconds


def require_time(seconds: float, spent: float, a_response: float, a_batch: float) -> None:
    """For the smallest job that is worth doing after the survey, given the seconds that a response and a batch take."""
    require_about(spent + _least_after_survey(a_response, a_batch), seconds, a_response, _ROUGH_TOLERANCE)


def require_time_to_survey(
    seconds: float, spent: float, a_response: float, a_batch: float, has_reasoning: bool, growth: float
) -> None:
    """The same before it. Whole responses may take `growth` times as long as those that a probe's cap cut off.

    It refuses by what was timed, and advises by that guess, since advice that is too low costs hours to find out.
    """
    survey = _FEWEST_SURVEYED * _cost_of_surveying(has_reasoning) * a_response
    if spent + (left := survey + _least_after_survey(a_response, a_batch)) > _ROUGH_TOLERANCE * seconds:
        caveat = " Those are guesses, since some responses were cut off when they were timed." * (growth > 1)
        raise Declined(_too_little_time(spent + growth * left, growth * a_response) + caveat)


def _least_after_survey(a_response: float, a_batch: float) -> float:
    return 2 * _FEWEST_JUDGED * a_response + _least_for_training(a_response, a_batch)


def _least_for_training(a_response: float, a_batch: float) -> float:
    """With one more step, which is timed."""
    return (1 + 1 / _FEWEST_STEPS) * (FEWEST_TRAINED * COST_OF_TRAINING * a_response + _FEWEST_STEPS * a_batch)


def require_about(needed: float, seconds: float, a_response: float, tolerance: float = _TOLERANCE) -> None:
    if needed > tolerance * seconds:
        raise Declined(_too_little_time(needed, a_response))


def _too_little_time(needed: float, a_response: float) -> str:
    """The time that it advises has room to spare."""
    return (
        f"there is too little time. A response takes about {float(f'{a_response:.2g}'):g} seconds here, so even a "
        f"small job needs about {in_words(_TOLERANCE * needed)}. Give at least that as --time, or use a faster machine."
    )


def in_words(seconds: float) -> str:
    """Rounded up, and as --time takes it."""
    if seconds < 90:
        return f"{math.ceil(seconds)}s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours}h" * bool(hours) + f"{minutes}m" * bool(minutes)
