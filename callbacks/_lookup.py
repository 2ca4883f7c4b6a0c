from typing import Any, TypeVar

from lightning import Callback, Trainer

from crt_lightning._errors import require

_Kind = TypeVar("_Kind")


def attached(trainer: Any, kind: type[_Kind]) -> list[_Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def needed_by(dependant: Callback, trainer: Trainer, kind: type[_Kind]) -> _Kind:
    found = attached(trainer, kind)
    require(found, f"trainer.callbacks: {type(dependant).__name__} needs a {kind.__name__} beside it")
    return found[0]
