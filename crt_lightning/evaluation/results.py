"""Loads saved results as arrays, and checks that they can be compared."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.data.readers.repeats import COLUMN_BLIND_GRADERS, without_indexes
from crt_lightning.evaluation.measures import decoding_in_words
from crt_lightning.evaluation.statistics import Scores
from crt_lightning.evaluation.store import FINGERPRINTS, BenchmarkFolder, ModelFolder, differences, model_folders
from crt_lightning.grading.fingerprint import edited

IN_DOMAIN = ["gsm8k", "math500"]
OUT_OF_DOMAIN = ["sat_math", "amc23", "aime24", "olympiadbench"]
# These change the noise in a result, and not what it measures.
_INCIDENTAL = {"samples", "seed", "sampler", "dtype", "date"}
ALL_QUESTIONS = slice(None)
# One folder that `evaluate` wrote, or several.
Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Outcomes:
    """One model on one benchmark. The arrays are [questions, samples]; an empty response has a NaN gzip ratio.

    `originals` gives for each question the index of the first that it repeats, or else its own.
    """

    folder: BenchmarkFolder
    correct: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray
    gzip_ratios: np.ndarray
    originals: np.ndarray

    @classmethod
    def load(cls, folder: BenchmarkFolder, originals: np.ndarray | None = None) -> "Outcomes":
        columns = ("correct", "length", "truncated", "gzip_ratio")
        table = np.array([[row[column] for column in columns] for row in folder.responses()], dtype=float)
        folder.require_complete(len(table))
        correct, lengths, truncated, ratios = table.T.reshape(len(columns), -1, folder.settings["samples"])
        originals = _originals(folder) if originals is None else originals
        return cls(folder, correct > 0, lengths, truncated > 0, ratios, originals)

    def scores(self, questions: np.ndarray | slice = ALL_QUESTIONS) -> Scores:
        """A question and its repeats count as one, with all their responses."""
        _, groups, sizes = np.unique(self.originals[questions], return_inverse=True, return_counts=True)
        accuracy, length, truncated = (
            (np.bincount(groups, table[questions].mean(1)) / sizes).tolist()
            for table in (self.correct, self.lengths, self.truncated)
        )
        return Scores(samples=self.correct.shape[1], accuracy=accuracy, length=length, truncated=truncated)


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

    @property
    def decoding(self) -> str:
        """In words. There are several if the benchmarks or the models were sampled in different ways."""
        settings = (model.outcomes[name].folder.settings for model in self.models for name in self.benchmarks)
        return ", or ".join(dict.fromkeys(decoding_in_words(each["temperature"], each["top_p"]) for each in settings))


def load_results(
    folders: Folders, benchmarks: str | Sequence[str] | None = None, allow_different_settings: bool = False
) -> Results:
    """The first model of the first folder is the base."""
    paths = [Path(path).expanduser() for path in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    require(paths, "give at least one folder that `evaluate` wrote")
    benchmarks = [benchmarks] if isinstance(benchmarks, str) else benchmarks
    base, *found = {folder.path.resolve(): folder for path in paths for folder in model_folders(path)}.values()
    # Each run brings its own copy of the base's results.
    others = [folder for folder in found if not _is_copy_of(folder, base)]
    names, notes = _common_benchmarks([base, *others], benchmarks)
    for name in names:
        for other in others:
            notes += _check_comparable(base.benchmark(name), other.benchmark(name), allow_different_settings)
    originals = {name: _originals(base.benchmark(name)) for name in names}
    for name, places in originals.items():
        if repeats := len(places) - len(set(places)):
            notes.append(f"On {name}, {repeats:,} of {len(places):,} rows repeat a question, and count as one with it.")
    first, *rest = _named_apart([_load(folder, originals) for folder in (base, *others)])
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
    if changes.pop(FINGERPRINTS, None) and all(FINGERPRINTS in each.settings for each in (base, other)):
        parts = " and ".join(edited(base.settings[FINGERPRINTS], other.settings[FINGERPRINTS]))
        changes[FINGERPRINTS] = f"{parts}, which `evaluate --regrade` brings up to date"
    # Two readings of the same data are comparable wherever they give the same questions.
    reading = ", --reading_version" if changes.pop("reading_version", None) else ""
    require(
        "questions_hash" not in changes,
        f"{base.path} and {other.path} hold different questions. Evaluate both with the same data{reading} and --limit",
    )
    advice = f"{base.path} and {other.path} were made under different settings. --allow_different_settings overrides"
    require(allow_different_settings or changes.keys() <= _INCIDENTAL, "\n  ".join([advice, *changes.values()]))
    found = [*changes.values(), *["reading_version, so one may have been graded by earlier rules"] * bool(reading)]
    return [f"On {base.path.name} the base and another model differ in {change}." for change in found]


def _originals(folder: BenchmarkFolder) -> np.ndarray:
    """The prompt counts as well as the id, which in the first reading is the same for chats that end alike."""
    reads_columns = folder.settings.get("grader", {}).get("class") not in COLUMN_BLIND_GRADERS
    if reads_columns and "reading_version" in folder.settings:
        # `evaluate` has left out the repeats, and it saw the long columns that are not stored.
        return np.arange(len(folder.questions))
    first: dict[str, int] = {}
    keys = (
        repr((question["id"], question.get("prompt"), without_indexes(question["columns"]) if reads_columns else None))
        for question in folder.questions
    )
    return np.array([first.setdefault(key, place) for place, key in enumerate(keys)])


def _load(folder: ModelFolder, originals: dict[str, np.ndarray]) -> Evaluated:
    outcomes = {name: Outcomes.load(folder.benchmark(name), places) for name, places in originals.items()}
    return Evaluated(folder, folder.description["name"], folder.description["step"], outcomes)


def _named_apart(models: list[Evaluated]) -> list[Evaluated]:
    """Series that share a name go by their folders."""
    homes = [model.folder.path if model.step is None else model.folder.path.parent for model in models]
    uses = Counter(series for series, _ in {(model.series, home) for model, home in zip(models, homes, strict=True)})
    return [
        replace(model, series=str(home)) if uses[model.series] > 1 else model
        for model, home in zip(models, homes, strict=True)
    ]
