"""Runs episodes' steps in worker processes, and tells a tool that is down from a call that is at fault.

After any failure, steps that have worked before are taken again in a fresh environment. If those fail too, the tool is
down, and each episode that needs it is void: it is played again once the tool is back, and this try is forgotten.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, Protocol, TypeVar

from crt_lightning.base.errors import CRTError, Outage
from crt_lightning.core.transcript import Transcript
from crt_lightning.episodes import host
from crt_lightning.episodes.host import Outcome, Step
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.grading.outages import Patience
from crt_lightning.grading.workers.pool import START_TIMEOUT, Failure, Worker
from crt_lightning.settings.episodes import EpisodeSettings

_SECONDS_TO_OBEY = 2.0  # for a step that has been told that its time is up
_KNOWN_GOOD = 3
# A tool that has never worked is down after this many failures. One that may pass counts for several.
_FAILURES_OF_A_DEAD_TOOL, _WEIGHT_IF_IT_MAY_PASS = 64, 8
_MOST_TROUBLED, _FEWEST_JUDGED = 0.25, 16  # of a batch's episodes


class _Whole(Protocol):
    @property
    def transcript(self) -> Transcript | None: ...


_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
AnyPlayed = TypeVar("AnyPlayed", bound=_Whole)
_Tool = tuple[str, str]  # an environment's factory, or "" for none, and the name of a step


class Void(Exception):
    """The episode cannot go on, through no fault of the model's."""


class Crashed(Exception):
    """The episode's own step has ended the process that held its environment."""


class _Process:
    """A worker, which only the thread that started it may use."""

    def __init__(self, names: list[str]) -> None:
        self.worker, self.ended = Worker(f"{host.__name__}:take", memory_bytes=-1), list[int]()
        if self.worker.call(f"{host.__name__}:load", (names,), START_TIMEOUT) is not None:
            self.worker.kill()
            raise CRTError(f"a worker could not load {', '.join(names)}")

    def take(self, episode: int, step: Step, seconds: float) -> Outcome:
        ended = [self.ended.pop() for _ in range(len(self.ended))]  # another thread may add to it
        reply = self.worker.call(f"{host.__name__}:take", (episode, step, seconds, ended), seconds + _SECONDS_TO_OBEY)
        if reply is Failure.ERROR:
            return Outcome("its process died", has_failed=True, may_pass=True)
        return host.too_late(seconds) if reply is Failure.TIMEOUT else reply


class Runner:
    """Any thread may use it. Plain functions run in whichever worker is free, and an environment stays in one."""

    def __init__(self, tools: ToolSet, settings: EpisodeSettings, patience: Patience) -> None:
        self._tools, self._settings, self._patience = tools, settings, patience
        self._numbers, self._lock = count(), threading.Lock()
        self._lanes: list[ThreadPoolExecutor] = []
        self._processes: dict[int, _Process] = {}  # by thread
        self._known_good: dict[_Tool, list[list[Step]]] = {}  # the shortest histories that end with it and worked
        self._down: dict[_Tool, str] = {}  # with the cause
        self._failures: Counter[_Tool] = Counter()

    def session(self, is_first_try: bool) -> "Session":
        with self._lock:
            if not self._lanes:
                workers = self._settings.workers
                sizes = [1] * workers if self._tools.factories else [workers]
                self._lanes = [ThreadPoolExecutor(size, thread_name_prefix="tools") for size in sizes]
            number = next(self._numbers)
            return Session(self, number, self._lanes[number % len(self._lanes)], is_first_try)

    def until_played(
        self, items: Sequence[_Item], play: Callable[[list[_Item], bool], Sequence[AnyPlayed | None]]
    ) -> list[AnyPlayed]:
        """`play` is told whether this is the first try, and gives None for an episode that was void."""
        results: dict[int, AnyPlayed] = {}
        tries = count()

        def play_the_rest() -> None:
            """The patience begins anew after any try that finishes an episode."""
            self._look_for_recovery()
            places, is_first = [place for place in range(len(items)) if place not in results], not next(tries)
            played = zip(places, play([items[place] for place in places], is_first), strict=True)
            whole = {place: each for place, each in played if each is not None}
            uses = {place: each.transcript.uses if each.transcript else [] for place, each in whole.items()}
            troubled = {place: use for place, own in uses.items() for use in own if use.may_pass}
            if self._down:  # it may have been down for a while before that was clear
                troubled = {place: use for place, own in uses.items() for use in own if use.has_failed}
            elif len(troubled) <= _MOST_TROUBLED * max(len(items), _FEWEST_JUDGED):
                troubled = {}
            results.update(kept := {place: each for place, each in whole.items() if place not in troubled})
            if not kept:
                self._require_none_down()
                for use in troubled.values():
                    raise Outage(f"{use.name} fails in {len(troubled)} of {len(items)} episodes: {use.result:.300}")
                if not is_first:
                    raise Outage("no episode could be played to its end")

        while len(results) < len(items):
            self._patience.run(play_the_rest)
        return [results[place] for place in range(len(items))]

    def close(self) -> None:
        """A later session starts new workers."""
        lanes, self._lanes = self._lanes, []
        for lane in lanes:
            lane.shutdown(wait=False, cancel_futures=True)
        while self._processes:
            self._processes.popitem()[1].worker.kill()

    def process(self) -> _Process:
        """That of the calling thread, which must be a lane's."""
        own = self._processes.get(threading.get_ident())
        if not (own and own.worker.is_alive()):
            names = [*self._tools.functions, *self._tools.factories.values()]
            own = self._processes[threading.get_ident()] = _Process(names)
        return own

    def take(self, process: _Process, episode: int, history: list[Step]) -> Outcome:
        """The last step of `history`. It raises `Void` if that step's tool is down."""
        tool = history[0].factory if isinstance(history[0], host.Reset) else "", history[-1].name
        if tool in self._down:
            raise Void
        outcome, known = process.take(episode, history[-1], self._settings.timeout), self._known_good.get(tool, [])
        if not outcome.has_failed:
            self._known_good[tool] = sorted([history, *known], key=len)[:_KNOWN_GOOD]
        elif not outcome.is_miscalled:
            self._failures[tool] += _WEIGHT_IF_IT_MAY_PASS if outcome.may_pass else 1
            if not self._works(tool) if known else self._failures[tool] >= _FAILURES_OF_A_DEAD_TOOL:
                self._down[tool] = outcome.value
                raise Void
        return outcome

    def _works(self, tool: _Tool) -> bool:
        """One history that ends well will do, since an environment may be random."""

        def ends_well(history: list[Step]) -> bool:
            process, episode = self.process(), next(self._numbers)
            *_, last = [process.take(episode, step, self._settings.timeout) for step in history]
            process.ended.append(episode)
            return not last.has_failed

        return any(map(ends_well, self._known_good[tool]))

    def _look_for_recovery(self) -> None:
        """A tool that has never worked can only be tried on the episodes themselves."""
        for tool in list(self._down):
            if tool not in self._known_good or self.session(False).submit(self._works, tool).result():
                self._down.pop(tool, None)
        self._require_none_down()

    def _require_none_down(self) -> None:
        for tool, cause in list(self._down.items()):
            since = "on what it managed before" if tool in self._known_good else "and has never worked"
            raise Outage(f"{tool[1]} fails, {since}: {cause:.300}")


class Session:
    """One episode's use of the tools. `take` must be called in work that was given to `submit`."""

    def __init__(self, runner: Runner, number: int, lane: ThreadPoolExecutor, is_first_try: bool) -> None:
        self._runner, self._number, self._lane, self._is_first_try = runner, number, lane, is_first_try
        self._home: _Process | None = None  # of its environment
        self._history: list[Step] = []

    def submit(self, work: Callable[..., _Result], *arguments: Any) -> Future[_Result]:
        return self._lane.submit(work, *arguments)

    def take(self, step: Step) -> Outcome:
        """A failure that may pass gets a second try: of the call, or of the whole episode if there is state.

        One of a reset or a reward is never the model's doing.
        """
        process = self._runner.process()
        if isinstance(step, host.Reset):
            self._home = process
        if self._home not in (None, process):  # another episode's step has ended that process
            raise Void
        self._history = [*self._history, step] if self._home else [step]
        outcome = self._runner.take(process, self._number, self._history)
        if outcome.may_pass and not self._home:
            return self._runner.take(self._runner.process(), self._number, self._history)
        if outcome.may_pass and (self._is_first_try or not isinstance(step, host.Use)):
            raise Void
        if self._home and outcome.has_failed and not self._home.worker.is_alive():
            raise Crashed
        return outcome

    def close(self) -> None:
        if self._home:
            self._home.ended.append(self._number)
