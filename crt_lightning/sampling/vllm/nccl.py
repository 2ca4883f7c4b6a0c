"""vLLM's own weight transfer, which goes from the trainer's GPU to a server's without touching a disk."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor

from crt_lightning.base.errors import CRTError

# Threads that use several NCCL groups on one GPU at once can deadlock.
_ONE_AT_A_TIME = threading.Lock()


class NcclGroup:
    """The first rank and one server's workers. Each server has its own, so that it can fail and rejoin alone."""

    def __init__(self, url: str, workers: int, device: torch.device, timeout: float, is_local: bool) -> None:
        self._url, self._workers, self._device, self._timeout, self._is_local = url, workers, device, timeout, is_local
        self._engine: Any = None
        self._weights: Mapping[str, Tensor] = {}

    def send(self, weights: Mapping[str, Tensor]) -> None:
        """They are in host memory, and pass through the GPU a buffer at a time."""
        self._weights = weights
        try:
            with _ONE_AT_A_TIME, _current(self._device):
                self._engine = self._engine or self._join()
                self._engine.send_weights()
        except Exception as error:  # from NCCL, torch's store or requests
            self.leave()
            raise CRTError(
                f"cannot pass weights to {self._url} by NCCL: {error!s:.300}. To use a folder instead, start the "
                "server without --weight-transfer-config"
            ) from error
        finally:
            self._weights = {}

    def leave(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            with suppress(Exception):  # the server may be gone
                engine.shutdown()

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """All that vLLM's `ModuleSource` asks of a module. Its other kinds of source differ between releases."""
        return ((name, weight.to(self._device)) for name, weight in self._weights.items())

    def _join(self) -> Any:
        from vllm.distributed.weight_transfer.base import ModuleSource
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine
        from vllm.utils.network_utils import get_ip, get_open_port

        address = "127.0.0.1" if self._is_local else get_ip()
        meeting = NCCLTrainerInitInfo(address, get_open_port(), 1 + self._workers, rank=0)
        client, source = HTTPVLLMWeightSyncClient(self._url, self._timeout), ModuleSource(cast(Any, self))
        return NCCLTrainerWeightTransferEngine.trainer_init(meeting, client=client, source=source)


def can_use_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("vllm") is not None


def _current(device: torch.device) -> AbstractContextManager[Any]:
    """Each thread has a current GPU of its own."""
    return torch.cuda.device(device if device.type == "cuda" else -1)
