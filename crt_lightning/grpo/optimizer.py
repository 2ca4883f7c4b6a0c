"""AdamW and its learning rate at each step."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from crt_lightning.settings.update import OptimizerSettings

# The share of the peak rate, by the share of the steps after the warmup that are done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}


def learning_rate(settings: OptimizerSettings, step: int, last_step: float) -> float:
    """Steps count from 1. Neither the first nor the last has a rate of 0, since each has paid for its rollouts.

    It depends on the step alone, so a resume has no scheduler state to restore.
    """
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (last_step - settings.warmup_steps)
    return settings.lr * _DECAYS[settings.schedule](progress)


def adamw_arguments(settings: OptimizerSettings, lr: float) -> dict[str, Any]:
    return {"lr": lr, "betas": tuple(settings.betas), "weight_decay": settings.weight_decay}


def forget_moments(optimizer: torch.optim.Optimizer) -> None:
    for moments in optimizer.state.values():
        for each in moments.values():
            each.zero_()


def adamw(weights: Iterable[nn.Parameter], settings: OptimizerSettings) -> torch.optim.AdamW:
    """With its state in place from the start, where torch would make it with each weight's first gradient.

    The first step then needs as much memory as the later ones, and a checkpoint can be loaded even if some weight,
    such as a rarely chosen expert, has had no gradient yet.
    """
    trainable = [weight for weight in weights if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, **adamw_arguments(settings, settings.lr), fused=True)
    for weight in trainable:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
    return optimizer
