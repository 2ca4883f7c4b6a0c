"""The frozen reference: weights that wait in host memory and take turns with the policy's in one sampler."""

from torch import Tensor

from crt_lightning._models import Weights


class FrozenReference:
    """`step` is the training step whose result it is: 0 for the model that the run began with."""

    def __init__(self, weights: Weights, step: int) -> None:
        self.step = step
        self.weights: dict[str, Tensor] = {name: weight.to("cpu", copy=True) for name, weight in weights}
