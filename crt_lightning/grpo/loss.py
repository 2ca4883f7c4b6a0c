"""The loss of each response token. `update.Objective` sums each term, and divides it by a count of tokens."""

import torch
from torch import Tensor

from crt_lightning.settings.update import LossSettings

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


def clipped_loss(log_ratio: Tensor, advantages: Tensor, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """PPO's loss with the dual clip, and whether a clip was active. All are [tokens]."""
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    bounded = torch.where(
        advantages >= 0,
        ratio.clamp(max=1 + settings.clip_high),
        ratio.clamp(min=1 - settings.clip_low, max=settings.dual_clip),
    )
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)


def imitation_loss(log_ratio: Tensor, weights: Tensor, settings: LossSettings) -> Tensor:
    """Its gradient is that of the weighted negative log-likelihood, until earlier mini-batches have reached the clip.

    The policy did not draw these tokens, so they have no importance weight.
    """
    return clipped_loss(log_ratio, weights, settings)[0]


def importance_weights(log_probs: Tensor, sampler_log_probs: Tensor, cap: float) -> Tensor:
    """For each token apart: a product over the response would shrink with its length."""
    return (log_probs - sampler_log_probs).exp().clamp(max=cap)


def k3_divergence(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    difference = (reference_log_probs - log_probs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (difference.exp() - difference - 1).clamp(max=_MAX_KL)
