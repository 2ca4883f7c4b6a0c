"""vLLM servers as a sampler: it keeps track of the weights and adapters that they should hold, and delivers them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import status, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.ranks import on_first_rank, world_size
from crt_lightning.base.seeds import digest
from crt_lightning.models.architecture import fingerprint
from crt_lightning.models.files import Weights
from crt_lightning.models.lora import Adapter
from crt_lightning.models.sharding import kept_by_first_rank
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Progress, Request, Sampler
from crt_lightning.sampling.vllm.adapters import (
    BASE,
    ON_TOP,
    AdapterFolder,
    blank,
    is_applied,
    use_for,
)
from crt_lightning.sampling.vllm.connection import Connection, Expected, explaining_failed_delivery
from crt_lightning.sampling.vllm.roster import Roster
from crt_lightning.sampling.vllm.terms import (
    MOST_SEQUENCES,
    PROBE,
    PROBE_TOLERANCE,
    longest_sequence,
    open_to_servers,
    probe_log_probs,
    require_room,
)
from crt_lightning.settings.decoding import Decoding

_Result = TypeVar("_Result")
# A server is asked for this many times the responses that it runs at once. A request's time in its queue counts
# against the timeout. But a group keeps its places until its longest response ends, so fewer would leave it idle.
_OVERBOOKING = 2


class ServerPool(Sampler):
    """Servers that hold the same weights. The first rank sends those, and every rank sends requests.

    `places` name what the servers occupy, which no other sampler of the run may.
    """

    follows_decoding = is_remote = True
    places: list[str]

    def __init__(
        self, weights_dir: str | None, timeout: float, retries: int, tolerance: float, max_num_seqs: int
    ) -> None:
        self._folder = Path(weights_dir).expanduser().absolute() if weights_dir else None
        require(tolerance > 0, "the server's tolerance must be above 0")
        require(max_num_seqs >= 1, "the server's max_num_seqs must be at least 1")
        require(not self._folder or self._folder.is_dir(), f"the server's weights_dir {weights_dir} is not a folder")
        self._connect = partial(Connection, timeout=timeout, retries=retries, tolerance=tolerance)
        self._tolerance, self._max_num_seqs = tolerance, max_num_seqs
        self._roster = Roster([])
        self._adapters: dict[str, str] = {}  # their names on the servers, by use
        self._adapter_folders: dict[str, AdapterFolder] = {}  # on the first rank

    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        self._source, self._dtype, self._device = model, dtype, device
        self._family = f"crt-lightning:{digest(str(model.skeleton(dtype)))}:"
        self._adopt(self._take_over)

    def load_weights(self, weights: Weights) -> None:
        kept = kept_by_first_rank(weights)

        def send() -> None:
            model = self._source.with_weights(kept, self._dtype)
            self._expected = self._expect(model)
            self._send(lambda: model)
            self._set_adapter(ON_TOP, None)

        self._adopt(send)

    def load_adapter(self, adapter: Adapter | None) -> None:
        def send() -> None:
            self._expected = self._original
            self._send(lambda: self._source.load(self._dtype))  # only to a server that has restarted or had others
            self._set_adapter(ON_TOP, adapter)

        self._adopt(send)

    def wants_weights_again(self) -> bool:
        def has_newcomer() -> bool:
            before = self._roster.live
            self._welcome_back()
            return self._roster.live != before or bool(self._behind())

        return self._adopt(has_newcomer)

    def sample(self, requests: Sequence[Request], decoding: Decoding, progress: Progress) -> list[list[Completion]]:
        def ask(server: Connection, request: Request) -> list[Completion]:
            return server.sample(request, decoding, self._adapters.get(use_for(request, self._adapters)))

        def verify(server: Connection) -> None:
            server.verify(self._expected, self._adapters.get(BASE))

        context = min(server.context for server in self._roster.servers)
        require_room(longest := longest_sequence(requests, decoding), context, "raise the server's --max-model-len")
        limits = {
            server: _OVERBOOKING * server.running_at_once(longest, self._max_num_seqs) // world_size()
            for server in self._roster.servers
        }
        return self._roster.answers(requests, ask, verify, limits, progress)

    def sleep(self) -> None:
        """Their memory is not the trainer's."""

    def fingerprint(self) -> str:
        return f"vLLM server {' '.join(sorted({str(server.version) for server in self._roster.servers}))}"

    def close(self) -> None:
        for use in (ON_TOP, BASE):
            self._drop_adapter(use)
        for server in self._roster.servers:
            server.leave_nccl()

    def _check_servers(self, model: ModelSource) -> None:
        """Every server must answer now, since one that does not is most likely a mistake."""
        for server in self._roster.servers:
            server.check(model)
        self._roster.set_live([server.url for server in self._roster.servers])

    def _adopt(self, send: Callable[[], _Result]) -> _Result:
        """The first rank sends, and tells the others what the servers now hold, and which of them do."""

        def outcome() -> tuple[_Result, Expected, dict[str, str], list[str]]:
            result = send()
            adapters = {use: folder.name for use, folder in self._adapter_folders.items()}
            return result, self._expected, adapters, self._roster.live_urls

        result, self._expected, self._adapters, urls = on_first_rank(outcome)
        self.holds_adapters = BASE in self._adapters
        self._roster.set_live(urls)
        return result

    def _take_over(self) -> None:
        """Send weights now, although they have them, so that a run does not find out at its switch that it cannot."""
        model = self._source.load(self._dtype)
        self._expected = self._original = self._expect(model)
        # Another architecture's weights would kill the engine. What an earlier run left is safe to replace.
        for server in self._roster.servers:
            if not server.label().startswith(self._family):
                server.require_original(self._expected)
            server.choose_transfer(self._device)
        self._send(lambda: model, even_if_held=True)
        if like := self.offered_adapter:
            applied = is_applied(model, like, self._source.tokenizer.encode(PROBE), self._tolerance, self._gap_with)
            self._drop_adapter(ON_TOP)
            self._set_adapter(BASE, blank(like) if applied else None)

    def _gap_with(self, adapter: Adapter, expected: Tensor) -> float:
        """The worst server's. One that refuses the adapter is not dropped."""
        folder = self._write_adapter(ON_TOP, adapter)
        for server in self._roster.live:
            server.load_adapter(folder.name, folder.path)
        gaps = [server.gap(expected, folder.name) for server in self._roster.live]
        return torch.tensor(gaps, dtype=torch.float64).max().item()  # Python's max would pass over a NaN

    def _set_adapter(self, use: str, adapter: Adapter | None) -> None:
        def load_any_missing(server: Connection) -> None:
            for folder in self._adapter_folders.values():
                server.load_adapter(folder.name, folder.path)

        self._drop_adapter(use)
        if adapter:
            self._write_adapter(use, adapter)
        self._roster.on_each(load_any_missing)

    def _write_adapter(self, use: str, adapter: Adapter) -> AdapterFolder:
        with explaining_failed_delivery(OSError, SafetensorError):
            self._adapter_folders[use] = AdapterFolder(adapter, self._folder)
        return self._adapter_folders[use]

    def _drop_adapter(self, use: str) -> None:
        if folder := self._adapter_folders.pop(use, None):
            for server in self._roster.live:
                server.unload_adapter(folder.name)
            folder.remove()

    def _welcome_back(self) -> None:
        self._roster.welcome_back(lambda server: server.check_again(self._device))

    def _restart(self, server: Connection) -> None:
        """A failed transfer can leave its workers waiting for the rest. Only a server of our own can be restarted."""

    def _behind(self) -> list[Connection]:
        """The live servers that lack the expected weights."""
        behind = []

        def note(server: Connection) -> None:
            if (label := server.label()) != self._expected.label:
                if not label.startswith(self._family):  # it has restarted
                    server.check_again(self._device)
                behind.append(server)

        self._roster.on_each(note)
        return behind

    def _send(self, model: Callable[[], PreTrainedModel], even_if_held: bool = False) -> None:
        self._welcome_back()
        if not (behind := self._roster.live if even_if_held else self._behind()):
            return
        status("sending weights to vLLM")
        stored = dict(self._source.as_stored(model().state_dict().items()))

        def load(server: Connection, transfer: Callable[[], None]) -> None:
            server.load(transfer, self._expected, meanwhile=f"{self._family}loading")
            server.verify(self._expected)

        def load_from(folder: str, server: Connection) -> None:
            if server in failed:
                self._restart(server)
            if server in readers:
                load(server, partial(server.read_weights, folder))

        failed = []
        for server in behind:
            if server.nccl:
                try:
                    load(server, partial(server.nccl.send, stored))
                except CRTError as error:
                    warn(f"{error}. From now on it will read its weights from a folder")
                    server.leave_nccl()
                    failed.append(server)
        if readers := [server for server in behind if not server.nccl]:
            with self._written(stored) as folder:
                self._roster.on_each(partial(load_from, folder))

    @contextmanager
    def _written(self, stored: dict[str, Tensor]) -> Iterator[str]:
        with (
            explaining_failed_delivery(OSError, SafetensorError),
            TemporaryDirectory(prefix="crt-weights-", dir=self._folder) as folder,
        ):
            file = Path(folder, "model.safetensors")
            # Copies, since a tied head and each expert's weight share their memory with other tensors.
            save_file({name: each.clone(memory_format=torch.contiguous_format) for name, each in stored.items()}, file)
            open_to_servers(Path(folder), self._folder)
            yield folder

    def _expect(self, model: PreTrainedModel) -> Expected:
        probe = probe_log_probs(model, self._source.tokenizer.encode(PROBE))
        return Expected(self._family + fingerprint(model), probe)


class VLLMServer(ServerPool):
    """Samples on vLLM servers that this run has to itself. Any key comes from $VLLM_API_KEY.

    Args:
        url: A server's address, such as http://127.0.0.1:8000 or unix:///PATH/TO/SOCKET, or a list of them.
        weights_dir: A folder that the servers see under the same path, through which they get weights.
            null is a private temporary folder, for servers that you run on this machine.
        timeout: Seconds to wait for one problem's responses, the server's queue included.
        retries: Further tries after a request fails.
        tolerance: The mean difference in log-probability that rounding may explain.
        max_num_seqs: The most responses that one server runs at once. Give its --max-num-seqs, if that is lower.
    """

    def __init__(
        self,
        url: list[str] | str,
        weights_dir: str | None = None,
        timeout: float = 1800.0,
        retries: int = 4,
        tolerance: float = PROBE_TOLERANCE,
        max_num_seqs: int = MOST_SEQUENCES,
    ) -> None:
        super().__init__(weights_dir, timeout, retries, tolerance, max_num_seqs)
        servers = [self._connect(each) for each in ([url] if isinstance(url, str) else url)]
        self._roster, self.places = Roster(servers), [server.url for server in servers]
        require(servers, "give the url of at least one server")
        # A folder that the server cannot see kills its engine.
        require(
            weights_dir or all(server.is_local for server in servers),
            "a server on another machine needs weights_dir: a folder that both machines see under the same path",
        )

    def check(self, model: ModelSource) -> None:
        self._check_servers(model)
