"""Judges responses against gold answers or the original model's, in the same way for training and evaluation."""

from crt_lightning.grading.by_source import BySource
from crt_lightning.grading.choice import ChoiceGrader
from crt_lightning.grading.code.grader import CodeGrader
from crt_lightning.grading.comparing import ReferenceVote
from crt_lightning.grading.environment import EnvironmentGrader
from crt_lightning.grading.exact import ExactGrader
from crt_lightning.grading.interface import Attempt, GoldStatus, Grader, Verdict
from crt_lightning.grading.math.grader import MathGrader
from crt_lightning.grading.pairwise import PairwiseJudge
from crt_lightning.grading.structured import JsonGrader
from crt_lightning.grading.verifier import Verifier

__all__ = [
    "Attempt",
    "BySource",
    "ChoiceGrader",
    "CodeGrader",
    "EnvironmentGrader",
    "ExactGrader",
    "GoldStatus",
    "Grader",
    "JsonGrader",
    "MathGrader",
    "PairwiseJudge",
    "ReferenceVote",
    "Verdict",
    "Verifier",
]
