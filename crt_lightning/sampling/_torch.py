"""The sampler that needs nothing but Transformers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from crt_lightning._errors import require
from crt_lightning._models import ModelSource, Weights
from crt_lightning.sampling._draw import draw_tokens
from crt_lightning.sampling._fused import fuse_layers
from crt_lightning.sampling._kv_cache import bytes_per_position, preallocated_cache
from crt_lightning.sampling._protocol import Completion, Progress, Request, Sampler, SamplingSettings
from crt_lightning.sampling._thin_products import drop_prepacked_copies, prepack_linear_layers

_CPU_CACHE_GIB = 2.0
_GPU_CACHE_SHARE = 0.25
# Dropping finished rows copies the cache, so it waits until this share of them has finished.
_RETIRE_SHARE = 1 / 8


@dataclass(frozen=True)
class _Row:
    prompt_ids: tuple[int, ...]
    uniforms: Tensor  # [max_tokens]


class TorchSampler(Sampler):
    """Decodes in batches with a KV cache. Each prompt is read once, and finished responses leave the batch.

    Args:
        cache_gib: Memory for the KV cache, which sets how many responses are decoded together.
            null is a quarter of the GPU, or 2 on a CPU.
        max_rows: The most responses to decode together, which bounds the memory for their logits.
    """

    def __init__(self, cache_gib: float | None = None, max_rows: int = 1024) -> None:
        require(cache_gib is None or cache_gib > 0, "the sampler's cache_gib must be above 0")
        require(max_rows >= 1, "the sampler's max_rows must be at least 1")
        self._cache_gib, self._max_rows = cache_gib, max_rows

    def check(self, model: ModelSource) -> None:
        """It runs wherever the model does."""

    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        self._model = model.load(dtype).requires_grad_(False).eval().to(device)
        fuse_layers(self._model)
        prepack_linear_layers(self._model)
        self._end_tokens = torch.tensor(model.end_tokens, device=device)
        cache_bytes = (self._cache_gib or _default_cache_gib(device)) * 2**30
        self._cache_positions = int(cache_bytes / bytes_per_position(self._model.config, dtype))

    def load_weights(self, weights: Weights) -> None:
        targets = self._model.state_dict()
        for name, weight in weights:
            targets[name].copy_(weight)
        drop_prepacked_copies(self._model)

    def sleep(self) -> None:
        """The KV cache is gone already. The weights stay."""
        drop_prepacked_copies(self._model)

    def fingerprint(self) -> str:
        # The size of a batch can change the rounding.
        return f"torch sampler, {self._cache_positions} positions, {self._max_rows} rows"

    def close(self) -> None:
        vars(self).pop("_model", None)

    @torch.no_grad()
    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, progress: Progress
    ) -> list[list[Completion]]:
        # Longest prompts first: neighbours need little padding, and a batch's first row sets its width.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt_ids))
        rows = (row for index in order for row in _rows(requests[index], settings.max_tokens))
        completions: list[Completion] = []
        self._finished = self._drawn = 0
        for first in rows:
            room = min(self._cache_positions // (len(first.prompt_ids) + settings.max_tokens), self._max_rows)
            completions += self._decode([first, *islice(rows, max(room - 1, 0))], settings, progress)
        remaining = iter(completions)
        groups = {index: list(islice(remaining, requests[index].count)) for index in order}
        return [groups[index] for index in range(len(requests))]

    def _decode(self, rows: list[_Row], settings: SamplingSettings, progress: Progress) -> list[Completion]:
        device, cap = self._model.device, settings.max_tokens
        uniforms = torch.stack([row.uniforms for row in rows]).to(device)
        tokens = torch.zeros(len(rows), cap, dtype=torch.long, device=device)
        log_probs = torch.zeros(len(rows), cap, device=device)
        lengths = torch.zeros(len(rows), dtype=torch.long, device=device)
        ended = torch.zeros(len(rows), dtype=torch.bool, device=device)

        batch = _DecodingBatch(self._model, [row.prompt_ids for row in rows], cap)
        live = torch.arange(len(rows), device=device)
        running = len(rows)
        for index in range(cap):
            drawn, drawn_log_probs = draw_tokens(
                batch.logits, uniforms[live, index], settings.temperature, settings.top_p
            )
            tokens[live, index], log_probs[live, index] = drawn, drawn_log_probs
            lengths += ~ended
            ended[live] |= torch.isin(drawn, self._end_tokens)
            self._drawn += running
            running = int((~ended).sum()) if index + 1 < cap else 0
            progress(self._finished + len(rows) - running, self._drawn)
            if not running:
                break
            if running <= len(live) * (1 - _RETIRE_SHARE):
                kept = (~ended[live]).nonzero().squeeze(1)
                live, drawn = live[kept], drawn[kept]
                batch.keep(kept)
            batch.advance(drawn)

        self._finished += len(rows)
        require(not log_probs.isnan().any(), "the model's output is not finite, so it cannot be sampled from")
        results = zip(tokens.cpu(), log_probs.cpu(), lengths.tolist(), ended.tolist(), strict=True)
        return [Completion(ids[:n].clone(), scores[:n].clone(), truncated=not end) for ids, scores, n, end in results]


class _DecodingBatch:
    """The cache, mask and positions of left-padded rows, and the `logits` of each row's next token."""

    logits: Tensor
    _positions: Tensor

    def __init__(self, model: PreTrainedModel, prompts: list[tuple[int, ...]], max_tokens: int) -> None:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        ids = [torch.tensor(prompt, device=model.device) for prompt in distinct]
        input_ids = pad_sequence(ids, batch_first=True, padding_side="left")
        self._model = model
        self._cache = preallocated_cache(model.config, len(prompts), input_ids.shape[1] + max_tokens)
        self._mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side="left")
        self._forward(input_ids, (self._mask.cumsum(1) - 1).clamp(min=0))
        self.keep(torch.tensor([distinct[prompt] for prompt in prompts], device=model.device))

    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(cast(torch.LongTensor, rows))
        self._mask, self._positions, self.logits = self._mask[rows], self._positions[rows], self.logits[rows]

    def advance(self, tokens: Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(tokens[:, None], self._positions + 1)

    def _forward(self, input_ids: Tensor, positions: Tensor) -> None:
        output = self._model(
            input_ids=input_ids,
            attention_mask=self._mask,
            position_ids=positions,
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._positions = positions[:, -1:]
        self.logits = output.logits[:, -1]


def _rows(request: Request, max_tokens: int) -> Iterator[_Row]:
    """A response's random numbers depend on its seed and its place in the group, not on the batch or the cap."""
    for index in range(request.count):
        uniforms = np.random.default_rng([request.seed, index]).random(max_tokens)
        yield _Row(tuple(request.prompt_ids), torch.from_numpy(uniforms))


def _default_cache_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return _GPU_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory / 2**30
    return _CPU_CACHE_GIB
