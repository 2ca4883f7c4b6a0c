"""Watches the other ranks from threads of its own, since a rank that waits in a collective runs no Python.

Each rank posts its `Position` in the process group's store. So a rank that waits can say which one it is waiting for,
obey a signal, and give up after the timeout.
"""

import itertools
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass, field
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist

from crt_lightning.base.signals import STOP_SIGNALS

_TICK = 0.5
_SILENCE = 15.0  # seconds without a post, after which a process counts as frozen
_LONGEST_SILENCE = 600.0
_IDLENESS = 30.0  # seconds for which a live rank may lag while it has no share of the work
_FIRST_NOTICE_OF_WORK = 300.0
_GRACE = 5.0  # for the main thread to act on a second Ctrl-C itself
_watches = itertools.count()


@dataclass
class Position:
    """How far a rank has got among the exchanges of base/ranks.py."""

    entered: int = 0
    left: int = 0
    working: int = 0  # above 0 while it does its share of an exchange's work, which may rightly take long
    has_failed: bool = False

    @contextmanager
    def at_work(self) -> Iterator[None]:
        self.working += 1
        try:
            yield
        finally:
            self.working -= 1

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        self.entered += 1
        yield
        self.left += 1

    def note_failure(self, has_failed: bool = True) -> None:
        self.has_failed = has_failed


position = Position()  # this rank's
others: dict[int, Position] = {}  # as last heard, while a watch is on


@dataclass(frozen=True)
class Wait:
    """`is_stuck` is false where the awaited ranks may just be slow."""

    ranks: list[int]
    seconds: float
    reason: str
    is_stuck: bool
    longest: float = float("inf")

    def __str__(self) -> str:
        named = f"rank{'s' * (len(self.ranks) > 1)} {', '.join(map(str, self.ranks))}"
        return f"waited {timedelta(seconds=round(self.seconds))} for {named}, which {self.reason}"


def current_wait(
    own: Position,
    waited: float,
    idle: Mapping[int, float],
    silences: Mapping[int, float],
    heard: Mapping[int, Position],
) -> Wait | None:
    """`waited` is this rank's time in its exchange. `idle` is each other rank's time since it last moved or worked."""
    if silent := [place for place, seconds in silences.items() if seconds >= _SILENCE]:
        seconds = max(silences.values())
        # The first rank keeps the store, so when it is frozen nobody is heard.
        named = [0] if 0 in silent and len(silent) == len(silences) else silent
        return Wait(named, seconds, "gives no sign of life", True, _LONGEST_SILENCE)
    behind = [place for place, each in heard.items() if own.left < own.entered > each.entered]
    if stuck := [place for place in behind if min(waited, idle[place]) >= _IDLENESS]:
        return Wait(stuck, waited, "is alive, but is not sampling, grading or saving", True)
    return Wait(behind, waited, "is still at work", False) if behind else None


@dataclass
class _Watchdog:
    """Time is counted in ticks, so that suspending the whole job is not taken for a silence."""

    timeout: float
    setting: str
    end_ranks: Callable[[], None]
    wakeups: socket.socket
    name: int = field(default_factory=lambda: next(_watches))
    stopped: threading.Event = field(default_factory=threading.Event)
    now: float = 0.0
    heard_at: dict[int, float] = field(default_factory=dict)
    active_at: dict[int, float] = field(default_factory=dict)

    def exchange_posts(self) -> None:
        """It may block for ever, when the store's process is frozen."""
        while not dist.is_initialized():
            if self.stopped.wait(0.05):
                return
        own, group = dist.get_rank(), dist.group.WORLD
        places = [place for place in range(dist.get_world_size()) if place != own]
        # A rank that is not yet heard may be busy in the user's script, so it counts as at work.
        self.active_at = dict.fromkeys(places, float("inf"))
        others.update({place: Position(entered=-1) for place in places})
        posts = dict.fromkeys(places, b"")
        with suppress(RuntimeError):  # the store has gone, which then shows as a silence
            assert group is not None
            store = dist.PrefixStore(f"crt-lightning/{self.name}", cast(Any, group.get_group_store()).clone())
            for beat in itertools.count():
                store.set(str(own), json.dumps([beat, *astuple(position)]))
                known = [place for place in places if posts[place] or store.check([str(place)])]
                for place, post in zip(known, store.multi_get(list(map(str, known))) if known else [], strict=True):
                    if post != posts[place]:
                        posts[place] = post
                        self._hear(place, Position(*json.loads(post)[1:]))
                if self.stopped.wait(_TICK):
                    return

    def judge(self) -> None:
        exchange, entered_at, next_notice = 0, 0.0, 0.0
        signals: list[int] = []
        insisted_at = float("inf")
        while not self.stopped.wait(_TICK):
            self.now += _TICK
            with suppress(BlockingIOError):
                signals += [number for number in self.wakeups.recv(256) if number in STOP_SIGNALS]
            if signal.SIGINT in signals[1:]:
                insisted_at = min(insisted_at, self.now)
                if self.now - insisted_at >= _GRACE:
                    self._end("Interrupted.", 128 + signal.SIGINT)
            if position.entered != exchange:
                exchange, entered_at = position.entered, self.now
            heard = dict(others)
            idle, silences = (
                {p: self.now - at for p, at in dict(each).items()} for each in (self.active_at, self.heard_at)
            )
            if not (wait := current_wait(position, self.now - entered_at, idle, silences, heard)):
                next_notice = 0.0
                continue
            text = f"rank {dist.get_rank()} has {wait}"
            if signals and wait.is_stuck:
                self._end(f"error: {text}, so it stops without saving", 128 + signals[-1])
            if wait.seconds >= min(self.timeout, wait.longest):
                self._end(f"error: {text}. {self.setting} is {self.timeout:g} seconds", 1)
            if wait.seconds >= max(next_notice, 0 if wait.is_stuck else _FIRST_NOTICE_OF_WORK):
                next_notice = 4 * wait.seconds
                if dist.get_rank() == min(set(range(dist.get_world_size())) - set(wait.ranks)):
                    limit = timedelta(seconds=round(min(self.timeout, wait.longest)))
                    print(f"\nwarning: {text}. It gives up at {limit}", file=sys.stderr, flush=True)

    def _hear(self, place: int, heard: Position) -> None:
        if heard.working or heard != others.get(place):
            self.active_at[place] = self.now
        others[place], self.heard_at[place] = heard, self.now

    def _end(self, message: str, status: int) -> None:
        print(f"\n{message}", file=sys.stderr, flush=True)
        self.end_ranks()
        os._exit(status)


@contextmanager
def watching_ranks(timeout: float, setting: str, end_ranks: Callable[[], None]) -> Iterator[None]:
    """The process group may begin inside the block. `end_ranks` kills the ranks that this one has started."""
    wakeups, sender = socket.socketpair()
    with wakeups, sender, ExitStack() as stack:
        wakeups.setblocking(False)
        sender.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            # Python writes each signal's number there at once, even while its handler cannot run.
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False))
        watchdog = _Watchdog(timeout, setting, end_ranks, wakeups)
        threads = [threading.Thread(target=each, daemon=True) for each in (watchdog.exchange_posts, watchdog.judge)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            watchdog.stopped.set()
            for thread in threads:
                thread.join(_GRACE)
            others.clear()
            position.note_failure(False)


def others_can_be_told(seconds: float) -> bool:
    """After an error on this rank: whether, within that time, every other has failed too or awaits the next exchange.

    One that waits in a collective of FSDP's cannot be reached.
    """
    position.note_failure()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        heard = list(others.values())
        ready = [each for each in heard if each.entered > position.entered or each.has_failed]
        if len(ready) == dist.get_world_size() - 1:
            return True
        if any(each.working for each in heard):
            deadline = time.monotonic() + seconds
        time.sleep(0.05)
    return False
