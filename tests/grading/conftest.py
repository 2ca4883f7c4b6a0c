from contextlib import closing

import pytest

from crt_lightning.grading import MathGrader


@pytest.fixture(scope="session")
def math_grader():
    with closing(MathGrader(workers=1, timeout=60)) as grader:
        yield grader
