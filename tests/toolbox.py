"""Tools and environments, written as TRL's manual asks. They import nothing of ours."""

import asyncio
import builtins
import os
import re
import time
from pathlib import Path


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.

    Returns:
        Their sum.
    """
    return a + b


async def double(a: int) -> int:
    """Double a number.

    Args:
        a: The number.
    """
    await asyncio.sleep(0)
    return 2 * a


def misbehave(how: str) -> str:
    """Do as asked.

    Args:
        how: What to do.
    """
    if how == "sleep":
        time.sleep(600)
    if how == "freeze":  # no signal reaches Python while this runs
        return str(sum(range(10**12)))
    if how == "die":
        os._exit(1)
    if how == "raise":
        raise KeyError("no such thing at https://example.com/find?key=sk-0123456789abcdef0123")
    if found := re.fullmatch(r"wait for (.*)", how):
        while not Path(found[1]).exists():
            time.sleep(0.01)
    if found := re.fullmatch(r"touch (.*)", how):
        Path(found[1]).touch()
    return "x" * 50_000_000 if how == "flood" else how


def service(file: str, error: str = "ConnectionError") -> str:
    """Ask a service, which is down for as many calls as the file has characters.

    Args:
        file: That file.
        error: What it raises then.
    """
    if left := Path(file).read_text():
        Path(file).write_text(left[1:])
        raise getattr(builtins, error)("the service is down")
    return "up"


class Counter:
    def reset(self, target=1, **kwargs) -> str | None:
        self.count, self.target = 0, target
        return f" Count to {target}."

    def increment(self, step: int) -> int:
        """Raise the counter.

        Args:
            step: By how much.

        Returns:
            Its new value.
        """
        if step < 0:
            os._exit(1)
        self.count += step
        return self.count

    @property
    def has_arrived(self):
        return self.count == self.target


class ScoredCounter(Counter):
    def get_reward(self) -> float:
        return float(self.has_arrived)


def arrival(environments, **kwargs):
    return [float(each.has_arrived) for each in environments]
