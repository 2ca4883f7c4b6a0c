"""vLLM's own weight transfer, which goes from the trainer's GPU to a server's without touching a disk."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from queue import Empty, Queue
from typing import Any, cast

import torch
from torch import Tensor

from crt_lightning.base.errors import CRTError
from crt_lightning.base.http import JsonClient

# Threads that use several NCCL groups on one GPU at once can deadlock.
_ONE_AT_A_TIME = threading.Lock()


class NcclGroup:
    """The first rank and one server's workers. Each server has its own, so that it can fail and rejoin alone.

    `client` must not retry, since no step of a transfer is safe to repeat.
    """

    def __init__(self, client: JsonClient, workers: int, device: torch.device, timeout: float, is_local: bool) -> None:
        self._client, self._workers, self._device, self._timeout, self._is_local = (
            client,
            workers,
            device,
            timeout,
            is_local,
        )
        self._engine: Any = None
        self._weights: Mapping[str, Tensor] = {}
        self._outcomes: Queue[Exception | None] = Queue()

    def send(self, weights: Mapping[str, Tensor]) -> None:
        """They are in host memory, and pass through the GPU a buffer at a time.

        A broadcast waits for ever for a server that has failed, so it runs in a thread, and is aborted if need be.
        """
        self._weights, self._outcomes = weights, Queue()
        with _ONE_AT_A_TIME:
            threading.Thread(target=self._broadcast, args=[self._outcomes], name="nccl", daemon=True).start()
            try:
                failure = self._outcomes.get(timeout=self._timeout)
            except Empty:
                failure = TimeoutError(f"it took over {self._timeout:g} seconds")
            if failure:
                self.leave()
        self._weights = {}
        if failure:
            raise CRTError(f"cannot pass weights to {self._client.url} by NCCL: {failure!s:.300}") from failure

    def leave(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            with suppress(Exception):  # the server may be gone
                engine.shutdown()

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """All that vLLM's `ModuleSource` asks of a module. Its other kinds of source differ between releases."""
        return ((name, weight.to(self._device)) for name, weight in self._weights.items())

    # vLLM's engine calls these four. Its own client would send even loopback requests through $HTTP_PROXY.
    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("/update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._post("/finish_weight_update")

    def _post(self, path: str, body: dict[str, Any] | None = None) -> None:
        outcomes = self._outcomes
        try:
            self._client.post(path, body)
        except CRTError as error:
            outcomes.put(error)
            raise

    def _broadcast(self, outcomes: "Queue[Exception | None]") -> None:
        try:
            # Each thread has a current GPU of its own.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                self._engine = self._engine or self._join()
                self._engine.send_weights()
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    def _join(self) -> Any:
        from vllm.distributed.weight_transfer.base import ModuleSource
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine
        from vllm.utils.network_utils import get_ip, get_open_port

        address, itself = "127.0.0.1" if self._is_local else get_ip(), cast(Any, self)
        meeting = NCCLTrainerInitInfo(address, get_open_port(), 1 + self._workers, rank=0)
        return NCCLTrainerWeightTransferEngine.trainer_init(meeting, client=itself, source=ModuleSource(itself))


def can_use_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("vllm") is not None


def own_version() -> str:
    """As a server's /version would give it."""
    import vllm

    return str(vllm.__version__)
