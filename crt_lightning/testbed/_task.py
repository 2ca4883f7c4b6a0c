"""The last digit of a sum of labelled digits.

    question  a3 b8 c5
    response  <think> a3=3 b8=1 c5=6 wait a3=3 b8=1 c5=6</think>\\boxed{6}

The model is too small to add many digits at once, so it needs the running totals. The re-checks are waste.
"""

import random
from collections.abc import Iterator
from itertools import accumulate

from crt_lightning._seeds import digest

LABELS = "abcdefgh"
_FEWEST_DIGITS = 2
_RECHECKS = (0, 1, 2, 3)
# How often the teacher stops early and gives the answer, which its pupil can then only guess.
_SHORTCUT_RATE = 0.12
_HELD_OUT_ONE_IN = 4
_ROWS = {"train": 8192, "test": 1024}


def rows(split: str) -> Iterator[dict[str, str]]:
    """Short sums are few, so they recur within a split. No sum is in both splits."""
    generator = random.Random(f"digit sums {split}")
    for _ in range(_ROWS[split]):
        digits = draw_digits(generator, split)
        yield {"question": question(digits), "answer": str(sum(digits) % 10)}


def draw_digits(generator: random.Random, split: str) -> list[int]:
    count = generator.randint(_FEWEST_DIGITS, len(LABELS))
    while True:
        digits = [generator.randrange(10) for _ in range(count)]
        if (int(digest(*digits), 16) % _HELD_OUT_ONE_IN == 0) == (split == "test"):
            return digits


def question(digits: list[int]) -> str:
    return "".join(f" {label}{digit}" for label, digit in zip(LABELS, digits, strict=False)).strip()


def teacher_response(digits: list[int], generator: random.Random) -> str:
    steps = [
        f" {label}{digit}={total % 10}" for label, digit, total in zip(LABELS, digits, accumulate(digits), strict=False)
    ]
    if generator.random() < _SHORTCUT_RATE:
        reasoning = "".join(steps[: generator.randrange(len(steps))])
    else:
        reasoning = " wait".join(["".join(steps)] * (1 + generator.choice(_RECHECKS)))
    return f"<think>{reasoning}</think>\\boxed{{{sum(digits) % 10}}}"
