"""The Accuracy-Efficiency Score (Luo et al., 2025). It needs no import, so the package can offer it at the top."""

from typing import Any

from crt_lightning._errors import require

GAMMAS = {"aes1": 5, "aes2": 10}
_BETA = 3


def aes(base_accuracy: float, base_length: float, accuracy: float, length: float, gamma: float = 5) -> float:
    """The share of length saved, plus 3 times the relative gain in accuracy or minus `gamma` times its loss.

    `gamma` is 5 for the paper's AES₁ and 10 for its AES₂. Accuracies may be fractions or percentages.
    """
    require(base_accuracy > 0 and base_length > 0, "AES is relative, so the base's accuracy and length must be above 0")
    return float(aes_of_each(base_accuracy, base_length, accuracy, length, gamma))


def aes_of_each(base_accuracy: Any, base_length: Any, accuracy: Any, length: Any, gamma: float) -> Any:
    """The same on arrays or tensors. Where the base's accuracy is 0 the result is not finite."""
    gain = accuracy / base_accuracy - 1
    return 1 - length / base_length + gain * (_BETA * (gain >= 0) + gamma * (gain < 0))
