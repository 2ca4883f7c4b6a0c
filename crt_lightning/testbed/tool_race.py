"""The race with its moves hidden. A tool shows them one at a time, so here calls buy accuracy.

    question  (+3) a1 b8 c2 d5 e2
    turn 1    <tool_call>{"name": "watch", "arguments": {}}</tool_call>      result (+2)
    turn 2    <tool_call>{"name": "watch", "arguments": {}}</tool_call>      result (+3)
    turn 3    \\boxed{1}

The digits only name the race. Its moves come from a hash of them, so to the model they are fair coins.
"""

import json
import random
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np

from crt_lightning.base.seeds import digest
from crt_lightning.core.calls import CALL_TAGS
from crt_lightning.core.condition import LAST_RESULT
from crt_lightning.core.usage import Cost, Usage
from crt_lightning.testbed.race import DIFFICULTIES, LEADS, chance_of_a_win, shown
from crt_lightning.testbed.task import END, LABELS, Row, Task, split_of

MOVES = 8
_NAME_LENGTH = 5
_WATCH, _RESULT = json.dumps({"name": "watch", "arguments": {}}), "<|result|>"
_CHAT_TEMPLATE = (
    "{% for turn in messages %}"
    "{% if turn.role == 'user' %} {{ turn.content }}?"
    "{% elif turn.role == 'tool' %}" + _RESULT + "{{ turn.content }}"
    "{% elif turn.role == 'assistant' %}{{ turn.content or '' }}{% for call in turn.tool_calls or [] %}"
    "<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}" + END + "{% endif %}{% endfor %}"
    "{# The model has one tool and knows it by heart, so the list of tools is not printed. #}"
)
# We could read its calls without this, but TRL could not.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant", "content": ""},
    "start_anchor_pattern": r"\Z",
    "fields": {
        "content": {"close": END},
        "tool_calls": {
            "open": CALL_TAGS[0],
            "close": CALL_TAGS[1],
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}
_TOKENS_OF_A_PROMPT, _TOKENS_OF_A_TURN, _TOKENS_OF_A_RESULT = 3 + 2 * _NAME_LENGTH, 4, 2
_SHARE_CAPPED = 0.15  # of the lessons, in which the teacher is told that its calls are up


class Race:
    """An environment in TRL's form."""

    def reset(self, question: str, **_: Any) -> None:
        self._coming = iter(_leads(question)[1:])

    def watch(self) -> str:
        """Watch the next move.

        Returns:
            The lead after it.
        """
        if (lead := next(self._coming, None)) is None:
            raise ValueError("the race is over")
        return shown(lead)


def _leads(question: str) -> list[int]:
    """The head start, and the lead after each move."""
    coins = int(digest("moves", question), 16)
    moves = (1 if coins >> move & 1 else -1 for move in range(MOVES))
    return list(accumulate(moves, initial=int(question.split()[0].strip("()"))))


def _draw(generator: random.Random, split: str) -> Row:
    head_start = generator.choice(list(DIFFICULTIES)) * generator.choice((1, -1))
    while split_of(*(digits := [generator.randrange(10) for _ in range(_NAME_LENGTH)])) != split:
        pass
    question = " ".join([shown(head_start), *map("{}{}".format, LABELS, digits)])
    return {
        "question": question,
        "answer": str(int(_leads(question)[-1] > 0)),
        "difficulty": DIFFICULTIES[abs(head_start)],
    }


def _teacher(stop_rate: Callable[[int], float], row: Row, generator: random.Random) -> str:
    (lead, *coming), text = _leads(row["question"]), ""
    most = generator.randint(1, MOVES) if generator.random() < _SHARE_CAPPED else None
    for calls, following in enumerate(coming, 1):
        if generator.random() < stop_rate(lead):
            break
        lead = following
        text += f"{_WATCH.join(CALL_TAGS)}{END}{_RESULT}{shown(lead)}"
        if calls == most:
            text += LAST_RESULT
            break
    return f"{text}\\boxed{{{int(lead > 0)}}}"


def usage_of(calls: int) -> Usage:
    """Of an episode that makes this many, one in each turn, and then bets."""
    read = (_TOKENS_OF_A_PROMPT + turn * (_TOKENS_OF_A_TURN + _TOKENS_OF_A_RESULT) for turn in range(calls + 1))
    return Usage((calls + 1) * _TOKENS_OF_A_TURN, sum(read), calls)


def _best_play(cost: Cost, price: float) -> tuple[float, float]:
    """The accuracy and the mean cost of the stopping rule that maximises accuracy - price * cost."""

    @cache
    def play(calls: int, lead: int) -> tuple[float, float]:
        win = chance_of_a_win(MOVES - calls, lead)
        bet = max(win, 1 - win), float(cost(usage_of(calls)))
        if calls == MOVES:
            return bet
        accuracy, spent = map(fmean, zip(*(play(calls + 1, lead + move) for move in (1, -1)), strict=True))
        return max(bet, (accuracy, spent), key=lambda outcome: outcome[0] - price * outcome[1])

    accuracies, costs = zip(*(play(0, head_start) for head_start in DIFFICULTIES), strict=True)
    return fmean(accuracies), fmean(costs)


def least_cost(accuracy: float, cost: Cost) -> float:
    """At which any policy reaches that accuracy. Mixing two rules reaches the line between their points."""
    prices = np.geomspace(1e-4, 1, 400) / cost(usage_of(1))
    accuracies, costs = np.array(sorted({_best_play(cost, price) for price in prices})).T
    return float(np.interp(accuracy, accuracies, costs))


TOOL_RACE = Task(
    "tool_race",
    1,
    _draw,
    [(400, partial(_teacher, lambda lead: 0.03 + 0.03 * abs(lead)))],
    tokens=[*LEADS, *CALL_TAGS, _WATCH, _RESULT, LAST_RESULT],
    sizes={"train": 32_768, "test": 8192},
    chat_template=_CHAT_TEMPLATE,
    given=[*LEADS, _RESULT, LAST_RESULT],
)
