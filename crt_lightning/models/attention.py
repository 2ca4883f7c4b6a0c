"""Our own attention for any standard decoder: one whose tokens meet only in causal attention, perhaps in a window.

A call to such a model may give a `layout`, which then does the attending. That lets one row hold many sequences, and
lets the sampler keep the cache. Whether a model is standard is found by running it, so no family is named here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from crt_lightning.base.console import warn
from crt_lightning.base.devices import memory_shortage
from crt_lightning.models.architecture import is_hybrid, rope_type

_OURS = "crt_sdpa"
# The mean difference in logits that rounding may explain, as a share of their spread.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25}
_FAR = 2**17  # a position at which masks are tried


@dataclass(frozen=True)
class Layout:
    """How packed tokens make up whole sequences: as blocks of rows of like length, padded on the right."""

    blocks: list[tuple[int, int]]  # the rows and the width of each
    tokens: Tensor  # [cells]; which packed token stands in each cell of the blocks
    cells: Tensor  # [packed tokens]; the cell that gives each its output

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """From [1, heads, tokens, size] each to [1, tokens, heads, size]."""

        def in_blocks(states: Tensor) -> list[Tensor]:  # [rows, heads, width, size] each
            cells = states[0].transpose(0, 1).index_select(0, self.tokens)
            parts = cells.split([rows * width for rows, width in self.blocks])
            return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.blocks, strict=True)]

        blocks = zip(in_blocks(query), in_blocks(key), in_blocks(value), strict=True)
        cells = [causal_attention(*block, scale, window).transpose(1, 2).flatten(0, 1) for block in blocks]
        return torch.cat(cells).index_select(0, self.cells)[None]


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    """All are [rows, heads, positions, head size], with fewer heads of keys. The queries are of the last positions."""
    queries, keys, mask = query.shape[2], key.shape[2], None
    if queries < keys or (window and window < keys):
        mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
        mask = mask.triu_(keys - queries - window + 1) if window else mask
    return masked_attention(query, key, value, mask, scale)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """With no mask it is causal."""
    # On a GPU only FlashAttention shares keys among heads, and it takes neither float32 nor a mask. Torch would
    # fall back on the kernel whose memory is quadratic in the length.
    if _on_gpu(query) and (query.dtype == torch.float32 or mask is not None):
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    shared = key.shape[1] != query.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=shared)


def _on_gpu(states: Tensor) -> bool:
    return states.is_cuda


def agrees_with_plain_model(name: str, fast_logits: Callable[[], Tensor | None], plain_logits: Tensor) -> bool:
    """Fast paths stand on Transformers' inner workings, which change. Each is tried on a few tokens before use.

    `fast_logits` gives None for a model that the path is not meant for, which deserves no warning.
    """
    try:
        if (logits := fast_logits()) is None:
            return False
        gap = (logits - plain_logits).abs().mean()
        is_near = gap <= _TOLERANCE.get(plain_logits.dtype, 0.25) * plain_logits.std()
        cause = "" if is_near or not plain_logits.isfinite().all() else "gives other logits"
    except Exception as error:
        if memory_shortage(error):
            raise
        cause = f"fails with {type(error).__name__}: {error!s:.200}"
    if cause:
        warn(f"{name} does not fit this model or these library versions, so the slower plain path is used. It {cause}")
    return not cause


def takes_layouts(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == _OURS


@torch.no_grad()
def use_own_attention(model: PreTrainedModel) -> None:
    """If the model is a standard decoder, a call to it may from now on give a `layout`."""
    # These rotary tables depend on the longest position in the pass.
    rope_varies = rope_type(model.config) in ("dynamic", "longrope")
    is_pluggable = model.config._attn_implementation == "sdpa" and model.is_backend_compatible()
    if rope_varies or is_hybrid(model.config) or not is_pluggable:
        return
    # Three sequences share their first token. The middle one, of tokens 3 to 5, is a stranger to the other two.
    ids = torch.arange(8, device=model.device) % model.config.get_text_config().vocab_size
    positions = ids.new_tensor([[0, 1, 2, 1, 2, 3, 1, 2]])
    places, stranger = ids.new_tensor([[0, 1, 2], [0, 6, 7]]), ids.new_tensor([0, 3, 4, 5])
    layout = Layout([(2, 3), (1, 4)], torch.cat([places.flatten(), stranger]), ids.new_tensor([0, 1, 2, 7, 8, 9, 4, 5]))

    def packed_logits(positions: Tensor) -> Tensor:
        return model(input_ids=ids[None], position_ids=positions, layout=layout, use_cache=False).logits[0, places]

    def poison(layer: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, stranger[1:], torch.nan)

    def logits_if_standard() -> Tensor | None:
        AttentionInterface.register(_OURS, _attend)
        AttentionMaskInterface.register(_OURS, _Mask)
        model.set_attn_implementation(_OURS)
        if not _attends_plainly(model, ids[places]):
            return None
        # Rounding could hide a small leak between sequences, or positions that are ignored. It cannot hide these.
        with model.get_input_embeddings().register_forward_hook(poison):
            logits = packed_logits(positions)
            is_standard = logits.isfinite().all() and not logits.equal(packed_logits(2 * positions))
        return logits if is_standard else None

    if not agrees_with_plain_model("Packing", logits_if_standard, model(input_ids=ids[places], use_cache=False).logits):
        model.set_attn_implementation("sdpa")


def _attends_plainly(model: PreTrainedModel, ids: Tensor) -> bool:
    """Whether every layer hands its attention over, and asks for nothing but a causal mask, in a window at most."""
    verdicts: list[bool] = []

    def note(mask: Any, arguments: dict[str, Any]) -> None:
        extras = [name for name, each in arguments.items() if torch.is_tensor(each) and "position_ids" not in name]
        verdicts.append(isinstance(mask, _Mask) and mask.is_causal() and not extras and not arguments.get("softcap"))

    model(input_ids=ids, note_attention=note, use_cache=False)
    return len(verdicts) >= model.config.get_text_config().num_hidden_layers and all(verdicts)


class _Mask:
    """What a model asked its mask to be. The mask is made only for a call that has no layout."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self.window: int | None = arguments.get("local_size")

    @cached_property
    def tensor(self) -> Tensor | None:
        return AttentionMaskInterface()["sdpa"](**self._arguments)

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask | Tensor":
        """A model may slice its mask to the queries whose logits are wanted, which is usually all of them."""
        if all(not part.start and part.stop is None for part in index):
            return self
        return AttentionMaskInterface()["sdpa"](**self._arguments | {"allow_is_causal_skip": False})[index]

    def is_causal(self) -> bool:
        keys = torch.arange(_FAR + 2, device=self._arguments.get("device"))
        queries, first = keys[[0, 1, _FAR - 1, _FAR], None], keys[0]
        try:
            seen = self._arguments["mask_function"](first, first, queries, keys)
        except IndexError:  # it looks tokens up, as when those of an image see one another
            return False
        return seen.equal((keys <= queries) & (keys > queries - (self.window or len(keys))))


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    layout: Any = None,
    note_attention: Callable[[Any, dict[str, Any]], None] | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    if layout is not None:
        return layout.attend(query, key, value, arguments.get("scaling"), attention_mask.window), None
    if note_attention:
        note_attention(attention_mask, arguments)
    mask = attention_mask.tensor if isinstance(attention_mask, _Mask) else attention_mask
    return AttentionInterface()["sdpa"](layer, query, key, value, mask, **arguments)
