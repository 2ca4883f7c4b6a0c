"""What the testbed's tasks have in common."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from crt_lightning.base.seeds import digest

LABELS = "abcdefgh"
END = "<|end|>"
# The model knows no words, so a system message could only derail it.
_CHAT_TEMPLATE = " {{ messages[-1].content }}{{ '?' if add_generation_prompt }}"
_HELD_OUT_ONE_IN = 4

Row = dict[str, str]
Teacher = Callable[[Row, random.Random], str]


@dataclass(frozen=True)
class Task:
    """`draw` gives a question, its answer and its difficulty, and a teacher a response for the model to imitate.

    `lessons` are the steps to spend with each teacher, and `tokens` are added to the testbed's tokenizer. Those
    of `given` come from a tool, so the model is not taught to write them.
    Raise `version` with any change to the task, the model or the teaching.
    """

    name: str
    version: int
    draw: Callable[[random.Random, str], Row]
    lessons: Sequence[tuple[int, Teacher]]
    tokens: Sequence[str] = ()
    sizes: Mapping[str, int] = field(default_factory=lambda: {"train": 8192, "test": 1024})
    chat_template: str = _CHAT_TEMPLATE
    given: Sequence[str] = ()

    def rows(self, split: str) -> Iterator[Row]:
        """A problem may recur within a split. None is in both."""
        generator = random.Random(f"{self.name.replace('_', ' ')} {split}")
        return (self.draw(generator, split) for _ in range(self.sizes[split]))


def split_of(*problem: int | str) -> str:
    return "test" if int(digest(*problem), 16) % _HELD_OUT_ONE_IN == 0 else "train"
