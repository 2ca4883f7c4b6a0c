"""What the commands that start ranks have in common."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from crt_lightning._errors import CRTError
from crt_lightning._memory import memory_shortage
from crt_lightning._ranks import settle
from crt_lightning._strategy import ShardedStrategy
from crt_lightning.cli._settings import Settings

_HARDWARE_KEYS = ("accelerator", "devices", "num_nodes", "plugins", "deterministic")
TRAINING_MEMORY_ADVICE = (
    "Lower model.update.token_budget or the sampler's cache_gib, or turn on model.update.activation_checkpointing"
)


def chosen_accelerator(setting: Any) -> Any:
    """Lightning would pick an Apple GPU, for which FSDP has no back end."""
    return setting if setting != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def new_trainer(arguments: dict[str, Any]) -> Trainer:
    try:
        return Trainer(
            **arguments | {"accelerator": chosen_accelerator(arguments["accelerator"])},
            strategy=ShardedStrategy(),
            use_distributed_sampler=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
            log_every_n_steps=1,
            num_sanity_val_steps=0,
            inference_mode=False,  # what a sampler allocates in validation, it writes to in training
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise CRTError(f"trainer: {error}") from error


def bare_trainer(settings: Settings, callbacks: list[Callback], **arguments: Any) -> Trainer:
    """One on the run's devices that writes nothing."""
    hardware = {key: settings.config_init.trainer[key] for key in _HARDWARE_KEYS}
    return new_trainer(hardware | {"callbacks": callbacks, "logger": False, "enable_checkpointing": False} | arguments)


def step_limit(trainer: Any, steps_an_epoch: int) -> int | None:
    """The step at which the `max_steps` and `max_epochs` of a trainer, or of its settings, end the run."""
    limits = [trainer.max_steps, (-1 if trainer.max_epochs is None else trainer.max_epochs) * steps_an_epoch]
    return min((limit for limit in limits if limit >= 0), default=None)


@contextmanager
def supervising(strategy: Any, close: Callable[[], None], memory_advice: str) -> Iterator[None]:
    """Leave no rank or worker behind, and explain the failures that a user can put right."""
    try:
        yield
        settle()
    except BaseException as error:
        # The ranks that this one started would wait for it, and hold their GPUs.
        for process in getattr(strategy.launcher, "procs", []):
            process.send_signal(signal.SIGKILL)
        if isinstance(error, MisconfigurationException):
            raise CRTError(str(error)) from error
        if isinstance(error, SystemExit) and isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None  # Lightning has turned it into a silent failure
        if shortage := memory_shortage(error):
            raise CRTError(f"{shortage}. {memory_advice}") from error
        raise
    finally:
        close()
