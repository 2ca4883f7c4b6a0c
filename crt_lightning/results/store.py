"""The format of evaluation results.

One model's folder:
    model.json              the format version, the model's name, a hash of its weights, and the rest of its description
    BENCHMARK/
        settings.json       all that determines the results, and the number of questions
        questions.jsonl
        responses.jsonl     in the order of the questions; it only grows, a whole question at a time
        unsaved.jsonl       an endpoint's replies, until the benchmark is whole
        judge.json, judgements.jsonl

A grader that has no gold answers adds original-answers/N/ of that form, where N counts such graders.

A run's folder holds base/ and step-N/ of that form, and timeline.jsonl, a copy of the run's metrics. Either kind may
hold free-baselines/NAME/ and effort-levels/NAME/ of that form too, and run.json, which has the run's decoding and the
time that it took. A model that was evaluated only at levels of effort has no results of its own beside those.

The classes here are the only readers of these files. They give the records of rows.py, whichever release wrote them.
Results get shared, so keys, headers and local paths are taken out of whatever is written here.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import (
    append,
    as_lines,
    atomic_file,
    keep_whole_groups,
    read_log,
    require_replaceable,
    write_text,
)
from crt_lightning.base.places import full_name, remember, short_name
from crt_lightning.base.redaction import redacted_text
from crt_lightning.base.text import encodable, in_natural_order
from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.grading.fingerprint import shareable
from crt_lightning.results.migrations import has_units, migrated_questions
from crt_lightning.results.rows import ModelDescription, QuestionRow, ResponseRow

FORMAT_VERSION = 1
BASE = "base"
TIMELINE = "timeline.jsonl"
RUN = "run.json"
FREE_BASELINES = "free-baselines"
LEVELS = "effort-levels"
ORIGINAL_ANSWERS = "original-answers"
# In settings.json, the sampler of results that a server gave.
ENDPOINT = "endpoint"
# The key in settings.json for the hashes of the user's own grading code and of the columns that it reads.
FINGERPRINTS = "grading_fingerprints"
# Among those, the key for the hash of the pseudo-labels.
PSEUDO_LABELS = "the original model's answers"
# In the settings of a server's results that may have tool calls. Earlier releases stored those in another form.
TAGGED_CALLS = "calls_are_tagged"
# The settings that hold arguments of the user's own choosing.
_FREE_FORM = ("grader", "request", "chat_template_kwargs")
# The keys of a response that hold the text of an error.
_ERROR_KEYS = ("refusal", "failure")
# The keys of model.json that the latest evaluation sets. They have no bearing on the responses.
_MAY_CHANGE = ("max_loss", "production_cap")
# What a later evaluation may add to stored questions.
_LEARNT_LATER = ("columns", "original", "unit", "was_trained_on")
# We write these only after settings.json, so rows in them without that file are not ours.
_LATER_FILES = ("responses.jsonl", "unsaved.jsonl", "judge.json", "judgements.jsonl")


@dataclass(frozen=True)
class BenchmarkFolder:
    path: Path

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(self.path / "settings.json")

    @property
    def measure(self) -> Measure:
        return Measure(self.settings.get("grader", {}).get("measure", ACCURACY))

    @property
    def was_served(self) -> bool:
        """Whether the responses came from an endpoint."""
        return self.settings.get("sampler") == ENDPOINT

    @cached_property
    def questions(self) -> list[QuestionRow]:
        with _reading(self.path / "questions.jsonl"):
            return [*map(QuestionRow.from_stored, migrated_questions(self._stored_questions, self.settings))]

    @property
    def has_exact_units(self) -> bool:
        """If not, the units of its questions are estimated from their last messages."""
        return has_units(self._stored_questions)

    @cached_property
    def _stored_questions(self) -> list[dict[str, Any]]:
        return list(read_log(self.path / "questions.jsonl"))

    def responses(self, start: int = 0) -> Iterator[ResponseRow]:
        """Read one at a time: they can fill gigabytes."""
        with _reading(file := self.path / "responses.jsonl"):
            yield from map(ResponseRow.from_stored, read_log(file, start))

    def require_complete(self, responses: int) -> None:
        wanted = self.settings["questions"] * self.settings["samples"]
        require(
            responses == wanted,
            f"{self.path} holds {responses:,} of its {wanted:,} responses. Run its evaluate command again to finish it",
        )

    @property
    def exists(self) -> bool:
        return (self.path / "settings.json").exists()

    def check(self, settings: Mapping[str, Any], any_grader: bool) -> None:
        """Refuse to add to results that were made in another way. evaluation/regrade.py compares the fingerprints."""
        if not self.exists:
            self._require_room()
        changes = differences(self.settings, settings) if self.exists else {}
        for key in (FINGERPRINTS, *["grader"] * any_grader):
            changes.pop(key, None)
        remedy = "Give --regrade, or name" if list(changes) == ["grader"] else "Name"
        advice = f"{self.path} holds results made under other settings. {remedy} another --out"
        require(not changes, "\n  ".join([advice, *changes.values()]))

    def begin(self, settings: Mapping[str, Any], questions: Iterable[QuestionRow]) -> int:
        """Make the folder, or drop what a crash left of a question, and return the number of questions done."""
        stored = [row.to_stored() for row in questions]
        if not self.exists:
            self._require_room()
            write_text(self.path / "questions.jsonl", as_lines(stored))
            write_text(self.path / "responses.jsonl", "")
            self._write_settings(settings)
        else:
            self._update_questions({key: row[key] for key in _LEARNT_LATER if key in row} for row in stored)
        return keep_whole_groups(self.path / "responses.jsonl", settings["samples"])

    def add(self, responses: Iterable[ResponseRow]) -> None:
        append(self.path / "responses.jsonl", map(_shareable_row, responses))

    def replace_responses(self, responses: Iterable[ResponseRow]) -> None:
        """`responses` may be made from the stored ones while this writes."""
        with atomic_file(self.path / "responses.jsonl") as file:
            file.writelines(as_lines([_shareable_row(row)]).encode() for row in responses)

    def replace_grading(
        self, settings: Mapping[str, Any], questions: Iterable[QuestionRow], responses: Iterable[ResponseRow]
    ) -> None:
        """The settings go last, so that results which were stopped half way still ask to be regraded."""
        self.replace_responses(responses)
        self._update_questions((row.to_stored() for row in questions), dropped="is_split")
        self._write_settings(settings)

    def _update_questions(self, questions: Iterable[Mapping[str, Any]], dropped: str | None = None) -> None:
        """A stored key or column that is not given again stays, unless it is the key `dropped`."""
        updated = [
            {key: old[key] for key in old if key != dropped} | dict(new) | {"columns": old["columns"] | new["columns"]}
            for old, new in zip(self._stored_questions, questions, strict=True)
        ]
        if updated != self._stored_questions:
            write_text(self.path / "questions.jsonl", as_lines(updated))

    def _require_room(self) -> None:
        """A crash may have left our questions here. Anything else is the user's, such as the benchmark itself."""
        require(self.path.is_dir() or not self.path.exists(), f"--out: {self.path} is in the way. Name another --out")
        require_replaceable(self.path / "questions.jsonl", ("id", "question", "prompt", "answer", "columns"), "--out")
        for file in (self.path / name for name in _LATER_FILES):
            is_empty = not file.exists() or not file.stat().st_size
            require(is_empty, f"--out: {file} is not part of any results, and would be replaced. Name another --out")

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        hidden = {key: shareable(settings[key]) for key in _FREE_FORM if key in settings}
        write_json(self.path / "settings.json", {**settings, **hidden})


def _shareable_row(response: ResponseRow) -> dict[str, Any]:
    row = response.to_stored()
    return row | {key: redacted_text(row[key]) for key in _ERROR_KEYS if row.get(key)}


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise CRTError(f"cannot read {file}: it is not as `evaluate` writes it ({error!r})") from error


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / "model.json").is_file()

    @cached_property
    def description(self) -> ModelDescription:
        """Its `location` is the whole path or address, wherever this machine knows that."""
        stored = read_json(file := self.path / "model.json")
        version = stored.get("format_version")
        require(version == FORMAT_VERSION, f"{self.path} has results in format {version}; this release reads only 1")
        with _reading(file):
            found = ModelDescription.from_stored(stored)
        return replace(found, name=encodable(found.name), location=full_name(found.location, found.weights, self.path))

    @property
    def is_in_sweep(self) -> bool:
        """Whether it is one of the free baselines."""
        return self.path.parent.name == FREE_BASELINES and bool(self.description.condition)

    @property
    def home(self) -> Path:
        """The folder that `evaluate` was given."""
        if self.is_in_sweep or self.description.condition.effort:
            return self.path.parent.parent
        return self.path.parent if self.description.is_base or self.description.step is not None else self.path

    def claim(self, description: ModelDescription) -> None:
        """Make the folder, or refuse if it holds the results of other weights or of another condition."""
        given = description.to_stored()
        if not self.exists:
            self._write({"format_version": FORMAT_VERSION, **given})
        held = self.description
        how = f"in {held.dtype}" if held.dtype else f"at {held.location}"
        require(
            held.weights == description.weights,
            f"{self.path} holds results for other weights, those of {held.name} when it was evaluated {how}. "
            "Name another --out",
        )
        changes = differences(held.condition.to_stored(), description.condition.to_stored())
        advice = f"{self.path} holds results made under other settings. Name another --out"
        require(not changes, "\n  ".join([advice, *changes.values()]))
        # The other keys stay as they are stored, since a verdict file holds a hash of them.
        kept = {key: value for key, value in read_json(self.path / "model.json").items() if key not in _MAY_CHANGE}
        self._write(kept | {key: given[key] for key in ("location", *_MAY_CHANGE) if key in given})

    def _write(self, description: dict[str, Any]) -> None:
        place, weights = description["location"], description["weights"]
        if "://" in place:
            remember(name := redacted_text(place), weights, place)
        elif (folder := Path(place).expanduser()).is_dir():
            # An export goes by its run's name, as in run/exports/step-4.
            name = short_name(folder, weights, self.path, parts=1 if description["step"] is None else 3)
        else:
            name = place
        stored, file = description | {"location": name}, self.path / "model.json"
        if not file.exists() or read_json(file) != stored:
            write_json(file, stored)

    def benchmark(self, name: str) -> BenchmarkFolder:
        return BenchmarkFolder(self.path / name)

    def benchmarks(self) -> list[str]:
        return sorted(file.parent.name for file in self.path.glob("*/settings.json"))


def model_folders(path: Path) -> list[ModelFolder]:
    """The model whose results these are, or a run's base and then its steps. Levels and free baselines come last."""
    require(found := _folders_in(path), f"{path} holds no results: give a folder that `evaluate` wrote")
    return found


def _folders_in(path: Path) -> list[ModelFolder]:
    def matching(pattern: str) -> list[ModelFolder]:
        found = (file.parent for file in path.glob(f"{pattern}/model.json"))
        return [ModelFolder(each) for each in sorted(found, key=lambda each: in_natural_order(each.name))]

    own = [ModelFolder(path)] if ModelFolder(path).exists else matching(BASE)
    if own and own[0].path != path:
        own += [each for each in matching("step-*") if re.fullmatch(r"step-\d+", each.path.name)]
    levels = sorted(matching(f"{LEVELS}/*"), key=lambda each: (each.description.step or 0, each.description.place))
    return own + levels + matching(f"{FREE_BASELINES}/*")


def stored_settings(path: Path) -> dict[str, dict[str, Any]]:
    """By benchmark, for the first model in these results. The folder need not exist."""
    return {name: each.benchmark(name).settings for each in _folders_in(path)[:1] for name in each.benchmarks()}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Reports quote these, so both sides are redacted first. Earlier releases stored their settings unredacted."""
    old, new = (shareable(dict(each)) for each in (old, new))
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return {key: f"{key}: {json.dumps(old.get(key))} against {json.dumps(new.get(key))}" for key in changed}


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise CRTError(f"cannot read {path}: {error}") from error
    require(isinstance(found, dict), f"cannot read {path}: it is not one of our files")
    return found


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(contents, indent=2) + "\n")
