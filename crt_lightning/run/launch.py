"""What training and evaluation have in common: starting ranks, seeding them, and ending them after a failure."""

import atexit
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

from lightning import seed_everything
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from crt_lightning.base.devices import chosen_accelerator, memory_shortage
from crt_lightning.base.errors import CRTError
from crt_lightning.base.ranks import is_known_to_all, lost_contact, rank, require_every_rank, settle, world_size
from crt_lightning.base.signals import forgetting_stop_signals
from crt_lightning.base.watchdog import watching_ranks
from crt_lightning.run.strategy import ShardedStrategy

# How the first rank tells those that Lightning launches for it which folder it has named.
FOLDER_VARIABLE = "CRT_LIGHTNING_RUN_FOLDER"
_OF_THE_RANKS = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS")
_OF_ONE_CALL = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", FOLDER_VARIABLE)
_of_living_ranks: dict[str, str] = {}


def fixed_trainer_arguments(accelerator: Any, rank_timeout: float) -> dict[str, Any]:
    """What this way of training needs of Lightning's Trainer."""
    return {
        "accelerator": chosen_accelerator(accelerator),
        "strategy": ShardedStrategy(collective_timeout(rank_timeout)),
        "use_distributed_sampler": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "inference_mode": False,  # what a sampler allocates in validation, it writes to in training
    }


def collective_timeout(rank_timeout: float) -> timedelta:
    """torch's own limit comes after the watchdog's, which can name the rank."""
    return timedelta(seconds=rank_timeout + 30)


@contextmanager
def explaining_trainer_errors() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError) as error:
        if "interactive environment" in str(error):  # Lightning would advise strategies that we do not take
            raise CRTError("trainer.devices: a notebook can use one device. For more, use a script") from error
        raise CRTError(f"trainer: {error}") from error


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Afterwards the environment is as it was, so that neither the next call nor a child process meets this one's.

    Ranks that were started stay alive, so a later call in the same script gets their variables back.
    """
    earlier = {name: os.environ[name] for name in (*_OF_THE_RANKS, *_OF_ONE_CALL) if name in os.environ}
    try:
        os.environ.update(_of_living_ranks)
        try:
            seed_everything(seed, verbose=False)
        except ValueError as error:
            raise CRTError(f"the seed must be a whole number from 0 to 2**32 - 1, not {seed}") from error
        yield
    finally:
        left = {name: os.environ.pop(name) for name in (*_OF_THE_RANKS, *_OF_ONE_CALL) if name in os.environ}
        os.environ.update(earlier)
        if world_size() > 1:
            _of_living_ranks.update({name: left[name] for name in _OF_THE_RANKS if name in left})


@contextmanager
def supervising(
    strategy: Any, close_samplers: Callable[[], None], memory_advice: str, rank_timeout: tuple[str, float]
) -> Iterator[None]:
    """Leave no rank or worker behind, and explain the failures that a user can put right.

    `rank_timeout` is the setting's name and its value.
    """

    def end_started_ranks() -> None:
        """They would wait for this one, and hold their GPUs."""
        for process in getattr(strategy and strategy.launcher, "procs", []):
            process.send_signal(signal.SIGKILL)

    is_alone = max(getattr(strategy, "world_size", 1), world_size()) == 1
    watch = nullcontext() if is_alone else watching_ranks(rank_timeout[1], rank_timeout[0], end_started_ranks)
    try:
        with forgetting_stop_signals(), watch:
            yield
            require_every_rank()
        settle()
    except BaseException as error:
        end_started_ranks()
        # Where every rank knows of it, the first reports it.
        cause = SystemExit(0) if rank() and is_known_to_all(error) else _explained(error, memory_advice)
        if world_size() > 1:
            # Closing a vLLM engine ends the process group, and under NCCL that waits for ranks that may never come.
            # Python's own exit would do the same. Until then the samplers stay open, and the error can be printed.
            atexit.register(_exit_at_once, _exit_status(cause), close_samplers)
        else:
            with suppress(Exception):  # after a lack of memory it may fail too, and would hide the cause
                close_samplers()
        if cause is error:
            raise
        raise cause from error
    close_samplers()


def _explained(error: BaseException, memory_advice: str) -> BaseException:
    if isinstance(error, MisconfigurationException):
        return CRTError(str(error))
    if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
        return KeyboardInterrupt()  # Lightning has turned it into a silent failure
    if cause := lost_contact(error):
        return CRTError(f"rank {rank()} has lost contact with another, which has died or hangs ({cause})")
    if shortage := memory_shortage(error):
        return CRTError(f"{shortage}. {memory_advice}")
    return error


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _exit_at_once(status: int, kept_alive: object) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
