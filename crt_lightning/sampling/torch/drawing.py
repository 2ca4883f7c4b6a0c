"""Turns logits into tokens, in vLLM's order: penalties, temperature, min-p, top-k and top-p."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from crt_lightning.settings.decoding import Decoding

_WORDS_IN_A_BLOCK = 128  # vocabularies are mostly padded to a multiple of it
_FIRST_LIKELIEST = 32
_JUST_UNDER_ONE = 1 - 2**-50


class Penalties:
    """Counts each row's tokens. The repetition penalty looks at the prompt too, and the other two do not."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._tables: list[Tensor] = []  # whether a token is in the prompt, and how often it is in the response

    def add_rows(self, prompts: Sequence[Sequence[int]], responses: Sequence[Sequence[int]], logits: Tensor) -> None:
        def counted(rows: Sequence[Sequence[int]]) -> Tensor:
            ids = (torch.tensor(row, dtype=torch.long, device=logits.device) for row in rows)
            return torch.stack([row.bincount(minlength=logits.shape[1]).int() for row in ids])

        if self._decoding.has_penalties:
            new = [counted(prompts) > 0, counted(responses)]
            self._tables = [torch.cat(pair) for pair in zip(self._tables, new, strict=True)] if self._tables else new

    def keep(self, rows: np.ndarray) -> None:
        self._tables = [table[rows] for table in self._tables]

    def applied_to(self, logits: Tensor) -> Tensor:
        if not self._tables:
            return logits
        decoding, (in_prompt, counts), logits = self._decoding, self._tables, logits.float()
        lowered = torch.where(logits > 0, logits / decoding.repetition_penalty, logits * decoding.repetition_penalty)
        logits = lowered.where(in_prompt | (counts > 0), logits)
        return logits - decoding.frequency_penalty * counts - decoding.presence_penalty * (counts > 0)

    def count(self, tokens: Tensor) -> None:
        if self._tables:
            self._tables[1][torch.arange(len(tokens), device=tokens.device), tokens] += 1


def draw_tokens(
    logits: Tensor, uniforms: Tensor, temperature: float, top_p: float, top_k: int = 0, min_p: float = 0.0
) -> tuple[Tensor, Tensor]:
    """One token and its log-probability for each row of `logits`, given a float64 in [0, 1) for each.

    Inverting the cumulative distribution lets each response bring its own random numbers.
    """
    if not temperature:
        log_probs, tokens = logits.float().log_softmax(1).max(1)
        return tokens, log_probs
    probs = (logits.float() / temperature).softmax(1)
    if min_p or top_k:
        kth = probs.topk(min(top_k, probs.shape[1])).values[:, -1:] if top_k else probs.new_zeros(())
        probs = probs.where(probs >= torch.maximum(min_p * probs.amax(1, keepdim=True), kth), 0.0)
        probs /= probs.sum(1, keepdim=True)  # top-p is a share of what is left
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


def _nucleus_floor(probs: Tensor, top_p: float, likeliest: int = _FIRST_LIKELIEST) -> Tensor:
    """The least probability that top-p keeps. Only rows whose likeliest few do not reach it look further."""
    descending = probs.topk(min(likeliest, probs.shape[1])).values
    last_kept = (descending.cumsum(1) < top_p).sum(1, keepdim=True)
    floor = descending.gather(1, last_kept.clamp(max=descending.shape[1] - 1))
    if likeliest < probs.shape[1] and (is_short := last_kept[:, 0] == likeliest).any():
        floor[is_short] = _nucleus_floor(probs[is_short], top_p, 32 * likeliest)
    return floor
