"""The sampler that needs nothing but Transformers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import cast

import numpy as np
import torch
from torch import Tensor

from crt_lightning.base.console import status
from crt_lightning.base.devices import prepare_device
from crt_lightning.base.errors import require
from crt_lightning.models.architecture import assign, caps_attention, longrope_threshold, move, untied_state
from crt_lightning.models.attention import agrees_with_plain_model, takes_layouts, use_own_attention
from crt_lightning.models.files import Weights
from crt_lightning.models.lean_layers import use_lean_layers
from crt_lightning.models.lora import Adapter
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import CPU_CACHE_BYTES, Completion, LocalSampler, Progress, Request, Turns
from crt_lightning.sampling.torch.batches import Batch, PaddedBatch, RollingBatch
from crt_lightning.sampling.torch.decoding import Listed, OfEpisodes, Row, decode
from crt_lightning.sampling.torch.fast_layers import adapt, can_adapt, use_decoding_products
from crt_lightning.sampling.torch.kv_cache import bytes_per_position
from crt_lightning.settings.decoding import Decoding

_Decode = Callable[..., list[Completion]]
_SHARE_OF_SEATED_ROWS = 0.8  # of the cache. The rest is for episodes that wait for their tools


class TorchSampler(LocalSampler):
    """Decodes with a KV cache and continuous batching. In a LoRA run it computes with the trainer's frozen weights.

    Args:
        cache_gib: Memory for the KV cache, which sets how many responses are decoded together.
            null is up to a quarter of the device's memory.
        max_rows: The most responses to decode together, which bounds the memory for their logits.
    """

    gpu_cache_share, cpu_cache_share, follows_decoding, shares_base = 0.25, 0.25, True, True

    def __init__(self, cache_gib: float | None = None, max_rows: int = 1024) -> None:
        super().__init__(cache_gib)
        require(max_rows >= 1, "the sampler's max_rows must be at least 1")
        self._max_rows = max_rows

    def check(self, model: ModelSource) -> None:
        """It runs wherever the model does."""

    @torch.no_grad()
    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        prepare_device(device)
        base, self._source, self._device = self.offered_base, model, device
        self._model = model.with_weights(base, dtype, compact=True) if base else model.load_compact(dtype)
        move(self._model.eval(), device)
        use_lean_layers(self._model, for_training=False)
        use_decoding_products(self._model)
        self.holds_adapters = bool(base and self.offered_adapter and can_adapt(self._model, self.offered_adapter))
        self._base = untied_state(self._model) if self.holds_adapters else {}
        self._dtypes = {name: weight.dtype for name, weight in self._model.state_dict().items()}
        self._missing: set[str] = set()
        self._bytes_a_position = bytes_per_position(model.config, dtype)
        # The plan follows a machine's free memory, and stored samples should not be lost to that.
        keyed = self._cache_bytes(device) if self.cache_gib or device.type != "cpu" else CPU_CACHE_BYTES
        self._keyed_positions = int(keyed / self._bytes_a_position)
        self._choose_batch()
        self._rope_threshold = longrope_threshold(model.config)
        # Format 1 of the sample cache may hold wrong samples of these, under the key without this mark.
        self._mark = ", corrected" if self._rope_threshold or caps_attention(model.config) else ""

    def load_model(self, model: ModelSource, dtype: torch.dtype) -> None:
        if model is not self._source or self._missing:
            self.close()
            self.start(model, dtype, self._device)

    def load_weights(self, weights: Weights) -> None:
        def copies() -> Weights:
            for name, weight in weights:
                self._missing.discard(name)
                yield name, weight.detach().to(self._device, self._dtypes[name], copy=True)

        adapt(self._model, None)
        assign(self._model, copies())
        lacking = min(self._missing, default="")
        require(not lacking, f"after sleep the sampler needs every weight, and lacks {lacking}")

    def load_adapter(self, adapter: Adapter | None) -> None:
        assign(self._model, self._base.items())
        adapt(self._model, adapter)

    def sleep(self) -> None:
        """The KV cache is gone already, and the trainer's frozen weights are not its own to free."""
        if not self.holds_adapters:
            self._drop_weights()

    def fingerprint(self) -> str:
        # The size of a batch can change the rounding.
        return f"torch sampler, {self._keyed_positions} positions, {self._max_rows} rows{self._mark}"

    def close(self) -> None:
        if hasattr(self, "_dtypes"):
            self._drop_weights()  # the model's layers refer to themselves, so it will outlive this call
            del self._model, self._dtypes
        self._base, self.offered_base = {}, None

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], decoding: Decoding, progress: Progress) -> list[list[Completion]]:
        require(not self._missing, "the sampler is asleep: call load_weights first")
        count = _counting(progress)

        def decode_rows(rows: list[Row], longest: int | None = None) -> list[Completion]:
            positions = max(len(row.prompt_ids) + row.max_tokens for row in rows)
            seats, room = min(self._seats(positions), len(rows)), max(row.room for row in rows)
            batch: Batch = RollingBatch(self._model, seats, positions)
            if not self._rolls:
                batch = PaddedBatch(self._model, room if self._preallocates else None, longest)
            decode(batch, listed := Listed(rows), seats, decoding, self._source.end_tokens, count)
            return [listed.completions[place] for place in range(len(rows))]

        groups: dict[int, list[Completion]] = {}
        for indices in self._of_like_size(requests, decoding.max_tokens):
            rows = [
                Row(tuple(requests[index].prompt_ids), (requests[index].seed, place), decoding.max_tokens)
                for index in indices
                for place in range(requests[index].count)
            ]
            drawn = iter(self._across_threshold(rows, decode_rows) if self._rope_threshold else decode_rows(rows))
            groups |= {index: list(islice(drawn, requests[index].count)) for index in indices}
        return [groups.get(index, []) for index in range(len(requests))]

    @torch.no_grad()
    def take_turns(self, turns: Turns, decoding: Decoding, progress: Progress) -> None:
        """A turn joins the batch as soon as it is ready, and reads only what its tools have added."""
        if self._rope_threshold or not self._rolls:
            return super().take_turns(turns, decoding, progress)
        require(not self._missing, "the sampler is asleep: call load_weights first")
        seats = min(self._seats(round(turns.longest / _SHARE_OF_SEATED_ROWS)), turns.count)
        spare = int(self._cache_bytes(self._device) / self._bytes_a_position) - seats * turns.longest
        batch, waiting = RollingBatch(self._model, seats, turns.longest), OfEpisodes(turns, decoding.max_tokens, spare)
        return decode(batch, waiting, seats, decoding, self._source.end_tokens, _counting(progress))

    def _seats(self, positions: int) -> int:
        return max(min(int(self._cache_bytes(self._device) / self._bytes_a_position) // positions, self._max_rows), 1)

    def _of_like_size(self, requests: Sequence[Request], max_tokens: int) -> Iterator[list[int]]:
        """Each row of a batch has room for the longest, so a few long prompts must not take the seats of many."""
        sizes = {index: len(each.prompt_ids) + max_tokens for index, each in enumerate(requests) if each.count}
        while waiting := sorted(sizes, key=lambda index: -sizes[index]):
            seats = self._seats(sizes[waiting[0]])
            if seats < sum(requests[index].count for index in waiting):
                waiting = [index for index in waiting if self._seats(sizes[index]) < 2 * seats]
            sizes = {index: sizes[index] for index in sorted(sizes.keys() - waiting)}
            # Neighbours then share the longest prefixes, or else need the least padding.
            yield sorted(waiting, key=lambda index: tuple(requests[index].prompt_ids)) if self._rolls else waiting

    def _drop_weights(self) -> None:
        """They keep their shapes, with no memory behind them."""
        shapes = {name: weight.shape for name, weight in self._model.named_parameters()}
        blank = torch.zeros((), device=self._device)
        assign(self._model, ((name, blank.to(self._dtypes[name]).expand(shapes[name])) for name in shapes))
        self._missing = set(shapes)

    def _across_threshold(self, rows: list[Row], decode_rows: _Decode) -> list[Completion]:
        """Longrope's tables change for a whole batch, and outdate its cache. So a row that passes the threshold is
        read again from its beginning, among others that have."""
        drawn = [Completion(torch.zeros(0, dtype=torch.long), torch.zeros(0), truncated=True)] * len(rows)
        for longest in (cast(int, self._rope_threshold), None):
            going: dict[int, Row] = {}
            for place, (row, so_far) in enumerate(zip(rows, drawn, strict=True)):
                cap = min(row.max_tokens, longest + 1 - len(row.prompt_ids)) if longest else row.max_tokens
                if so_far.truncated and cap > len(so_far.token_ids):
                    going[place] = replace(row, max_tokens=cap, drawn_ids=tuple(so_far.token_ids.tolist()))
            more = decode_rows(list(going.values()), longest) if going else []
            for place, rest in zip(going, more, strict=True):
                drawn[place] = drawn[place].followed_by(rest)
        return drawn

    def _choose_batch(self) -> None:
        status("trying the fast paths")
        model, plain = self._model, _trial_logits(PaddedBatch(self._model))
        use_own_attention(model)
        trial = RollingBatch(model, 3, 8) if (is_standard := takes_layouts(model)) else PaddedBatch(model, room=2)
        is_fast = agrees_with_plain_model("Fast decoding", lambda: _trial_logits(trial), plain)
        self._rolls, self._preallocates = is_fast and is_standard, is_fast
        if is_standard and not is_fast:
            model.set_attn_implementation("sdpa")
        elif isinstance(trial, RollingBatch):  # some models attend with larger heads than their config tells
            self._bytes_a_position = max(self._bytes_a_position, trial.cache.bytes_a_position)


def _counting(progress: Progress) -> Callable[[int, int], None]:
    totals = np.zeros(2, dtype=np.int64)

    def count(*more: int) -> None:
        totals[:] += more
        progress(*totals.tolist())

    return count


def _trial_logits(batch: Batch) -> Tensor:
    """After what decoding does: prompts of two lengths with a shared prefix, a repeated one, and cached steps."""
    batch.add([(1, 0), (1, 0), (1, 1, 1, 0)])
    for tokens in ([0, 0, 1], [1, 0, 1]):
        batch.advance(torch.tensor(tokens, device=batch.logits.device))
    return batch.logits
