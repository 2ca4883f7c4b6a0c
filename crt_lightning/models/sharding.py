"""Puts a model under FSDP, and gets whole weights into and out of its shards."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from crt_lightning.base.ranks import on_every_rank, rank
from crt_lightning.models.architecture import blocks
from crt_lightning.models.files import Weights


def shard(model: PreTrainedModel, mesh: DeviceMesh, compute_dtype: torch.dtype, kept_whole: set[nn.Parameter]) -> None:
    """FSDP computes with a copy of each weight, even on one rank. Those that are `kept_whole` are used as they are."""
    # Casting the blocks' inputs would round rotary tables that some models keep in float32.
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    reshard = None if mesh.size() > 1 else False
    # What is left after the blocks is one unit, which keeps a tied embedding and output head together.
    for unit in (*reversed(blocks(model)), model):
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=reshard, ignored_params=kept_whole)


def whole(weight: Tensor) -> Tensor:
    return weight.to(weight.device_mesh.device_type).full_tensor() if isinstance(weight, DTensor) else weight  # type: ignore[attr-defined]


def shard_like(target: Tensor, weight: Tensor) -> Tensor:
    if not isinstance(target, DTensor):
        return weight
    return distribute_tensor(weight, target.device_mesh, target.placements, src_data_rank=None)


def kept_by_first_rank(weights: Weights) -> dict[str, Tensor]:
    """Every rank takes part in the gathering; the others keep nothing."""
    return {name: weight.cpu() for name, weight in weights if rank() == 0}


def read_by_first_rank(weights: Weights, read: Callable[[Weights], None]) -> None:
    """As `kept_by_first_rank`, but no rank need hold more than a tensor."""
    remaining, failure = iter(weights), None
    try:
        if rank() == 0:
            read(entry for entry in remaining)
    except Exception as error:
        failure = error
    deque(remaining, maxlen=0)  # the others are waiting in the next gather, even if this rank has failed

    def report() -> None:
        if failure:
            raise failure

    on_every_rank(report)
