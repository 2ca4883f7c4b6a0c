"""Draws tokens by inverting the cumulative distribution, so that each response can bring its own random numbers."""

import math

import torch
from torch import Tensor

_WORDS_IN_A_BLOCK = 128  # vocabularies are mostly padded to a multiple of it
_JUST_UNDER_ONE = 1 - 2**-50


def draw_tokens(logits: Tensor, uniforms: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """One token and its log-probability for each row of `logits`, given a float64 in [0, 1) for each."""
    probs = (logits.float() / temperature).softmax(1)
    if top_p < 1:
        probs = probs.where(probs >= _nucleus_floor(probs, top_p), 0.0)
    # A block of the vocabulary is drawn first, and then a token in it, so that the running sums are short.
    rows, words = probs.shape
    blocks = probs.view(rows, -1, math.gcd(words, _WORDS_IN_A_BLOCK))
    block, uniforms = _invert(blocks.sum(2), uniforms)
    place, _ = _invert(blocks[torch.arange(rows, device=probs.device), block], uniforms)
    tokens = block * blocks.shape[2] + place
    return tokens, probs.gather(1, tokens[:, None]).squeeze(1).log()


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The interval that each of `uniforms` falls in, and how far into it, which is uniform again."""
    ends = weights.cumsum(1, dtype=torch.float64)  # a float32 sum would round away the tail of a large vocabulary
    points = uniforms[:, None] * ends[:, -1:]
    # Only NaN logits land past the end, and the caller reports them.
    index = torch.searchsorted(ends, points, right=True).clamp(max=weights.shape[1] - 1)
    shares = 1 - (ends.gather(1, index) - points) / weights.gather(1, index)
    return index.squeeze(1), shares.squeeze(1).clamp(0, _JUST_UNDER_ONE)


def _nucleus_floor(probs: Tensor, top_p: float) -> Tensor:
    descending = probs.sort(1, descending=True).values
    last_kept = (descending.cumsum(1) < top_p).sum(1, keepdim=True)
    return descending.gather(1, last_kept.clamp(max=probs.shape[1] - 1))
