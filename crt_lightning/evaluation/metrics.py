"""The paper's metrics for torchmetrics. Give each rank its own questions; a rank may have none.

`correct`, `lengths` and `truncated` are [questions, samples]. The base's values are its means, [questions].
A metric with nothing to average is NaN.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from crt_lightning.results.measures import aes_of_each, gzip_ratio, stability_counts

__all__ = ["AES", "Accuracy", "GzipRatio", "Length", "Stability", "Truncated"]


class _Sums(Metric):
    """The state is a few sums, which add up across batches and ranks."""

    full_state_update = False
    sums: Tensor

    def __init__(self, count: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.add_state("sums", torch.zeros(count, dtype=torch.float64), dist_reduce_fx="sum")

    def _add(self, *values: float | Tensor) -> None:
        self.sums += self.sums.new_tensor([float(value) for value in values])


class _MeanOverQuestions(_Sums):
    def __init__(self, **settings: Any) -> None:
        super().__init__(2, **settings)

    def compute(self) -> Tensor:
        return self.sums[0] / self.sums[1]

    def _add_table(self, table: Tensor) -> None:
        self._add(_means(table).sum(), len(table))


class Accuracy(_MeanOverQuestions):
    """Acc: pass@1 as a fraction, averaged over each question's responses and then over questions."""

    higher_is_better = True

    def update(self, correct: Tensor) -> None:
        self._add_table(correct)


class Length(_MeanOverQuestions):
    """Len: generated tokens in a response."""

    higher_is_better = False

    def update(self, lengths: Tensor) -> None:
        self._add_table(lengths)


class Truncated(_MeanOverQuestions):
    """The share of responses that the cap cut off."""

    higher_is_better = False

    def update(self, truncated: Tensor) -> None:
        self._add_table(truncated)


class AES(_Sums):
    """The Accuracy-Efficiency Score of the mean accuracy and length. `gamma` is 5 for AES₁ and 10 for AES₂."""

    higher_is_better = True

    def __init__(self, gamma: float = 5, **settings: Any) -> None:
        super().__init__(4, **settings)
        self.gamma = gamma

    def update(self, correct: Tensor, lengths: Tensor, base_accuracy: Tensor, base_length: Tensor) -> None:
        self._add(base_accuracy.sum(), base_length.sum(), _means(correct).sum(), _means(lengths).sum())

    def compute(self) -> Tensor:
        base_accuracy, base_length, accuracy, length = self.sums
        return aes_of_each(base_accuracy, base_length, accuracy, length, self.gamma).where(base_accuracy > 0, torch.nan)


class GzipRatio(_Sums):
    """The mean ratio of compressed to plain size, over all, correct and wrong responses (Table 3)."""

    higher_is_better = True

    def __init__(self, **settings: Any) -> None:
        super().__init__(4, **settings)

    def update(self, texts: Sequence[Sequence[str]], correct: Tensor) -> None:
        ratios = [gzip_ratio(text) for group in texts for text in group]
        pairs = list(zip(ratios, correct.flatten().tolist(), strict=True))
        right, wrong = ([ratio for ratio, verdict in pairs if ratio and verdict == kind] for kind in (True, False))
        self._add(sum(right), len(right), sum(wrong), len(wrong))

    def compute(self) -> dict[str, Tensor]:
        right, wrong = self.sums.view(2, 2)
        groups = {"gzip_ratio": right + wrong, "gzip_ratio_correct": right, "gzip_ratio_wrong": wrong}
        return {name: total / count for name, (total, count) in groups.items()}


class Stability(_Sums):
    """Of the questions that got shorter, the shares whose accuracy decreased, was preserved and improved (Table 6)."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(3, **settings)

    def update(self, correct: Tensor, lengths: Tensor, base_accuracy: Tensor, base_length: Tensor) -> None:
        self._add(*stability_counts(base_accuracy, base_length, _means(correct), _means(lengths)).values())

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(("ad", "ap", "ai"), self.sums / self.sums.sum(), strict=True))


def _means(table: Tensor) -> Tensor:
    return table.double().mean(1)
