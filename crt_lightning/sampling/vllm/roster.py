"""Shares work among servers. One that fails is dropped, and the last to fail raises its error."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.text import warn_on_any_rank
from crt_lightning.sampling.interface import Completion, Progress, Request
from crt_lightning.sampling.vllm.connection import CONNECTIONS, Connection

_Ask = Callable[[Connection, Request], list[Completion]]


class Roster:
    """`live` keeps the order of `servers`, and is replaced rather than changed, since other threads read it."""

    def __init__(self, servers: Sequence[Connection]) -> None:
        self.servers = list(servers)
        self.live: list[Connection] = []

    @property
    def live_urls(self) -> list[str]:
        return [server.url for server in self.live]

    def set_live(self, urls: Container[str]) -> None:
        self.live = [server for server in self.servers if server.url in urls]

    def welcome_back(self, prepare: Callable[[Connection], None]) -> None:
        for server in self.servers:
            if server not in self.live and server.is_back():
                try:
                    prepare(server)
                except CRTError as error:
                    warn_on_any_rank(f"going on without {server.url}: {error}")
                else:
                    self.set_live([*self.live_urls, server.url])

    def on_each(self, work: Callable[[Connection], None]) -> None:
        with ThreadPoolExecutor(len(self.live)) as threads:
            futures = {server: threads.submit(work, server) for server in self.live}
        for server, future in futures.items():
            try:
                future.result()
            except CRTError as error:
                self._drop(server, error)

    def answers(
        self, requests: Sequence[Request], ask: _Ask, verify: Callable[[Connection], None], progress: Progress
    ) -> list[list[Completion]]:
        """Responses count only if their server passes `verify` both before and after. The others are asked again."""
        groups: dict[int, list[Completion]] = {}
        self.on_each(verify)
        while wanted := {place: request for place, request in enumerate(requests) if place not in groups}:
            drawn = list(self._dealt(wanted, ask, progress))
            self.on_each(verify)
            groups |= {place: group for place, server, group in drawn if server in self.live}
        return [groups[place] for place in range(len(requests))]

    def _dealt(
        self, requests: Mapping[int, Request], ask: _Ask, progress: Progress
    ) -> Iterator[tuple[int, Connection, list[Completion]]]:
        """The requests that a failed server has left go without."""

        def ask_if_live(server: Connection, request: Request) -> list[Completion]:
            require(server in self.live, "the server has been dropped")
            return ask(server, request)

        live, finished, tokens = self.live, 0, 0
        threads = {server: ThreadPoolExecutor(CONNECTIONS) for server in live}
        try:
            asked = {}
            for turn, (place, request) in enumerate(requests.items()):
                server = live[turn % len(live)]
                asked[threads[server].submit(ask_if_live, server, request)] = place, server
            for future in as_completed(asked):
                place, server = asked[future]
                try:
                    group = future.result()
                except CRTError as error:
                    self._drop(server, error)
                    continue
                finished, tokens = finished + len(group), tokens + sum(len(each.token_ids) for each in group)
                progress(finished, tokens)
                yield place, server, group
        finally:
            for each in threads.values():
                each.shutdown(wait=False, cancel_futures=True)

    def _drop(self, server: Connection, error: CRTError) -> None:
        if self.live == [server]:
            raise error
        if server in self.live:
            self.live = [each for each in self.live if each is not server]
            warn_on_any_rank(f"going on without {server.url} until it answers again: {error}")
