"""What the share of passing responses is called. Without gold answers it is no accuracy, and must not read as one."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_LOGGED = re.compile(r"policy/(\w*(?:accuracy|agreement|preference))")


class Measure(str):
    """A sentence takes it as a word, and takes from its properties the phrases that differ with it."""

    @classmethod
    def of_all(cls, measures: Iterable[str]) -> "Measure":
        """Figures over sources of several kinds are named after all of them."""
        return cls("/".join(sorted({part for each in measures for part in each.split("/")})) or ACCURACY)

    @classmethod
    def of_metrics(cls, names: Iterable[str]) -> "Measure":
        """The one that a training step logged, given the names of its metrics."""
        found = next(filter(None, map(_LOGGED.fullmatch, names)), None)
        return cls(found[1].replace("_", " ")) if found else ACCURACY

    @property
    def has_gold(self) -> bool:
        return self == ACCURACY

    @property
    def heading(self) -> str:
        """For a column of a table."""
        return "Acc" if self.has_gold else self.capitalize()

    @property
    def definition(self) -> str:
        return "pass@1" if self.has_gold else "the share of accepted responses"

    @property
    def label(self) -> str:
        """What a response is graded against."""
        return "gold answer" if self.has_gold else "pseudo-label"

    @property
    def passing(self) -> str:
        """What a response that passes is called."""
        return "correct" if self.has_gold else "accepted"

    @property
    def failing(self) -> str:
        return "wrong" if self.has_gold else "rejected"

    @property
    def a_passing_answer(self) -> str:
        return "a correct answer" if self.has_gold else "an accepted answer"

    @property
    def worse(self) -> str:
        """What a model with less of it is."""
        return "less accurate" if self.has_gold else f"lower in {self}"

    @property
    def good_enough(self) -> str:
        return "accurate enough" if self.has_gold else f"high enough in {self}"

    def key(self, name: str) -> str:
        """As in val/accuracy, accuracy_change or base_accuracy. A slice's or a level's name stays as it is."""
        return re.sub(r"(?<![a-z\[])accuracy(?![a-z])(?=[^/]*$)", re.sub(r"\W", "_", self), name, count=1)

    def keyed(self, figures: Mapping[str, Any]) -> dict[str, Any]:
        nested = {name: self.keyed(value) for name, value in figures.items() if isinstance(value, Mapping)}
        return {name if name in nested else self.key(name): nested.get(name, value) for name, value in figures.items()}


ACCURACY = Measure("accuracy")
