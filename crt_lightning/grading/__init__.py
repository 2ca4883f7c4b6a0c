"""Judges responses against gold answers, in the same way for training and evaluation."""

from crt_lightning.grading._choice import ChoiceGrader
from crt_lightning.grading._code import CodeGrader
from crt_lightning.grading._math import MathGrader
from crt_lightning.grading._protocol import Attempt, GoldStatus, Grader, Verdict

__all__ = ["Attempt", "ChoiceGrader", "CodeGrader", "GoldStatus", "Grader", "MathGrader", "Verdict"]
