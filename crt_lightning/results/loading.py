"""Loads the saved results of several models, and checks that they can be compared."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from crt_lightning.base.errors import require
from crt_lightning.base.seeds import digest
from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import Measure
from crt_lightning.grading.fingerprint import edited
from crt_lightning.results.outcomes import Outcomes, Questions
from crt_lightning.results.request_fields import as_sent
from crt_lightning.results.rows import ModelDescription
from crt_lightning.results.statistics import Scores
from crt_lightning.results.store import (
    FINGERPRINTS,
    FREE_BASELINES,
    PSEUDO_LABELS,
    RUN,
    TAGGED_CALLS,
    BenchmarkFolder,
    ModelFolder,
    differences,
    model_folders,
    read_json,
)
from crt_lightning.settings.comparing import Folders, paths_of
from crt_lightning.settings.decoding import decoding_in_words

IN_DOMAIN = ["gsm8k", "math500"]
OUT_OF_DOMAIN = ["sat_math", "amc23", "aime24", "olympiadbench"]
# These change the noise in a result, and not what it measures.
_INCIDENTAL = {"samples", "seed", "sampler", "dtype", "date", "request"}
LEFT_OUT = "match the training data, and are left out"
# For each benchmark, which of its questions take part.
Subset = dict[str, np.ndarray]


@dataclass(frozen=True)
class Evaluated:
    """`series` names the run, or the model itself if it belongs to none.

    One that `is_free` has the base's weights, under a condition that the base was not evaluated under.
    """

    folder: ModelFolder
    series: str
    step: int | None
    outcomes: dict[str, Outcomes]
    is_free: bool = False

    @property
    def description(self) -> ModelDescription:
        return self.folder.description

    @property
    def condition(self) -> Condition:
        return self.description.condition

    @property
    def label(self) -> str:
        return self.condition.label(self.series, self.step)

    @property
    def measure(self) -> Measure:
        return Measure.of_all(outcomes.measure for outcomes in self.outcomes.values())

    @property
    def decoding(self) -> str:
        return _decoding_of([self])

    def scores(self, subset: Subset) -> list[Scores]:
        return [self.outcomes[name].scores(members) for name, members in subset.items()]

    @property
    def run(self) -> dict[str, Any]:
        """What `evaluate` recorded of the run that trained it. Empty if there is no such record."""
        file = self.folder.home / RUN
        is_trained = not self.description.is_base and not self.is_free
        return read_json(file) if is_trained and file.is_file() else {}


@dataclass(frozen=True)
class Results:
    """`notes` are what a reader must know before comparing."""

    base: Evaluated
    others: list[Evaluated]
    benchmarks: list[str]
    notes: list[str]
    was_all_trained_on: bool = False

    @property
    def models(self) -> list[Evaluated]:
        return [self.base, *self.others]

    @property
    def decoding(self) -> str:
        return _decoding_of(self.models)

    @property
    def measure(self) -> Measure:
        return Measure.of_all(model.measure for model in self.models)

    @property
    def every_question(self) -> Subset:
        """Every question that no model was trained on."""
        return {name: outcomes.questions.unseen for name, outcomes in self.base.outcomes.items()}

    def hashed_share(self, purpose: str, share: float) -> Subset | None:
        """By the questions' own hashes, so that the split is the same each time. A unit stays together.

        None if it would leave a benchmark with no question on one side.
        """
        subset = {}
        for name, outcomes in self.base.outcomes.items():
            keys = np.array([digest(purpose, outcomes.folder.questions[unit].id) for unit in outcomes.questions.units])
            distinct = np.unique(keys[outcomes.questions.unseen])
            if not 0 < (count := round(share * len(distinct))) < len(distinct):
                return None
            subset[name] = np.isin(keys, distinct[:count]) & outcomes.questions.unseen
        return subset

    def apart_from(self, subset: Subset) -> Subset:
        return {name: members & ~subset[name] for name, members in self.every_question.items()}


def _decoding_of(models: Sequence[Evaluated]) -> str:
    """In words. There are several if the benchmarks or the models were sampled in different ways."""
    settings = (outcomes.settings for model in models for outcomes in model.outcomes.values())
    return ", or ".join(dict.fromkeys(decoding_in_words(**each) for each in settings))


def load_results(
    folders: Folders, benchmarks: str | Sequence[str] | None = None, allow_different_settings: bool = False
) -> Results:
    """The first model of the first folder is the base."""
    benchmarks = [benchmarks] if isinstance(benchmarks, str) else benchmarks
    base, *found = {
        folder.path.resolve(): folder for path in paths_of(folders) for folder in model_folders(path)
    }.values()
    others = _without_copies(found, base)
    names, notes = _common_benchmarks([base, *others], benchmarks)
    for name in names:
        for other in others:
            notes += _check_comparable(base.benchmark(name), other.benchmark(name), allow_different_settings)
    questions = {name: _shared_questions([each.benchmark(name) for each in (base, *others)]) for name in names}
    if was_all_trained_on := not any(each.unseen.any() for each in questions.values()):
        questions = {name: replace(each, unseen=~each.unseen) for name, each in questions.items()}
        notes.append("Every question was in the training data, so these figures say nothing about new ones.")
    notes += [note for name, each in questions.items() for note in _on_questions(name, each)]
    questions = {name: each for name, each in questions.items() if each.unseen.any()}
    first, *rest = _named_apart([_load(folder, base, questions) for folder in (base, *others)])
    return Results(first, rest, list(questions), list(dict.fromkeys(notes)), was_all_trained_on)


def _without_copies(found: list[ModelFolder], base: ModelFolder) -> list[ModelFolder]:
    """Each run, and each sweep of free baselines, brings its own copy of the base's results."""
    seen, kept = {(base.description.weights, base.description.condition)}, []
    for folder in found:
        identity = folder.description.weights, folder.description.condition
        is_a_base = folder.description.is_base or folder.is_in_sweep or (folder.path / FREE_BASELINES).is_dir()
        is_a_base = is_a_base and identity[0] == base.description.weights
        if not (is_a_base and identity in seen):
            kept.append(folder)
        seen.add(identity)
    return kept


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
    changes = differences(as_sent(base.settings), as_sent(other.settings))
    if not all("dtype" in each.settings for each in (base, other)):  # a server does not say which it uses
        changes.pop("dtype", None)
    if not (base.was_served and other.was_served):
        changes.pop(TAGGED_CALLS, None)
    if changes.pop(FINGERPRINTS, None) and all(FINGERPRINTS in each.settings for each in (base, other)):
        parts = " and ".join(edited(base.settings[FINGERPRINTS], other.settings[FINGERPRINTS]))
        require(
            PSEUDO_LABELS not in parts,
            f"{base.path} and {other.path} were graded against different answers of the original model. Evaluate the "
            "second again with --regrade, and with the first's results as --original",
        )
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


def _shared_questions(folders: list[BenchmarkFolder]) -> Questions:
    """What any model was trained on is left out for all, with the rest of its unit."""
    known = next((each for each in folders if each.has_exact_units), folders[0])
    questions = Questions.of(known.questions)
    trained = np.any([[row.was_trained_on for row in each.questions] for each in folders], 0)
    return replace(questions, unseen=~np.isin(questions.units, questions.units[trained]))


def _on_questions(name: str, questions: Questions) -> Iterator[str]:
    originals, units = (len(set(each[questions.unseen])) for each in (questions.originals, questions.units))
    if trained := len(questions.unseen) - (count := int(questions.unseen.sum())):
        yield f"On {name}, {trained:,} of {trained + count:,} questions {LEFT_OUT}."
    if repeats := count - originals:
        yield f"On {name}, {repeats:,} of {count:,} rows repeat a question, or nearly, and count as one with it."
    if units < originals:
        yield (
            f"On {name}, the {originals:,} questions make {units:,} independent units, since the turns of a "
            "conversation are alike. The intervals allow for that."
        )


def _load(folder: ModelFolder, base: ModelFolder, questions: dict[str, Questions]) -> Evaluated:
    outcomes = {name: Outcomes.load(folder.benchmark(name), each) for name, each in questions.items()}
    own, theirs = folder.description, base.description
    has_same_weights = own.weights == theirs.weights
    if folder.is_in_sweep:  # the hash changes with the dtype, so a free baseline is known by its name too
        is_base = has_same_weights or own.name == theirs.name
    else:  # a served model's hash is of its address, and stays when its weights change
        is_base = has_same_weights and own.dtype is not None
    is_free = is_base and own.condition not in (Condition(), theirs.condition)
    return Evaluated(folder, (theirs if is_free else own).name, own.step, outcomes, is_free)


def _named_apart(models: list[Evaluated]) -> list[Evaluated]:
    """Series that share a name go by their folders: by as few last parts of the paths as tell them apart."""
    names = [(model.series, model.condition.label("", None)) for model in models]
    homes = [model.folder.home.resolve() for model in models]
    uses = Counter(name for name, _ in set(zip(names, homes, strict=True)))
    alike = {home for name, home in zip(names, homes, strict=True) if uses[name] > 1}
    parts = next(size for size in count(1) if len({home.parts[-size:] for home in alike}) == len(alike))
    return [
        replace(model, series="/".join(home.parts[-parts:])) if uses[name] > 1 else model
        for model, name, home in zip(models, names, homes, strict=True)
    ]
