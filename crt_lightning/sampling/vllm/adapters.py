"""Hands LoRA adapters to vLLM, and tests that it applies them.

vLLM passes over layers whose names it does not know, and one update changes an adapter too little to show in a probe.
So a strong random adapter is tried once. After that, each adapter has a name of its own that requests must give, and
vLLM refuses a name that it does not hold.

The base model is asked through a blank adapter. In a mixed batch, vLLM's CPU kernels give the last adapter to rows
that name none.
"""

from collections.abc import Callable, Container
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.models.lora import Adapter
from crt_lightning.sampling.interface import BaseRequest, Request
from crt_lightning.sampling.vllm.terms import open_to_servers, probe_log_probs

BASE, ON_TOP = "base", "on top"  # the two uses of an adapter: the blank one, and the one last loaded
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can make room for
_CLEAR_MOVE = 4  # times the tolerance
_FIRST_STRENGTH, _GROWTH, _TRIES = 0.05, 1.5, 12  # a strength is the size of a layer's change over that of its weight


class AdapterFolder:
    """It must last while the adapter is in use, since vLLM reads it again if it has had to make room."""

    def __init__(self, adapter: Adapter, parent: Path | None) -> None:
        self._folder = TemporaryDirectory(prefix="crt-adapter-", dir=parent)
        self.path, self.name = self._folder.name, Path(self._folder.name).name
        adapter.save(Path(self.path))
        open_to_servers(Path(self.path), parent)

    def remove(self) -> None:
        self._folder.cleanup()


def use_for(request: Request, held: Container[str]) -> str:
    return ON_TOP if ON_TOP in held and not isinstance(request, BaseRequest) else BASE


def blank(like: Adapter) -> Adapter:
    return Adapter({name: torch.zeros_like(weight) for name, weight in like.weights.items()}, like.settings)


def room_for(adapter: Adapter) -> dict[str, int]:
    """vLLM's arguments for batches that mix this adapter and a blank one."""
    rank = next((rank for rank in _RANKS if rank >= (adapter.settings.rank or 0)), _RANKS[-1])
    return {"max_lora_rank": rank, "max_loras": 2}


def is_applied(
    model: PreTrainedModel,
    like: Adapter,
    probe_ids: list[int],
    tolerance: float,
    gap_with: Callable[[Adapter, Tensor], float],
) -> bool:
    """`gap_with` loads an adapter, and says how far vLLM's probe then is from the given one. A no is only a warning."""
    try:
        gap = gap_with(*_trial_adapter(model, like, probe_ids, tolerance))
        problem = f"with a trial adapter, its log-probabilities are {gap:.2f} from those of Transformers"
        require(gap <= tolerance, problem)
    except (CRTError, ValueError, RuntimeError) as error:
        warn(f"vLLM will get whole merged weights, since it did not take an adapter (see docs/scaling.md): {error}")
        return False
    return True


@torch.no_grad()
def _trial_adapter(
    model: PreTrainedModel, like: Adapter, probe_ids: list[int], tolerance: float
) -> tuple[Adapter, Tensor]:
    """A random one that clearly moves the probe, and the probe's log-probabilities with it."""
    generator, plain = torch.Generator().manual_seed(0), probe_log_probs(model, probe_ids)
    factors = {name: torch.randn(weight.shape, generator=generator) for name, weight in like.weights.items()}
    scale, layers = like.settings.alpha / (like.settings.rank or 1), []
    for name in dict.fromkeys(name.partition(".lora_")[0] for name in factors):
        layer = model.get_submodule(name)
        down, up = (factors[f"{name}.lora_{side}.default.weight"] for side in "AB")
        size = scale * ((up.T @ up) * (down @ down.T)).sum().sqrt()  # the norm of their product
        up *= _FIRST_STRENGTH * torch.linalg.norm(layer.get_parameter("weight"), dtype=torch.float32).cpu() / size
        layers.append((layer, down, up))
    for _ in range(_TRIES):
        hooks = [_add_on_the_side(layer, down, scale * up) for layer, down, up in layers]
        moved = probe_log_probs(model, probe_ids)
        for hook in hooks:
            hook.remove()
        if (moved - plain).abs().mean() >= _CLEAR_MOVE * tolerance:
            return Adapter(factors, like.settings), moved
        for _layer, _down, up in layers:
            up *= _GROWTH
    raise CRTError("no trial adapter changes this model enough to tell whether vLLM applies it")


def _add_on_the_side(layer: torch.nn.Module, down: Tensor, up: Tensor) -> torch.utils.hooks.RemovableHandle:
    return layer.register_forward_hook(
        lambda _, inputs, output: output + inputs[0] @ down.T.to(output) @ up.T.to(output)
    )
