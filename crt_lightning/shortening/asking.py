"""Evaluates the original model on some of the user's rows, as the run will ask it."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from crt_lightning.base.console import quietly
from crt_lightning.data.readers.table import Row
from crt_lightning.evaluation.evaluate import Session, opened
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.run import RunSettings
from crt_lightning.shortening.request import Request


def how_to_sample(request: Request, settings: RunSettings) -> dict[str, Any]:
    """The arguments of `evaluate` that a run's folder does not supply, or supplies only once it is trusted."""
    model = settings.model
    return {
        "grader": model.grader,
        "tools": model.tools,
        "environment_factory": model.environment_factory,
        "episodes": vars(model.episodes),
        "sampler": model.sampler,
        "dtype": model.compute_dtype,
        "accelerator": request.device.type,
        "seed": settings.seed_everything,
        "trust_remote_code": model.trust_remote_code,
        "grader_patience": model.grader_patience,
        "cache": model.reference_cache,
    }


@contextmanager
def asking(
    request: Request,
    settings: RunSettings,
    rows: Mapping[str, list[Row]],
    out: Path,
    samples: int,
    cap: int,
    **changes: Any,
) -> Iterator[Session]:
    """`settings` must be settled. `rows` come under the name that their results are to have."""
    production = replace(settings.production, max_loss=request.max_loss, training_cap=None)
    arguments: dict[str, Any] = how_to_sample(request, settings) | {"samples": samples, "max_tokens": cap} | changes
    # MODEL is the original here, even if an earlier run made it.
    evaluation = EvaluationSettings(settings.model.name, out, original=out, **arguments)
    with quietly(), opened(evaluation, rows, production) as session:
        yield session
    gc.collect()  # a process can hold only one vLLM engine that sleeps, and the next stage starts its own
