"""Draws tokens by inverting the cumulative distribution, so that each response can bring its own random numbers."""

import torch
from torch import Tensor


def draw_tokens(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """One token and its log-probability for each row of `logits`, given a float64 in [0, 1) for each."""
    log_probs = (logits.float() / temperature).log_softmax(1)
    probs = log_probs.exp()
    if top_p < 1:
        probs = probs.where(probs >= _nucleus_floor(probs, top_p), 0.0)
    # A float32 sum would round away the tail of a large vocabulary.
    cumulative = probs.cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # only NaN logits land past the end; the caller reports them
    return tokens.squeeze(1), log_probs.gather(1, tokens).squeeze(1)


def _nucleus_floor(probs: Tensor, top_p: float) -> Tensor:
    descending = probs.sort(1, descending=True).values
    last_kept = (descending.cumsum(1) < top_p).sum(1, keepdim=True)
    return descending.gather(1, last_kept.clamp(max=probs.shape[1] - 1))
