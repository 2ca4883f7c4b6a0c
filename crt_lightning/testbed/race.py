"""A race of eight moves, on whose winner the model may bet after any of them.

    question  (+3) a1 b8 c2 d5 e2 f6 g6 h5
    response  <think>(+3) a1=1(+2) b8=9(+3)</think>\\boxed{1}

Each running total, mod 10, moves the lead up if it is 5 or more, and else down. The answer is 1 if the final lead is
positive. Every step that is left out is a risk, so here tokens buy accuracy, and the best trade is known exactly.
"""

import random
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import fmean

import numpy as np

from crt_lightning.testbed.task import LABELS, Row, Task, split_of

DIFFICULTIES = {1: "hard", 3: "medium", 5: "easy"}  # by the size of the head start
_WIDEST_LEAD = max(DIFFICULTIES) + len(LABELS)
_TOKENS_OF_A_BET, _TOKENS_OF_A_STEP = 7, 4
_PRICES = [step / 10_000 for step in range(1, 200)]  # of a token; at the highest, no step is worth taking
_QUESTION = re.compile(r"\([+-][135]\)" + "".join(f" {label}[0-9]" for label in LABELS))


def _draw(generator: random.Random, split: str) -> Row:
    head_start = generator.choice(list(DIFFICULTIES)) * generator.choice((1, -1))
    while split_of(*(digits := [generator.randrange(10) for _ in LABELS])) != split:
        pass
    question = " ".join([shown(head_start), *(f"{label}{digit}" for label, digit in zip(LABELS, digits, strict=True))])
    *_, (_, final_lead) = _steps(question)
    return {"question": question, "answer": str(int(final_lead > 0)), "difficulty": DIFFICULTIES[abs(head_start)]}


def _steps(question: str) -> Iterator[tuple[str, int]]:
    """The head start and then each move: its text in a response, and the lead after it."""
    head_start, *terms = question.split()
    total, lead = 0, int(head_start.strip("()"))
    yield head_start, lead
    for term in terms:
        total = (total + int(term[1])) % 10
        lead += 1 if total >= 5 else -1
        yield f" {term}={total}{shown(lead)}", lead


def shown(lead: int) -> str:
    return f"({lead:+})"


LEADS = [shown(lead) for lead in range(-_WIDEST_LEAD, _WIDEST_LEAD + 1)]


def _teacher(stop_rate: Callable[[int], float], row: Row, generator: random.Random) -> str:
    reasoning = ""
    for text, lead in _steps(row["question"]):
        reasoning += text
        if generator.random() < stop_rate(lead):
            break
    return _response(reasoning, int(lead > 0))


def _response(reasoning: str, bet: int) -> str:
    return f"<think>{reasoning}</think>\\boxed{{{bet}}}"


def is_question(text: str) -> bool:
    return bool(_QUESTION.fullmatch(text))


def chance_of_being_right(question: str, response: str) -> float | None:
    """From where the response stopped. None if its trace has a slip, or it is no bet."""
    reasoning = ""
    for moves, (text, lead) in enumerate(_steps(question)):
        reasoning, win = reasoning + text, chance_of_a_win(len(LABELS) - moves, lead)
        for bet, chance in ((1, win), (0, 1 - win)):
            if response == _response(reasoning, bet):
                return chance
    return None


def expected_accuracy(question: str, response: str, is_correct: bool) -> float:
    """The chance of being right, which has less noise than the verdict. A response that has none keeps its verdict."""
    chance = chance_of_being_right(question, response)
    return float(is_correct) if chance is None else chance


@cache
def chance_of_a_win(moves_left: int, lead: int) -> float:
    """To a model that cannot add ahead, the moves that it has not read are fair coins."""
    if not moves_left:
        return float(lead > 0)
    return fmean(chance_of_a_win(moves_left - 1, lead + move) for move in (1, -1))


def _best_play(price: float) -> tuple[float, float]:
    """The accuracy and the mean tokens of the stopping rule that maximises accuracy - price * tokens."""

    @cache
    def play(moves_left: int, lead: int) -> tuple[float, float]:
        win = chance_of_a_win(moves_left, lead)
        bet = max(win, 1 - win), float(_TOKENS_OF_A_BET)
        if not moves_left:
            return bet
        accuracy, tokens = map(fmean, zip(*(play(moves_left - 1, lead + move) for move in (1, -1)), strict=True))
        return max(bet, (accuracy, tokens + _TOKENS_OF_A_STEP), key=lambda outcome: outcome[0] - price * outcome[1])

    accuracies, lengths = zip(*(play(len(LABELS), head_start) for head_start in DIFFICULTIES), strict=True)
    return fmean(accuracies), fmean(lengths)


@cache
def frontier() -> list[tuple[float, float]]:
    """Accuracies, each with the fewest tokens that reach it. Mixing two rules reaches the line between their points."""
    return sorted(set(map(_best_play, _PRICES)))


def excess_tokens(accuracy: float, length: float) -> float:
    """A mean length less the frontier's at the same accuracy."""
    accuracies, lengths = np.array(frontier()).T
    return length - float(np.interp(accuracy, accuracies, lengths))


RACE = Task(
    "race",
    1,
    _draw,
    # The first teacher gives practice on long traces. The second stops sooner, the wider the lead is.
    [(1000, partial(_teacher, lambda lead: 0.08)), (250, partial(_teacher, lambda lead: 0.03 + 0.03 * abs(lead)))],
    tokens=LEADS,
    sizes={"train": 32_768, "test": 8192},
)
