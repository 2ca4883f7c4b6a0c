"""What the share of passing responses is called. Without gold answers it is no accuracy, and must not read as one."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_WORD = re.compile(r"\b(?:less accurate|accurate enough|accuracy|Accuracy|ACCURACY|Acc)\b")


class Measure(str):
    """Our own sentences and keys are written for accuracy, and pass through here on their way out."""

    @classmethod
    def of_all(cls, measures: Iterable[str]) -> "Measure":
        """Figures over sources of several kinds are named after all of them."""
        return cls("/".join(sorted({part for each in measures for part in each.split("/")})) or ACCURACY)

    @property
    def has_gold(self) -> bool:
        return self == ACCURACY

    @property
    def passing(self) -> str:
        """What a response that passes is called."""
        return "correct" if self == ACCURACY else "accepted"

    def worded(self, text: str) -> str:
        words = {"less accurate": f"lower in {self}", "accurate enough": f"high enough in {self}", "accuracy": self}
        words |= {"Accuracy": self.capitalize(), "Acc": self.capitalize(), "ACCURACY": self.upper()}
        return text if self == ACCURACY else _WORD.sub(lambda found: words[found[0]], text)

    def key(self, name: str) -> str:
        """As in val/accuracy, accuracy_change or base_accuracy. A slice's or a level's name stays as it is."""
        return re.sub(r"(?<![a-z\[])accuracy(?![a-z])(?=[^/]*$)", re.sub(r"\W", "_", self), name, count=1)

    def keyed(self, figures: Mapping[str, Any]) -> dict[str, Any]:
        nested = {name: self.keyed(value) for name, value in figures.items() if isinstance(value, Mapping)}
        return {name if name in nested else self.key(name): nested.get(name, value) for name, value in figures.items()}


ACCURACY = Measure("accuracy")
