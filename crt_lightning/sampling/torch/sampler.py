"""The sampler that needs nothing but Transformers."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from crt_lightning.base.devices import prepare_device
from crt_lightning.base.errors import require
from crt_lightning.models.architecture import caps_attention, longrope_threshold
from crt_lightning.models.attention import agrees_with_plain_model, can_be_packed, is_tested_architecture
from crt_lightning.models.files import Weights
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Decoding, LocalSampler, Progress, Request, SamplingSettings
from crt_lightning.sampling.torch.drawing import Penalties, draw_tokens
from crt_lightning.sampling.torch.fast_layers import (
    DirectDecoder,
    drop_prepacked_copies,
    fuse_layers,
    prepack_linear_layers,
)
from crt_lightning.sampling.torch.kv_cache import bytes_per_position, preallocate_layers

# Dropping finished rows copies the cache, so it waits until this share of them has finished.
_RETIRE_SHARE = 1 / 8
_PREFILLED_AT_ONCE = 2**15  # tokens; the activations of many different prompts would outgrow the workspace


@dataclass(frozen=True)
class _Row:
    prompt_ids: tuple[int, ...]
    uniforms: Tensor  # one for each token that it may draw
    drawn_ids: tuple[int, ...] = ()  # of a response that is read again


class TorchSampler(LocalSampler):
    """Decodes in batches with a KV cache. Each prompt is read once, and finished responses leave the batch.

    Args:
        cache_gib: Memory for the KV cache, which sets how many responses are decoded together.
            null is a quarter of the GPU or as much as is left, and 2 on a CPU.
        max_rows: The most responses to decode together, which bounds the memory for their logits.
    """

    gpu_cache_share, follows_decoding = 0.25, True

    def __init__(self, cache_gib: float | None = None, max_rows: int = 1024) -> None:
        super().__init__(cache_gib)
        require(max_rows >= 1, "the sampler's max_rows must be at least 1")
        self._max_rows = max_rows

    def check(self, model: ModelSource) -> None:
        """It runs wherever the model does."""

    @torch.no_grad()
    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        def load() -> None:
            self._model = model.load(dtype).requires_grad_(False).eval().to(device)
            for weight in self._model.parameters():
                if not weight.untyped_storage().resizable():  # it lies in a mapped file, and `sleep` could not free it
                    weight.data = weight.clone()

        def fast_logits() -> Tensor:
            if is_tested_architecture(self._model):
                fuse_layers(self._model)
            return _trial_logits(self._model, preallocate=True)

        prepare_device(device)
        load()
        self._weight_names = [name for name, _ in self._model.named_parameters()]
        self._is_fast = agrees_with_plain_model("Fast decoding", fast_logits, _trial_logits(self._model, False))
        if not self._is_fast:
            del self._model
            load()
        prepack_linear_layers(self._model)
        self._freed: list[tuple[torch.UntypedStorage, int]] = []
        self._end_tokens = torch.tensor(model.end_tokens, device=device)
        self._cache_positions = int(self._cache_bytes(device) / bytes_per_position(model.config, dtype))
        self._rope_threshold = longrope_threshold(model.config)
        # Format 1 of the sample cache may hold wrong samples of these, under the key without this mark.
        self._mark = ", corrected" if self._rope_threshold or caps_attention(model.config) else ""

    def load_weights(self, weights: Weights) -> None:
        for storage, size in self._freed:
            storage.resize_(size)
        targets, missing = self._model.state_dict(), set(self._weight_names if self._freed else ())
        for name, weight in weights:
            targets[name].copy_(weight)
            missing.discard(name)
        require(not missing, f"after sleep the sampler needs every weight, and lacks {min(missing, default='')}")
        self._freed = []
        drop_prepacked_copies(self._model)

    def sleep(self) -> None:
        """The KV cache is gone already. Weights keep their shapes and their ties, with no memory behind them."""
        drop_prepacked_copies(self._model)
        for weight in self._model.parameters():
            if size := (storage := weight.untyped_storage()).nbytes():
                self._freed.append((storage, size))
                storage.resize_(0)

    def fingerprint(self) -> str:
        # The size of a batch can change the rounding.
        return f"torch sampler, {self._cache_positions} positions, {self._max_rows} rows{self._mark}"

    def close(self) -> None:
        vars(self).pop("_model", None)
        self._freed = []

    @torch.no_grad()
    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, progress: Progress
    ) -> list[list[Completion]]:
        require(not self._freed, "the sampler is asleep: call load_weights first")
        # Longest prompts first: neighbours need little padding, and a batch's first row sets its width.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt_ids))
        rows = (row for index in order for row in _rows(requests[index], settings.max_tokens))
        completions: list[Completion] = []
        self._finished = self._drawn = 0
        for first in rows:
            room = min(self._cache_positions // (len(first.prompt_ids) + settings.max_tokens), self._max_rows)
            decode = self._decode_across_threshold if self._rope_threshold else self._decode
            completions += decode([first, *islice(rows, max(room - 1, 0))], settings, progress)
            self._finished = len(completions)
        remaining = iter(completions)
        groups = {index: list(islice(remaining, requests[index].count)) for index in order}
        return [groups[index] for index in range(len(requests))]

    def _decode_across_threshold(
        self, rows: list[_Row], settings: SamplingSettings, progress: Progress
    ) -> list[Completion]:
        """Longrope's tables change for a whole batch, and outdate its cache. So a row that passes the threshold is
        read again from its beginning, among others that have."""
        threshold = cast(int, self._rope_threshold)
        drawn = [Completion(torch.zeros(0, dtype=torch.long), torch.zeros(0), truncated=True)] * len(rows)
        for longest in (threshold, None):
            going: dict[int, _Row] = {}
            for place, (row, so_far) in enumerate(zip(rows, drawn, strict=True)):
                end = max(longest + 1 - len(row.prompt_ids), 0) if longest else None
                if so_far.truncated and len(uniforms := row.uniforms[len(so_far.token_ids) : end]):
                    going[place] = _Row(row.prompt_ids, uniforms, tuple(so_far.token_ids.tolist()))
            more = self._decode(list(going.values()), settings, progress, longest) if going else []
            for place, rest in zip(going, more, strict=True):
                ids = torch.cat([drawn[place].token_ids, rest.token_ids])
                drawn[place] = Completion(ids, torch.cat([drawn[place].log_probs, rest.log_probs]), rest.truncated)
        return drawn

    def _decode(
        self, rows: list[_Row], settings: SamplingSettings, progress: Progress, longest: int | None = None
    ) -> list[Completion]:
        device = self._model.device
        uniforms = pad_sequence([row.uniforms for row in rows], batch_first=True).to(device)
        cap, caps = uniforms.shape[1], torch.tensor([len(row.uniforms) for row in rows], device=device)
        tokens = torch.zeros(len(rows), cap, dtype=torch.long, device=device)
        log_probs = torch.zeros(len(rows), cap, device=device)
        lengths = torch.zeros(len(rows), dtype=torch.long, device=device)
        ended = torch.zeros(len(rows), dtype=torch.bool, device=device)

        decoding = Decoding.of(settings)
        batch = _DecodingBatch(
            self._model, [row.prompt_ids + row.drawn_ids for row in rows], cap, self._is_fast, longest
        )
        seen = [row.prompt_ids for row in rows], [row.drawn_ids for row in rows]
        penalties = Penalties(decoding, *seen, batch.logits) if decoding.has_penalties else None
        filters = decoding.temperature, decoding.top_p, decoding.top_k, decoding.min_p
        live, going = torch.arange(len(rows), device=device), ~ended
        running = len(rows)
        for index in range(cap):
            logits = penalties.applied_to(batch.logits, live) if penalties else batch.logits
            drawn, drawn_log_probs = draw_tokens(logits, uniforms[live, index], *filters)
            if penalties:
                penalties.add(drawn, live)
            tokens[live, index], log_probs[live, index] = drawn, drawn_log_probs
            lengths += going
            ended[live] |= torch.isin(drawn, self._end_tokens) & going[live]
            going = ~ended & (lengths < caps)
            self._drawn += running
            running = int(going.sum())
            progress(self._finished + len(rows) - running, self._drawn)
            if not running:
                break
            if running <= len(live) * (1 - _RETIRE_SHARE):
                kept = going[live].nonzero().squeeze(1)
                live, drawn = live[kept], drawn[kept]
                batch.keep(kept)
            batch.advance(drawn)

        require(not log_probs.isnan().any(), "the model's output is not finite, so it cannot be sampled from")
        results = zip(tokens.cpu(), log_probs.cpu(), lengths.tolist(), ended.tolist(), strict=True)
        return [Completion(ids[:n].clone(), scores[:n].clone(), truncated=not end) for ids, scores, n, end in results]


class _DecodingBatch:
    """The cache, mask and positions of left-padded rows, and the `logits` of each row's next token.

    Finished rows go on until they are dropped. `longest` holds their positions back.
    """

    logits: Tensor
    _positions: Tensor

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: list[tuple[int, ...]],
        max_tokens: int,
        preallocate: bool,
        longest: int | None = None,
    ) -> None:
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        ids = [torch.tensor(prompt, device=model.device) for prompt in distinct]
        input_ids = pad_sequence(ids, batch_first=True, padding_side="left")
        self._model, self._longest = model, longest
        self._cache = DynamicCache(config=model.config)
        if preallocate:
            preallocate_layers(self._cache, len(prompts), input_ids.shape[1] + max_tokens)
        # A model takes any keyword, and would ignore a cache that came under a name which it has dropped.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        is_plain = preallocate and can_be_packed(model)
        self._direct = DirectDecoder(model, input_ids.shape[1] + max_tokens) if is_plain else None
        self._is_padded = len({len(prompt) for prompt in distinct}) > 1
        mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side="left")
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        # Other models may not take several tokens on top of a cache.
        width = max(_PREFILLED_AT_ONCE // len(ids), 1) if is_plain else mask.shape[1]
        for start in range(0, mask.shape[1], width):
            self._mask = mask[:, : start + width]
            self._forward(input_ids[:, start : start + width], positions[:, start : start + width])
        self.keep(torch.tensor([distinct[prompt] for prompt in prompts], device=model.device))

    def keep(self, rows: Tensor) -> None:
        self._cache.reorder_cache(cast(torch.LongTensor, rows))
        self._mask, self._positions, self.logits = self._mask[rows], self._positions[rows], self.logits[rows]

    def advance(self, tokens: Tensor) -> None:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        positions = self._positions + 1
        if self._direct:
            self._positions, mask = positions, self._mask if self._is_padded else None
            self.logits = self._direct.logits(tokens[:, None], positions, mask, self._cache)
        else:
            self._forward(tokens[:, None], positions.clamp(max=self._longest - 1) if self._longest else positions)

    def _forward(self, input_ids: Tensor, positions: Tensor) -> None:
        output = self._model(
            input_ids=input_ids,
            attention_mask=self._mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self._positions = positions[:, -1:]
        self.logits = output.logits[:, -1]


def _trial_logits(model: PreTrainedModel, preallocate: bool) -> Tensor:
    """After all that decoding does: padded prompts, a shared prompt, and cached steps."""
    batch = _DecodingBatch(model, [(0, 1, 1, 0), (1, 0), (1, 0)], 2, preallocate)
    for tokens in ([0, 0, 1], [1, 0, 1]):
        batch.advance(torch.tensor(tokens, device=model.device))
    return batch.logits


def _rows(request: Request, max_tokens: int) -> Iterator[_Row]:
    """A response's random numbers depend on its seed and its place in the group, not on the batch or the cap."""
    for index in range(request.count):
        uniforms = np.random.default_rng([request.seed, index]).random(max_tokens)
        yield _Row(tuple(request.prompt_ids), torch.from_numpy(uniforms))
