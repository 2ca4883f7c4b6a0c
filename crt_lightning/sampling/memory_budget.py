"""Works out what a run needs of its device before any weight is loaded, and sizes the KV cache and the passes to fit.

Weights, gradients and optimiser state are counted exactly. Activations and workspace are estimates, so they can cause
a warning but never a refusal.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from crt_lightning.base.console import say, warn
from crt_lightning.base.errors import CRTError
from crt_lightning.base.memory import Memory, memory_of
from crt_lightning.base.ranks import on_every_rank, on_first_rank, world_size
from crt_lightning.models.architecture import blocks
from crt_lightning.models.lean_layers import has_plain_head
from crt_lightning.models.lora import choose_trained_weights
from crt_lightning.models.source import ModelSource
from crt_lightning.models.weights import keeps_base_whole
from crt_lightning.sampling.interface import CPU_CACHE_BYTES, LocalSampler, Sampler
from crt_lightning.sampling.torch.kv_cache import bytes_per_position
from crt_lightning.settings.update import NO_LORA, USUAL_RANK, LoraSettings, UpdateSettings

GIB = 2**30
# Logits, fragmentation, and on a GPU also CUDA graphs and NCCL's buffers.
_WORKSPACE = {"cuda": 3 * GIB, "cpu": GIB}
_CACHE_STEP = GIB // 2  # the cache's size changes the rounding, so it should not follow every change in free memory
_ADAPTER_SHARE = 0.02  # of the weights, at the usual rank
_MOST_RANKS_SUGGESTED = 1024


@dataclass(frozen=True)
class Training:
    """The settings that an update's memory depends on."""

    update: UpdateSettings
    lora: LoraSettings = NO_LORA
    has_kl_model: bool = False
    has_warm_start: bool = False

    @property
    def adapters_only(self) -> bool:
        return bool(self.lora.rank) and not self.has_warm_start


@dataclass(frozen=True)
class ModelSize:
    """Counts of parameters, and then bytes."""

    weights: int
    trained: int
    outside_blocks: int
    in_a_block: int
    blocks: int
    dtype: torch.dtype
    published: torch.dtype
    cache_a_token: int
    block_input_a_token: int
    block_activations_a_token: int
    logits_a_token: int

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, lora: LoraSettings = NO_LORA) -> "ModelSize":
        model, text = source.skeleton(dtype), source.config.get_text_config()
        is_sliced = False
        with torch.device("meta"):
            with suppress(RuntimeError, ValueError, TypeError):  # some models cannot run without values
                is_sliced = has_plain_head(model, attention_mask=torch.ones(1, 1, 1, 1, dtype=torch.bool))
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
            dtype=dtype,
            published=source.published_dtype,
            cache_a_token=bytes_per_position(source.config, dtype),
            block_input_a_token=dtype.itemsize * hidden,
            # Attention and the gated MLP keep their inputs and outputs, and the two norms keep float32 copies.
            block_activations_a_token=dtype.itemsize * (8 * hidden + 4 * inner) + 8 * hidden,
            # Otherwise all the logits exist at once, and so does their gradient.
            logits_a_token=0 if is_sliced else 2 * dtype.itemsize * text.vocab_size,
        )


@dataclass(frozen=True)
class Budget:
    """Bytes for each rank. `longest` is the most tokens in a prompt and its response. Evaluation has no `training`."""

    size: ModelSize
    samplers: Sequence[LocalSampler]
    longest: int
    device: str
    memory: Memory
    training: Training | None = None
    ranks: int = 1
    awake: Sampler | None = None  # during the update

    @property
    def trainer(self) -> int:
        """What stays while the model samples: weights, AdamW's two moments, and on a CPU the reference's snapshot."""
        if not (training := self.training):
            return 0
        size, itemsize = self.size, self.size.dtype.itemsize
        state = 8 * size.trained
        if self.device == "cpu":
            state += 4 * size.trained if training.adapters_only else itemsize * size.weights
        if not training.adapters_only:
            return (state + (4 + itemsize * training.has_kl_model) * size.weights) // self.ranks
        base = size.published.itemsize * (size.weights - size.trained)
        base = base if self._base_is_whole else base * (1 + training.has_kl_model) // self.ranks
        return base + (state + 4 * size.trained * (1 + training.has_kl_model)) // self.ranks

    @property
    def update_without_activations(self) -> int:
        if not self.training:
            return 0
        size = self.size
        gathered = size.weights if self.ranks == 1 else size.outside_blocks + 2 * size.in_a_block
        gathered = size.trained if self._base_is_whole else gathered
        awake = sum(self._weights_of(sampler) for sampler in self.samplers if sampler is self.awake)
        return self.trainer + 4 * size.trained // self.ranks + size.dtype.itemsize * gathered + awake

    @property
    def activations(self) -> int:
        if not self.training:
            return 0
        size, update = self.size, self.training.update
        a_token = size.blocks * size.block_activations_a_token
        if update.activation_checkpointing:  # one block's are recomputed, and have gradients of their own
            a_token = size.blocks * size.block_input_a_token + 2 * size.block_activations_a_token
        return max(update.token_budget, self.longest) * (a_token + size.logits_a_token)

    @property
    def in_update(self) -> int:
        return self.update_without_activations + self.activations + _WORKSPACE[self.device]

    def cache(self, sampler: LocalSampler) -> int:
        """The user's size, or else the sampler's usual one, or what is left if that is less."""
        if sampler.cache_gib:
            return int(sampler.cache_gib * GIB)
        usual = sampler.gpu_cache_share * self.memory.whole
        if self.device == "cpu":  # a batch gains little once its cache takes longer to read than the weights
            weights = self.size.weights * self.size.dtype.itemsize
            usual = max(min(sampler.cpu_cache_share * self.memory.whole, weights), CPU_CACHE_BYTES)
        spare = (self.memory.free - self._sampling_without_cache - _WORKSPACE[self.device]) // len(self.samplers)
        return max(min(int(usual), spare // _CACHE_STEP * _CACHE_STEP), self.longest * self.size.cache_a_token)

    @property
    def in_sampling(self) -> int:
        return self._sampling_without_cache + sum(map(self.cache, self.samplers)) + _WORKSPACE[self.device]

    @property
    def fits(self) -> bool:
        return max(self.in_update, self.in_sampling) <= self.memory.free

    @property
    def cannot_fit(self) -> bool:
        """True if what is counted exactly is too much already."""
        return max(self.update_without_activations, self.in_sampling - _WORKSPACE[self.device]) > self.memory.free

    def fitted(self) -> "Budget":
        """With smaller passes if they are needed, and then with recomputed activations. Neither alters the gradient."""
        if not (training := self.training):
            return self
        for recomputes in sorted({training.update.activation_checkpointing, True}):
            update = replace(training.update, activation_checkpointing=recomputes)
            while True:
                budget = replace(self, training=replace(training, update=update))
                if budget.in_update <= self.memory.free:
                    return budget
                if update.token_budget <= self.longest:
                    break
                update = replace(update, token_budget=max(update.token_budget // 2, self.longest))
        return budget

    def with_adapters(self) -> "Budget":
        assert self.training
        size = replace(self.size, trained=min(int(_ADAPTER_SHARE * self.size.weights), self.size.trained))
        return replace(self, size=size, training=replace(self.training, lora=LoraSettings(USUAL_RANK)))

    def remedies(self) -> Iterator[str]:
        """Each is enough by itself."""
        lean, changes = self, []
        if self.in_sampling > self.memory.free and any(sampler.cache_gib for sampler in self.samplers):
            lean = replace(lean, samplers=[type(sampler)() for sampler in self.samplers])
            changes.append("the sampler's cache_gib null")
        if lean.fits:
            yield " and ".join(changes)
            return
        if lean.training:
            if not lean.training.lora.rank and lean.with_adapters().fits:
                yield " and ".join([f"LoRA (model.lora.rank {USUAL_RANK})", *changes])
            more = range(self.ranks + 1, _MOST_RANKS_SUGGESTED if self.device == "cuda" else 0)
            if ranks := next((ranks for ranks in more if replace(lean, ranks=ranks).fits), None):
                yield " and ".join([f"{ranks} GPUs", *changes])
        halves = (self.longest >> times for times in range(1, 5))
        if longest := next((each for each in halves if replace(lean, longest=each).fitted().fits), None):
            yield " and ".join([f"max_tokens lower by {self.longest - longest:,}", *changes])

    @property
    def _base_is_whole(self) -> bool:
        size, is_shared = self.size, any(sampler.shares_base for sampler in self.samplers)
        has_base = self.training is not None and self.training.adapters_only
        return has_base and keeps_base_whole(size.published, size.dtype, self.ranks, is_shared)

    def _weights_of(self, sampler: LocalSampler) -> int:
        size = self.size
        if sampler.shares_base and self._base_is_whole:
            return size.dtype.itemsize * size.trained
        is_compact = sampler.shares_base and not self.training
        return size.weights * min(size.dtype.itemsize, size.published.itemsize if is_compact else 4)

    @property
    def _sampling_without_cache(self) -> int:
        return self.trainer + sum(map(self._weights_of, self.samplers))


def plan_memory(
    source: ModelSource,
    dtype: torch.dtype,
    device: torch.device,
    samplers: Sequence[Sampler],
    longest: int,
    training: Training | None = None,
    awake: Sampler | None = None,
) -> UpdateSettings:
    """Tell the samplers their share of the device and return the update's settings, or refuse. Every rank must call it.

    `awake` is one of them that keeps its weights during the update.
    """
    memory = memory_of_each_rank(device)
    local = [sampler for sampler in samplers if isinstance(sampler, LocalSampler)]
    size = ModelSize.of(source, dtype, training.lora if training else NO_LORA)
    budget = Budget(size, local, longest, device.type, memory, training, world_size(), awake).fitted()
    on_first_rank(lambda: _announce(budget, training))
    for sampler in local:
        sampler.plan(budget.cache(sampler), longest)
    return budget.training.update if budget.training else UpdateSettings()


def memory_of_each_rank(device: torch.device) -> Memory:
    """The least that any has. Ranks on one CPU share its memory. Every rank must call it."""
    found = on_every_rank(lambda: (socket.gethostname(), memory_of(device)))
    hosts = [host for host, _ in found]
    shares = [[size // (hosts.count(host) if device.type == "cpu" else 1) for size in each] for host, each in found]
    return Memory(*map(min, zip(*shares, strict=True)))


def _announce(budget: Budget, asked: Training | None) -> None:
    cache = sum(map(budget.cache, budget.samplers))
    needs = f"{budget.in_update / GIB:.1f} GiB to update and " if asked else ""
    needs += f"{budget.in_sampling / GIB:.1f} GiB to sample, with a KV cache of {cache / GIB:.1f}"
    holder = "each GPU" if budget.device == "cuda" else "each rank" if budget.ranks > 1 else "this machine"
    needs = f"{holder} has {budget.memory.free / GIB:.1f} GiB free, and needs up to {needs}"
    if budget.fits:
        say(f"Memory: {needs}")
        if budget.training and budget.training != asked:
            update = budget.training.update
            recomputes = ", and recomputes its activations" if update.activation_checkpointing else ""
            say(f"  To fit, each pass of the update takes up to {update.token_budget:,} tokens{recomputes}")
        return
    remedies = "; or with ".join(budget.remedies())
    larger = "a larger GPU" if budget.device == "cuda" else "more memory"
    advice = f"It would fit with {remedies}" if remedies else f"It needs {larger} or a smaller model"
    if budget.cannot_fit:
        raise CRTError(f"{needs}. {advice}")
    warn(f"memory may run out: {needs}. {advice}")
