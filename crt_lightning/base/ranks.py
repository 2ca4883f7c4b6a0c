"""All the talk between ranks that FSDP does not do itself. Every rank must make the same calls in the same order."""

import pickle
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from crt_lightning.base.errors import CRTError
from crt_lightning.base.watchdog import others_can_be_told, position

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_AGREED = "known_to_every_rank"
_SECONDS_TO_REACH_OTHERS = 10.0
_LOST_CONTACT = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe|Timed out waiting)", re.DOTALL)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def on_every_rank(work: Callable[[], _Result], purpose: str = "") -> list[_Result]:
    """Each rank's result, for all to see. An error on any rank is raised once, on the first, and ends the others."""
    if world_size() == 1:
        return [work()]
    result, failure = None, None
    try:
        with position.at_work():
            result = work()
    except Exception as error:
        failure = error
    results, failures = _exchange(result, failure, purpose)
    if failures:
        leave_to_first_rank(failure or failures[0])
    return results


def _exchange(result: Any, failure: Exception | None, purpose: str) -> tuple[list[Any], list[Exception]]:
    outcomes: list[Any] = [None] * world_size()
    with position.exchanging():
        dist.all_gather_object(outcomes, (result, failure and _for_other_ranks(failure), purpose))
    results, errors, purposes = zip(*outcomes, strict=True)
    failures = [error for error in errors if error is not None]
    if len(set(purposes)) > 1:
        named = max(purposes)
        ranks = ", ".join(str(place) for place, each in enumerate(purposes) if each == named)
        advice = (
            "The ranks do that together, so take it out of any code that runs on some alone, such as rank_zero_only"
        )
        failures.append(CRTError(f"only rank {ranks} of {world_size()} {named}. {advice}"))
    return list(results), failures


def _for_other_ranks(error: Exception) -> Exception:
    """A copy with its traceback as a note, since pickling drops that. Not every exception can be unpickled."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    trace = "" if isinstance(error, CRTError) else f": {''.join(traceback.format_exception(error))}"
    copy.add_note(f"On rank {rank()}{trace or '.'}")
    return copy


def is_known_to_all(error: BaseException) -> bool:
    """Whether every rank is ending for this error together, so that they can still run collectives."""
    return world_size() == 1 or hasattr(error, _AGREED)


def lost_contact(error: BaseException) -> str | None:
    """The cause, if the error is that of a collective which another rank never finished."""
    found = _LOST_CONTACT.search(str(error)) if isinstance(error, RuntimeError) else None
    return found[1].lower() if found else None


def tell_others(error: Exception) -> bool:
    """Have every rank end together for an error that this one met on its own. False if they are out of reach."""
    if not is_known_to_all(error) and not lost_contact(error) and others_can_be_told(_SECONDS_TO_REACH_OTHERS):
        _exchange(None, error, "")
        settle()
        setattr(error, _AGREED, True)
    return is_known_to_all(error)


def require_every_rank(purpose: str = "") -> None:
    """Fail clearly, before any collective can hang, if the other ranks' next exchange is for something else."""
    on_every_rank(lambda: None, purpose)


def on_first_rank(work: Callable[[], _Result]) -> _Result:
    results: list[Any] = on_every_rank(lambda: None if rank() else work())
    return results[0]


def in_shares(work: Callable[[Sequence[_Item]], Sequence[_Result]], items: Sequence[_Item]) -> list[_Result]:
    """One result for each item, in order, with the items dealt among the ranks. A share may be empty."""
    return interleaved(on_every_rank(lambda: work(items[rank() :: world_size()])), len(items))


def interleaved(shares: Sequence[Sequence[_Item]], count: int) -> list[_Item]:
    """Undoes the dealing of `count` items."""
    return [shares[index % len(shares)][index // len(shares)] for index in range(count)]


def settle() -> None:
    """Call this before exiting. Python aborts if a gloo thread is still freeing the last exchange's tensors."""
    if world_size() > 1:
        dist.barrier()


def leave_to_first_rank(ending: BaseException) -> NoReturn:
    """Raise it on the first rank. The others exit with 0, or the launcher would kill the first before it spoke."""
    settle()
    ending = SystemExit(0) if rank() else ending
    setattr(ending, _AGREED, True)
    raise ending
