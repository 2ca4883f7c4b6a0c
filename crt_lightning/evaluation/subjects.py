"""The models that an evaluation asks: one, or a run's base and its exports."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import yaml

from crt_lightning.base.console import warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.http import JsonClient
from crt_lightning.data.splits import Splits
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.evaluation.endpoint import only_model
from crt_lightning.evaluation.levels import at_levels
from crt_lightning.evaluation.origin import Origin
from crt_lightning.evaluation.source import Subject
from crt_lightning.grading import Grader
from crt_lightning.models.source import ModelSource
from crt_lightning.results.store import BASE, ModelFolder
from crt_lightning.run.checkpoint import newest_sound, original_model, read_metadata, trained_questions_in
from crt_lightning.run.config import read_settings
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.fields import as_list


def subjects_of(
    settings: EvaluationSettings, origin: Origin, grader: Grader, client: JsonClient | None
) -> list[Subject]:
    model, out, steps = str(settings.model), settings.folder, [*map(str, as_list(settings.steps))]
    if origin.run and not client:
        subjects = _of_run(origin.run, out, steps, settings)
    else:
        require(
            steps == ["last"], f"--steps needs {'no --url' if client else f'the folder of a run, which {model} is not'}"
        )
        require(not (out / BASE).exists(), f"{out} holds another model's results. Name another --out")
        name = settings.served_name or (only_model(client) if client and origin.run else model)
        subjects = [Subject(name, ModelFolder(out), _short(name))]
    subjects = [replace(subject, condition=settings.condition) for subject in subjects]
    return at_levels(_with_trained_questions(subjects, settings, origin, grader), settings, origin.run)


def _of_run(run: RunFolder, out: Path, steps: Sequence[str], settings: EvaluationSettings) -> list[Subject]:
    require(not (out / "model.json").exists(), f"{out} holds another model's results. Name another --out")
    exports = run.saved("exports")
    require(exports, f"{run.path} has no exports yet. `crt-lightning export` makes a model's folder of a checkpoint")
    known = {"last": list(exports)[-1:], "all": list(exports)} | {str(step): [step] for step in exports}
    for step in steps:
        require(step in known, f"--steps: there is no export {step}. Choose from {', '.join(known)}")
    base, name = str(settings.base_model or read_settings(run).model.name), run.path.resolve().name
    is_gone = Path(base).is_absolute() and not Path(base).exists()
    require(not is_gone, f"the run's original model is not in {base}. --base_model says where it is")
    has_moved = base != yaml.safe_load(run.config.read_bytes())["model"]["name"]
    if has_moved and (checkpoint := newest_sound(run, read_metadata)):
        original_model(ModelSource(base, settings.trust_remote_code), read_metadata(checkpoint))
    return [Subject(base, ModelFolder(out / BASE), _short(base), is_base=True)] + [
        Subject(str(exports[step].resolve()), ModelFolder(out / f"step-{step}"), name, step)
        for step in sorted({step for choice in steps for step in known[choice]})
    ]


def _with_trained_questions(
    subjects: Sequence[Subject], settings: EvaluationSettings, origin: Origin, grader: Grader
) -> list[Subject]:
    """A served model is known only if MODEL or --production names its folder. Early releases kept no record."""
    run, borrowed = origin.home, origin.described_in if origin.is_borrowed and settings.url else None

    @cache
    def of_the_runs_data(run: RunFolder) -> TrainedQuestions:
        data = read_settings(run).data
        try:
            return Splits(
                replace(data, train_files=settings.train_files or data.train_files), grader
            ).trained_questions()
        except CRTError as error:
            warn(f"the run's training data cannot be read, so keep it out of the benchmarks yourself: {error}")
            return TrainedQuestions()

    def own(subject: Subject) -> TrainedQuestions:
        folder = Path(settings.model).expanduser() if settings.url else ModelSource(subject.model).side_folder
        found = trained_questions_in(folder, *filter(None, [borrowed]))
        return of_the_runs_data(run) if run and not (found.sets or subject.is_base) else found

    return [replace(subject, trained=own(subject)) for subject in subjects]


def _short(model: str) -> str:
    return Path(model).resolve().name
