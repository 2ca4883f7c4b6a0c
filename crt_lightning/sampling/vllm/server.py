"""vLLM servers as a sampler. They share the requests, and those of one that fails are redone by the others."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel

from crt_lightning.base.console import status
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.base.seeds import digest
from crt_lightning.base.text import warn_on_any_rank
from crt_lightning.models.architecture import fingerprint
from crt_lightning.models.files import Weights
from crt_lightning.models.sharding import kept_by_first_rank
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Progress, Request, Sampler, SamplingSettings
from crt_lightning.sampling.vllm.connection import CONNECTIONS, Connection, Expected
from crt_lightning.sampling.vllm.terms import PROBE, PROBE_TOLERANCE, probe_log_probs, require_room


class VLLMServer(Sampler):
    """Samples on vLLM servers that this run has to itself. Any key comes from $VLLM_API_KEY.

    Args:
        url: A server's address, such as http://127.0.0.1:8000, or a list of them.
        weights_dir: A folder that the servers see under the same path, through which they get weights.
            null is the temporary folder, for servers on this machine.
        timeout: Seconds to wait for one problem's responses, the server's queue included.
        retries: Further tries after a request fails.
        tolerance: The mean difference in log-probability that rounding may explain.
    """

    follows_decoding = is_remote = True

    def __init__(
        self,
        url: list[str] | str,
        weights_dir: str | None = None,
        timeout: float = 1800.0,
        retries: int = 4,
        tolerance: float = PROBE_TOLERANCE,
    ) -> None:
        self._servers = [
            Connection(each, timeout, retries, tolerance) for each in ([url] if isinstance(url, str) else url)
        ]
        self.urls, self._live = [server.url for server in self._servers], list(self._servers)
        self._folder = weights_dir and Path(weights_dir).expanduser().absolute()
        require(self.urls, "give the url of at least one server")
        require(tolerance > 0, "the server's tolerance must be above 0")
        require(not self._folder or self._folder.is_dir(), f"the server's weights_dir {weights_dir} is not a folder")
        # A folder that the server cannot see kills its engine.
        require(
            weights_dir or all(urlsplit(each).hostname in ("localhost", "127.0.0.1", "::1") for each in self.urls),
            "a server on another machine needs weights_dir: a folder that both machines see under the same path",
        )

    def check(self, model: ModelSource) -> None:
        """Every server must answer now, since one that does not is most likely a mistake."""
        for server in self._servers:
            server.check(model)
        self._live = list(self._servers)

    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        self._source, self._dtype = model, dtype
        self._family = f"crt-lightning:{digest(str(model.skeleton(dtype)))}:"
        self._adopt(self._take_over)

    def load_weights(self, weights: Weights) -> None:
        kept = kept_by_first_rank(weights)

        def send() -> Expected:
            model = self._source.with_weights(kept, self._dtype)
            return self._send(model, self._expect(model))

        self._adopt(send)

    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, progress: Progress
    ) -> list[list[Completion]]:
        context = min(server.context for server in self._servers)
        require_room(requests, settings, context, "raise the server's --max-model-len")
        groups: dict[int, list[Completion]] = {}
        self._on_each(lambda server: server.verify(self._expected))
        while wanted := [place for place in range(len(requests)) if place not in groups]:
            drawn = self._dealt({place: requests[place] for place in wanted}, settings, progress)
            # Responses count only if their server can show afterwards that it still has the weights.
            self._on_each(lambda server: server.verify(self._expected))
            groups |= {place: group for place, (server, group) in drawn.items() if server in self._live}
        return [groups[place] for place in range(len(requests))]

    def sleep(self) -> None:
        """Their memory is not the trainer's."""

    def fingerprint(self) -> str:
        return f"vLLM server {' '.join(sorted({str(server.version) for server in self._servers}))}"

    def close(self) -> None:
        """The servers are the user's to stop."""

    def _dealt(
        self, requests: dict[int, Request], settings: SamplingSettings, progress: Progress
    ) -> dict[int, tuple[Connection, list[Completion]]]:
        """By place. A server that fails is dropped, and its requests that are left go without."""
        live, drawn, finished, tokens = list(self._live), {}, 0, 0
        threads = {server: ThreadPoolExecutor(CONNECTIONS) for server in live}
        try:
            asked = {}
            for turn, (place, request) in enumerate(requests.items()):
                server = live[turn % len(live)]
                asked[threads[server].submit(self._if_live, server, request, settings)] = place, server
            for future in as_completed(asked):
                place, server = asked[future]
                try:
                    drawn[place] = server, (group := future.result())
                except CRTError as error:
                    self._drop(server, error)
                    continue
                finished, tokens = finished + len(group), tokens + sum(len(each.token_ids) for each in group)
                progress(finished, tokens)
        finally:
            for each in threads.values():
                each.shutdown(wait=False, cancel_futures=True)
        return drawn

    def _if_live(self, server: Connection, request: Request, settings: SamplingSettings) -> list[Completion]:
        require(server in self._live, "the server has been dropped")
        return server.sample(request, settings)

    def _on_each(self, work: Callable[[Connection], None]) -> None:
        with ThreadPoolExecutor(len(self._live)) as threads:
            futures = {server: threads.submit(work, server) for server in self._live}
        for server, future in futures.items():
            try:
                future.result()
            except CRTError as error:
                self._drop(server, error)

    def _drop(self, server: Connection, error: CRTError) -> None:
        if self._live == [server]:
            raise error
        if server in self._live:
            self._live = [each for each in self._live if each is not server]
            warn_on_any_rank(f"going on without {server.url} until it answers again: {error}")

    def _adopt(self, send: Callable[[], Expected]) -> None:
        """The first rank sends weights, and tells the others which servers have them."""
        self._expected, urls = on_first_rank(lambda: (send(), [server.url for server in self._live]))
        self._live = [server for server in self._servers if server.url in urls]

    def _take_over(self) -> Expected:
        """Send weights now, although they have them, so that a run does not find out at its switch that it cannot."""
        model = self._source.load(self._dtype)
        expected = self._expect(model)
        # Another architecture's weights would kill the engine. What an earlier run left is safe to replace.
        for server in self._servers:
            if not server.label().startswith(self._family):
                server.require_original(expected)
        return self._send(model, expected, even_if_held=True)

    def _send(self, model: PreTrainedModel, expected: Expected, even_if_held: bool = False) -> Expected:
        behind: list[Connection] = []
        self._live = [server for server in self._servers if server in self._live or server.is_back()]
        self._on_each(
            lambda server: behind.append(server) if even_if_held or server.label() != expected.label else None
        )
        if behind:
            status("sending weights to vLLM")
            with self._written(model) as folder:
                meanwhile = f"{self._family}loading"
                self._on_each(lambda server: server.load(folder, expected, meanwhile) if server in behind else None)
        self._on_each(lambda server: server.verify(expected))
        return expected

    @contextmanager
    def _written(self, model: PreTrainedModel) -> Iterator[str]:
        stored = self._source.as_stored(model.state_dict().items())
        try:
            with TemporaryDirectory(prefix="crt-weights-", dir=self._folder or None) as folder:
                file = Path(folder, "model.safetensors")
                # Copies, since a tied head and each expert's weight share their memory with other tensors.
                save_file({name: weight.clone(memory_format=torch.contiguous_format) for name, weight in stored}, file)
                for path in (file, file.parent):  # a server may run as another user
                    path.chmod(0o755)
                yield folder
        except (OSError, SafetensorError) as error:
            raise CRTError(f"cannot pass the server its weights; check weights_dir. {error}") from error

    def _expect(self, model: PreTrainedModel) -> Expected:
        probe = probe_log_probs(model, self._source.tokenizer.encode(PROBE))
        return Expected(self._family + fingerprint(model), probe)
