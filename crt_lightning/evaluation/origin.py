"""What the MODEL of `evaluate` stands for: the models to evaluate, and the settings that come with a run."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from crt_lightning.base.arguments import config_entry
from crt_lightning.base.console import warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import as_lines, require_replaceable, sound_rows, write_text
from crt_lightning.core import effort
from crt_lightning.core.condition import Condition
from crt_lightning.data import ProblemDataModule
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.evaluation.source import Subject
from crt_lightning.grading import Grader, MathGrader
from crt_lightning.models.source import ModelSource
from crt_lightning.results.store import BASE, FORMAT_VERSION, LEVELS, RUN, TIMELINE, ModelFolder, write_json
from crt_lightning.run.checkpoint import (
    newest_sound,
    original_model,
    ranks_that_wrote,
    read_metadata,
    trained_questions_in,
)
from crt_lightning.run.config import read_config
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.trust import needing_trust, require_trusted
from crt_lightning.sampling import SamplingSettings, ServingSettings, TorchSampler
from crt_lightning.settings.production import DEFAULT_SYSTEM_PROMPT, DEFAULT_USER_PROMPT


def run_at(model: str | Path) -> RunFolder | None:
    run = RunFolder(Path(model).expanduser())
    return run if run.config.is_file() and not (run.path / "config.json").exists() else None


def carried_settings(model: str | Path, as_trained: bool, trust_run: bool, replaced: Collection[str]) -> dict[str, Any]:
    """What each `...` among the arguments of `evaluate` stands for, as a config would give it.

    `replaced` says whether the grader and the sampler will go unused. The run need not be trusted for those.
    """
    defaults: dict[str, dict[str, Any]] = {
        "model": {"sampler": config_entry(TorchSampler()), "grader": config_entry(MathGrader())},
        "data": {"system_prompt": DEFAULT_SYSTEM_PROMPT, "user_prompt": DEFAULT_USER_PROMPT}
        | dict.fromkeys(("chat_template_kwargs", "question_column", "answer_column")),
    }
    run = _carried_run(model, as_trained)
    config = read_config(run) if run else defaults
    carried = {group: {key: config[group][key] for key in keys} for group, keys in defaults.items()}
    if run and not trust_run:
        for key in replaced:
            if needing_trust(run.path, {"model": {key: carried["model"][key]}}):
                carried["model"][key] = defaults["model"][key]
        require_trusted(run.path, carried)
    return carried["model"] | carried["data"]


def adapts_prompts(model: str | Path, as_trained: bool) -> bool:
    """A run is evaluated with the prompts that it was trained on."""
    run = _carried_run(model, as_trained)
    return run is None or read_config(run)["data"]["adapt_prompts"] is not False


def _carried_run(model: str | Path, as_trained: bool) -> RunFolder | None:
    return run_at(model) or (RunFolder.of_export(str(model)) if as_trained else None)


def run_data(run: RunFolder, train_files: Any, val_files: Any, data_root: str | Path | None) -> dict[str, Any]:
    """The run's data settings, with its files where they now are."""
    data = read_config(run)["data"]
    for key, files in {"train_files": train_files, "val_files": val_files}.items():
        require(data[key] or not files, f"--{key}: the run had none. Give other problems as --benchmarks")
        data[key] = files or data[key]
    if data["val_files"] and data["train_files"]:  # the training files are then not read, and need not be there
        data["train_files"] = data["val_files"]
    return data | ({"root": str(data_root)} if data_root and data["root"] and not Path(data["root"]).exists() else {})


def decoding_of(run: RunFolder) -> SamplingSettings:
    """The one at which the run scored its held-out problems."""
    model = read_config(run)["model"]
    return ServingSettings(**model.get("serving", {})).applied_to(SamplingSettings(**model["sampling"]))


def require_room_for_run(out: Path) -> None:
    require_replaceable(out / TIMELINE, ("step", "policy/length"), "--out")
    require_replaceable(out / RUN, ("format_version", "decoding", "device_hours"), "--out")


def record_run(run: RunFolder, out: Path) -> None:
    """What a report needs of the run, which may be elsewhere by then."""
    if not run.metrics.exists():
        return
    write_text(out / TIMELINE, as_lines(rows := list(sound_rows(run.metrics))))
    seconds, checkpoint = sum(row.get("time/step", 0) for row in rows), run.last_checkpoint()
    hours = seconds * ranks_that_wrote(checkpoint) / 3600 if checkpoint else None
    write_json(
        out / RUN, {"format_version": FORMAT_VERSION, "decoding": asdict(decoding_of(run)), "device_hours": hours}
    )


def with_trained_questions(
    subjects: Sequence[Subject], model: str, is_served: bool, grader: Grader, train_files: Any
) -> list[Subject]:
    """A served model is known only if MODEL names its folder here. The first two releases kept no record."""
    run = run_at(model) or RunFolder.of_export(model)

    @cache
    def of_the_runs_data(run: RunFolder) -> TrainedQuestions:
        data = read_config(run)["data"]
        try:
            data["train_files"] = train_files or data["train_files"]
            return ProblemDataModule.of_settings(data).trained_questions(grader)
        except CRTError as error:
            warn(f"the run's training data cannot be read, so keep it out of the benchmarks yourself: {error}")
            return TrainedQuestions()

    def own(subject: Subject) -> TrainedQuestions:
        found = trained_questions_in(Path(model).expanduser() if is_served else ModelSource(subject.model).side_folder)
        return of_the_runs_data(run) if run and not (found.sets or subject.is_base) else found

    return [replace(subject, trained=own(subject)) for subject in subjects]


def lone_subject(model: str, out: Path) -> Subject:
    require(not (out / BASE).exists(), f"{out} holds another model's results. Name another --out")
    return Subject(model, ModelFolder(out), _short(model))


def subjects_of_run(
    run: RunFolder, out: Path, steps: Sequence[str], trust_remote_code: bool, base_model: str | Path | None
) -> list[Subject]:
    require(not (out / "model.json").exists(), f"{out} holds another model's results. Name another --out")
    exports = run.saved("exports")
    require(exports, f"{run.path} has no exports yet. `crt-lightning export` makes a model's folder of a checkpoint")
    known = {"last": list(exports)[-1:], "all": list(exports)} | {str(step): [step] for step in exports}
    for step in steps:
        require(step in known, f"--steps: there is no export {step}. Choose from {', '.join(known)}")
    base, name = str(base_model or read_config(run)["model"]["name"]), run.path.resolve().name
    is_gone = Path(base).is_absolute() and not Path(base).exists()
    require(not is_gone, f"the run's original model is not in {base}. --base_model says where it is")
    has_moved = base != yaml.safe_load(run.config.read_bytes())["model"]["name"]
    if has_moved and (checkpoint := newest_sound(run, read_metadata)):
        original_model(ModelSource(base, trust_remote_code), read_metadata(checkpoint))
    return [Subject(base, ModelFolder(out / BASE), _short(base), is_base=True)] + [
        Subject(str(exports[step].resolve()), ModelFolder(out / f"step-{step}"), name, step)
        for step in sorted({step for choice in steps for step in known[choice]})
    ]


def at_levels(subjects: Sequence[Subject], names: Sequence[str], out: Path, export: str | None) -> list[Subject]:
    """A run's base stays as it is. `export` is where to find the levels of a served model."""
    found = [subject for subject in subjects if subject.is_base]
    for subject in (each for each in subjects if not each.is_base):
        levels = _levels_of(export or subject.model)
        require(levels or "all" not in names, f"--effort all: {subject.name} lists no levels. Name them")
        known = effort.nearest_levels(levels) if levels else {}
        for name in dict.fromkeys([level.name for level in levels] if "all" in names else names):
            require(
                name in (known or effort.API_NAMES), f"--effort: choose from {', '.join(known or effort.API_NAMES)}"
            )
            place = levels.index(known[name]) if known else effort.API_NAMES.index(name)
            folder = ModelFolder(out / LEVELS / (name if subject.step is None else f"step-{subject.step}-{name}"))
            found.append(
                replace(subject, folder=folder, condition=Condition(effort=name), place=place, level=known.get(name))
            )
    return found


def _levels_of(model: str) -> list[effort.Level]:
    """Of a folder. A run has those of its last export."""
    folder = Path(model).expanduser()
    if run := run_at(model):
        folder = next(reversed(run.saved("exports").values()), folder)
    file = folder / effort.LEVELS_FILE
    return effort.from_file(file.read_bytes()) if file.is_file() else []


def _short(model: str) -> str:
    return Path(model).resolve().name
