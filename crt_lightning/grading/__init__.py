"""Judges responses against gold answers, in the same way for training and evaluation."""

from crt_lightning.grading._by_source import BySource
from crt_lightning.grading._choice import ChoiceGrader
from crt_lightning.grading._code import CodeGrader
from crt_lightning.grading._exact import ExactGrader
from crt_lightning.grading._math import MathGrader
from crt_lightning.grading._protocol import Attempt, GoldStatus, Grader, Verdict
from crt_lightning.grading._verifier import Verifier

__all__ = [
    "Attempt",
    "BySource",
    "ChoiceGrader",
    "CodeGrader",
    "ExactGrader",
    "GoldStatus",
    "Grader",
    "MathGrader",
    "Verdict",
    "Verifier",
]
