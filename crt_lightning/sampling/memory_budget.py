"""Works out what a run needs of a GPU before any weight is loaded, and how much is left for the KV cache.

Weights, gradients and optimiser state are counted exactly. Activations and workspace are estimates, so they can cause
a warning but never a refusal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import CRTError
from crt_lightning.base.ranks import on_every_rank, on_first_rank
from crt_lightning.grpo.update import UpdateSettings
from crt_lightning.models.architecture import blocks
from crt_lightning.models.attention import can_be_packed
from crt_lightning.models.lora import LoraSettings, choose_trained_weights
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import LocalSampler, Sampler
from crt_lightning.sampling.torch.kv_cache import bytes_per_position

GIB = 2**30
_SAMPLING_WORKSPACE = 3 * GIB  # a batch's logits, CUDA graphs, and NCCL's buffers
_UPDATE_WORKSPACE = 3 * GIB  # slices of the logits, NCCL's buffers, and fragmentation
_CACHE_STEP = GIB // 2  # the cache's size keys stored samples, so it should not follow every change in free memory
_ADAPTER_SHARE = 0.02  # of the weights, at rank 32
_MOST_RANKS_SUGGESTED = 1024


@dataclass(frozen=True)
class ModelSize:
    """Counts of parameters, and then bytes."""

    weights: int
    trained: int
    outside_blocks: int
    in_a_block: int
    blocks: int
    itemsize: int
    cache_a_token: int
    block_input_a_token: int
    block_activations_a_token: int
    logits_a_token: int

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, lora: LoraSettings = LoraSettings()) -> "ModelSize":
        model, text = source.skeleton(dtype), source.config.get_text_config()
        with torch.device("meta"):
            choose_trained_weights(model, lora)
        in_blocks = [sum(weight.numel() for weight in block.parameters()) for block in blocks(model)]
        weights, hidden = sum(weight.numel() for weight in model.parameters()), text.hidden_size
        inner = getattr(text.per_layer_config[-1], "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        return cls(
            weights=weights,
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            outside_blocks=max(weights - sum(in_blocks), 0),
            in_a_block=max(in_blocks, default=0),
            blocks=text.num_hidden_layers,
            itemsize=dtype.itemsize,
            cache_a_token=bytes_per_position(source.config, dtype),
            block_input_a_token=dtype.itemsize * hidden,
            # Attention and the gated MLP keep their inputs and outputs, and the two norms keep float32 copies.
            block_activations_a_token=dtype.itemsize * (8 * hidden + 4 * inner) + 8 * hidden,
            # On the plain path all the logits exist at once, and so does their gradient.
            logits_a_token=0 if can_be_packed(model) else 2 * dtype.itemsize * text.vocab_size,
        )


@dataclass(frozen=True)
class Budget:
    """Bytes on each GPU. `longest` is the most tokens in a prompt and its response. Evaluation has no `update`."""

    size: ModelSize
    samplers: Sequence[LocalSampler]
    longest: int
    free: int
    update: UpdateSettings | None = None
    ranks: int = 1
    has_kl_model: bool = False
    samplers_awake: int = 0  # during the update

    @property
    def trainer(self) -> int:
        """Float32 weights and AdamW's two moments, which stay while the model samples."""
        size = self.size
        frozen = size.itemsize * size.weights * self.has_kl_model
        return (4 * size.weights + 8 * size.trained + frozen) // self.ranks if self.update else 0

    @property
    def update_without_activations(self) -> int:
        if not self.update:
            return 0
        size = self.size
        gathered = size.weights if self.ranks == 1 else size.outside_blocks + 2 * size.in_a_block
        loaded = size.weights * self.samplers_awake
        return self.trainer + 4 * size.trained // self.ranks + size.itemsize * (gathered + loaded)

    @property
    def activations(self) -> int:
        if not self.update:
            return 0
        size = self.size
        a_token = size.blocks * size.block_activations_a_token
        if self.update.activation_checkpointing:  # one block's are recomputed, and have gradients of their own
            a_token = size.blocks * size.block_input_a_token + 2 * size.block_activations_a_token
        return max(self.update.token_budget, self.longest) * (a_token + size.logits_a_token)

    @property
    def in_update(self) -> int:
        return self.update_without_activations + self.activations + _UPDATE_WORKSPACE

    def cache(self, sampler: LocalSampler, card: int) -> int:
        """The user's size, or else the sampler's usual share of the card, or what is left if that is less."""
        if sampler.cache_gib:
            return int(sampler.cache_gib * GIB)
        spare = (self.free - self._sampling_without_cache - _SAMPLING_WORKSPACE) // len(self.samplers)
        return max(min(int(sampler.gpu_cache_share * card), spare // _CACHE_STEP * _CACHE_STEP), self._least_cache)

    def in_sampling(self, card: int) -> int:
        return (
            self._sampling_without_cache + sum(self.cache(each, card) for each in self.samplers) + _SAMPLING_WORKSPACE
        )

    def fits(self, card: int) -> bool:
        return max(self.in_update, self.in_sampling(card)) <= self.free

    def cannot_fit(self, card: int) -> bool:
        """True if what is counted exactly is too much already."""
        return max(self.update_without_activations, self.in_sampling(card) - _SAMPLING_WORKSPACE) > self.free

    def remedies(self, card: int) -> Iterator[str]:
        """Each is enough by itself."""
        lean, changes = self, []
        if self.in_sampling(card) > self.free and any(sampler.cache_gib for sampler in self.samplers):
            lean = replace(lean, samplers=[type(sampler)() for sampler in self.samplers])
            changes.append("the sampler's cache_gib null")
        if self.update and not lean.fits(card):
            if not self.update.activation_checkpointing:
                changes.append("model.update.activation_checkpointing true")
            lean = replace(lean, update=replace(self.update, activation_checkpointing=True))
        if lean.update and not lean.fits(card) and lean.update.token_budget > self.longest:
            lean = replace(lean, update=replace(lean.update, token_budget=self.longest))
            changes.append(f"model.update.token_budget {self.longest}")
        if lean.fits(card):
            yield " and ".join(changes)
        elif self.update:
            adapters = replace(self.size, trained=min(int(_ADAPTER_SHARE * self.size.weights), self.size.trained))
            if replace(lean, size=adapters).fits(card):
                yield " and ".join(["model.lora.rank 32", *changes])
            more = (
                ranks for ranks in range(self.ranks + 1, _MOST_RANKS_SUGGESTED) if replace(lean, ranks=ranks).fits(card)
            )
            if ranks := next(more, None):
                yield " and ".join([f"{ranks} GPUs", *changes])

    @property
    def _sampling_without_cache(self) -> int:
        return self.trainer + self.size.itemsize * self.size.weights * len(self.samplers)

    @property
    def _least_cache(self) -> int:
        return self.longest * self.size.cache_a_token


def plan_memory(
    source: ModelSource,
    dtype: torch.dtype,
    device: torch.device,
    samplers: Sequence[Sampler],
    longest: int,
    update: UpdateSettings | None = None,
    lora: LoraSettings = LoraSettings(),
    has_kl_model: bool = False,
    awake: Sampler | None = None,
) -> None:
    """Tell the samplers their share of a GPU, or refuse. Every rank must call it.

    `awake` is one of them that keeps its weights during the update.
    """
    if not (memory := _gpu_memory(device)):
        return
    frees, cards = zip(*on_every_rank(lambda: memory), strict=True)
    local, card = [sampler for sampler in samplers if isinstance(sampler, LocalSampler)], min(cards)
    size = ModelSize.of(source, dtype, lora)
    budget = Budget(size, local, longest, min(frees), update, len(frees), has_kl_model, int(awake in local))
    on_first_rank(lambda: _announce(budget, card))
    for sampler in local:
        sampler.plan(budget.cache(sampler, card), longest)


def _gpu_memory(device: torch.device) -> tuple[int, int] | None:
    """What is free, and the whole."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)


def _announce(budget: Budget, card: int) -> None:
    cache = sum(budget.cache(sampler, card) for sampler in budget.samplers)
    needs = f"{budget.in_update / GIB:.1f} GiB to update and " if budget.update else ""
    needs += f"{budget.in_sampling(card) / GIB:.1f} GiB to sample, with a KV cache of {cache / GIB:.1f}"
    needs = f"each GPU has {budget.free / GIB:.1f} GiB free, and needs about {needs}"
    if budget.fits(card):
        say(f"Memory: {needs}")
        return
    remedies = "; or with ".join(budget.remedies(card))
    advice = (
        f"It would fit with {remedies}" if remedies else "It needs a larger GPU, a smaller model or a lower max_tokens"
    )
    if budget.cannot_fit(card):
        raise CRTError(f"{needs}. {advice}")
    warn(f"memory may run out: {needs}. {advice}")
