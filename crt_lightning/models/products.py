"""Products with a weight: the fastest on a CPU, and in float32 with a weight that is stored in 16 bits."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._pytree import tree_map_only

from crt_lightning.base.devices import fastest_dtype

aten = torch.ops.aten

_FEWEST_WEIGHTS = 2**16  # under this, calling oneDNN costs more than it saves
_ROWS_WORTH_SWAPPING = {torch.float32: range(12, 257), torch.bfloat16: range(32, 257)}
# A few rows read each widened value a few times, so a slice must stay in the processor's last cache.
_WIDENED_AT_ONCE = {"few rows": 2**20, "many rows": 2**22, "cuda": 2**27}
_MANY_ROWS = 256


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, with no gradient and no copy of the weight."""
    if isinstance(weight, Widened):
        return _widened_product(rows, weight)
    if not (weight.is_cpu and weight.numel() >= _FEWEST_WEIGHTS and _onednn_serves(weight.dtype)):
        return linear(rows, weight)
    # oneDNN rearranges its second operand in every call, so that should be the small one.
    if len(rows) in _ROWS_WORTH_SWAPPING[weight.dtype]:
        return _onednn_product(weight, rows.contiguous()).T.contiguous()
    return _onednn_product(rows, weight)


def _widened_product(rows: Tensor, weight: "Widened") -> Tensor:
    if len(rows) >= _MANY_ROWS:
        return torch.cat([product(rows, part) for _, part in weight.slices(len(rows))], 1)
    # With the weight on the left, each slice fills a block of the result, and nothing has to be joined.
    columns = rows.T.contiguous() if len(rows) in _ROWS_WORTH_SWAPPING[torch.float32] else rows.T
    result = rows.new_empty(len(weight), len(rows))
    for start, part in weight.slices(len(rows)):
        torch.mm(part, columns, out=result[start : start + len(part)])
    return result.T.contiguous()


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


@cache
def _onednn_serves(dtype: torch.dtype) -> bool:
    """Its operator is private to torch, and some builds lack it."""
    is_native = dtype in (torch.float32, fastest_dtype(torch.device("cpu")))
    if not (is_native and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    left, right = torch.ones(1, 3, dtype=dtype), torch.arange(6, dtype=dtype).view(2, 3)
    try:
        return torch.equal(_onednn_product(left, right), linear(left, right))
    except (AttributeError, RuntimeError, TypeError):
        return False


class Widened(Tensor):
    """A frozen float32 weight whose values are `stored` in 16 bits, which loses nothing if it was published so.

    To a model and to autograd it is a float32 tensor, so any architecture can hold one. Products and look-ups widen a
    slice at a time. Any other operation widens all of it, for as long as that operation takes.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> "Widened":
        layout = {"strides": stored.stride(), "storage_offset": stored.storage_offset(), "device": stored.device}
        return Tensor._make_wrapper_subclass(cls, stored.shape, dtype=torch.float32, **layout)  # type: ignore[arg-type]

    def __init__(self, stored: Tensor) -> None:
        self.stored = stored

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Widened({self.stored!r})"

    def slices(self, rows: int) -> Any:
        """Where each slice of this matrix begins, and its float32 values, which the next slice overwrites."""
        values = _WIDENED_AT_ONCE["cuda" if self.is_cuda else "few rows" if rows < _MANY_ROWS else "many rows"]
        size = min(max(values // self.shape[1], 1), len(self))
        room = torch.empty(size, self.shape[1], device=self.device)
        for index, part in enumerate(self.stored.split(size)):
            yield index * size, room[: len(part)].copy_(part)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:  # type: ignore[override]
        def run(read: Callable[[Widened], Tensor]) -> Any:
            some, others = tree_map_only(Widened, read, (arguments, named or {}))
            return operation(*some, **others)

        if operation.is_view and operation is not aten.view.dtype:
            return tree_map_only(Tensor, Widened, run(as_stored))
        if operation in (aten.embedding.default, aten.index.Tensor):
            return run(as_stored).float()
        if operation is aten.mm.default and isinstance(arguments[1], Widened):
            return _times(*arguments)
        if operation is aten.addmm.default and isinstance(arguments[2], Widened) and not named:
            return _times(*arguments[1:]).add_(arguments[0])
        if operation._schema.is_mutable and isinstance(arguments[0], Widened):
            raise RuntimeError("a frozen weight that is stored in 16 bits cannot be written to")
        return run(lambda weight: weight.stored.float())


def as_stored(weight: Tensor) -> Tensor:
    return weight.stored if isinstance(weight, Widened) else weight


def _times(rows: Tensor, matrix: Widened) -> Tensor:
    if matrix.stride(0) == 1:  # a linear layer's forward pass
        return product(rows, Widened(matrix.stored.T))
    total = rows.new_zeros(len(rows), matrix.shape[1])
    for start, part in matrix.slices(len(rows)):
        total.addmm_(rows[:, start : start + len(part)], part)
    return total
