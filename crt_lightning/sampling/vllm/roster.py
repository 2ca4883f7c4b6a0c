"""Shares work among servers. One that fails is dropped, and the last to fail raises its error."""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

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
        self,
        requests: Sequence[Request],
        ask: _Ask,
        verify: Callable[[Connection], None],
        limits: Mapping[Connection, int],
        progress: Progress,
    ) -> list[list[Completion]]:
        """Responses count only if their server passes `verify` both before and after. The others are asked again.

        `limits` are the most responses to await from each server at once. A larger group goes alone.
        """
        groups: dict[int, list[Completion]] = {}
        self.on_each(verify)
        while wanted := {place: request for place, request in enumerate(requests) if place not in groups}:
            drawn = list(self._dealt(wanted, ask, limits, progress))
            self.on_each(verify)
            groups |= {place: group for place, server, group in drawn if server in self.live}
        return [groups[place] for place in range(len(requests))]

    def _dealt(
        self, requests: Mapping[int, Request], ask: _Ask, limits: Mapping[Connection, int], progress: Progress
    ) -> Iterator[tuple[int, Connection, list[Completion]]]:
        """Each request goes to the emptiest server, once that has room. Those that a failed server had go without."""
        waiting, finished, tokens = deque(requests), 0, 0
        asked: dict[Future[list[Completion]], tuple[int, Connection]] = {}
        awaited: Counter[Connection] = Counter()
        threads = {server: ThreadPoolExecutor(CONNECTIONS) for server in self.servers}

        def ask_if_live(server: Connection, request: Request) -> list[Completion]:
            require(server in self.live, "the server has been dropped")
            return ask(server, request)

        def server_with_room(count: int) -> Connection | None:
            free = [each for each in self.live if not awaited[each] or awaited[each] + count <= limits[each]]
            return min(free, key=lambda each: awaited[each], default=None)

        try:
            while waiting or asked:
                while waiting and (chosen := server_with_room(requests[waiting[0]].count)):
                    place = waiting.popleft()
                    asked[threads[chosen].submit(ask_if_live, chosen, requests[place])] = place, chosen
                    awaited[chosen] += requests[place].count
                for future in wait(asked, return_when=FIRST_COMPLETED).done:
                    place, server = asked.pop(future)
                    awaited[server] -= requests[place].count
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
