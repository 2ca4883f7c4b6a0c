"""Loads saved results as arrays, and checks that they can be compared."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crt_lightning._errors import require
from crt_lightning.evaluation._comparison import Scores, per_problem
from crt_lightning.evaluation._store import BenchmarkFolder, ModelFolder, differences, model_folders

IN_DOMAIN = ["gsm8k", "math500"]
OUT_OF_DOMAIN = ["sat_math", "amc23", "aime24", "olympiadbench"]
# These change the noise in a result, and not what it measures.
_INCIDENTAL = {"samples", "seed", "sampler", "dtype"}
ALL_QUESTIONS = slice(None)


@dataclass(frozen=True)
class Outcomes:
    """One model on one benchmark. The arrays are [questions, samples]; an empty response has a NaN gzip ratio."""

    folder: BenchmarkFolder
    correct: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray
    gzip_ratios: np.ndarray

    @classmethod
    def load(cls, folder: BenchmarkFolder) -> "Outcomes":
        columns = ("correct", "length", "truncated", "gzip_ratio")
        table = np.array([[row[column] for column in columns] for row in folder.responses()], dtype=float)
        folder.require_complete(len(table))
        correct, lengths, truncated, ratios = table.T.reshape(len(columns), -1, folder.settings["samples"])
        return cls(folder, correct > 0, lengths, truncated > 0, ratios)

    def scores(self, questions: np.ndarray | slice = ALL_QUESTIONS) -> Scores:
        return per_problem(self.correct[questions], self.lengths[questions], self.truncated[questions])


@dataclass(frozen=True)
class Evaluated:
    """`series` names the run, or the model itself if it belongs to none."""

    folder: ModelFolder
    series: str
    step: int | None
    outcomes: dict[str, Outcomes]

    @property
    def label(self) -> str:
        return self.series if self.step is None else f"{self.series} step {self.step}"


@dataclass(frozen=True)
class Results:
    """`notes` are what a reader must know before comparing."""

    base: Evaluated
    others: list[Evaluated]
    benchmarks: list[str]
    notes: list[str]

    @property
    def models(self) -> list[Evaluated]:
        return [self.base, *self.others]


def load_results(
    paths: Sequence[Path], benchmarks: Sequence[str] | None = None, allow_different_settings: bool = False
) -> Results:
    """The first model of the first folder is the base."""
    base, *found = {folder.path.resolve(): folder for path in paths for folder in model_folders(path)}.values()
    # Each run brings its own copy of the base's results.
    others = [folder for folder in found if not _is_copy_of(folder, base)]
    names, notes = _common_benchmarks([base, *others], benchmarks)
    for name in names:
        for other in others:
            notes += _check_comparable(base.benchmark(name), other.benchmark(name), allow_different_settings)
    first, *rest = _named_apart([_load(folder, names) for folder in (base, *others)])
    return Results(first, rest, names, list(dict.fromkeys(notes)))


def _is_copy_of(folder: ModelFolder, base: ModelFolder) -> bool:
    return folder.description["is_base"] and folder.description["weights"] == base.description["weights"]


def _common_benchmarks(folders: list[ModelFolder], wanted: Sequence[str] | None) -> tuple[list[str], list[str]]:
    held = [set(folder.benchmarks()) for folder in folders]
    common = set.intersection(*held)
    for name in wanted or []:
        require(name in common, f"--benchmarks: not every model has {name}. All have: {', '.join(sorted(common))}")
    require(common, "no benchmark has results for every one of these models")
    left_out = [] if wanted else sorted(set.union(*held) - common)
    in_order = [
        name for name in dict.fromkeys([*IN_DOMAIN, *OUT_OF_DOMAIN, *sorted(common)]) if name in (wanted or common)
    ]
    return in_order, [f"{name} is left out, because not every model has results for it." for name in left_out]


def _check_comparable(base: BenchmarkFolder, other: BenchmarkFolder, allow_different_settings: bool) -> list[str]:
    changes = differences(base.settings, other.settings)
    require(
        "questions_hash" not in changes,
        f"{base.path} and {other.path} hold different questions. Evaluate both with the same data and --limit",
    )
    advice = f"{base.path} and {other.path} were made under different settings. --allow_different_settings overrides"
    require(allow_different_settings or changes.keys() <= _INCIDENTAL, "\n  ".join([advice, *changes.values()]))
    return [f"On {base.path.name} the base and another model differ in {change}." for change in changes.values()]


def _load(folder: ModelFolder, benchmarks: list[str]) -> Evaluated:
    outcomes = {name: Outcomes.load(folder.benchmark(name)) for name in benchmarks}
    return Evaluated(folder, folder.description["name"], folder.description["step"], outcomes)


def _named_apart(models: list[Evaluated]) -> list[Evaluated]:
    """Series that share a name go by their folders."""
    homes = [model.folder.path if model.step is None else model.folder.path.parent for model in models]
    uses = Counter(series for series, _ in {(model.series, home) for model, home in zip(models, homes, strict=True)})
    return [
        replace(model, series=str(home)) if uses[model.series] > 1 else model
        for model, home in zip(models, homes, strict=True)
    ]
