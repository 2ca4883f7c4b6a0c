"""The format of evaluation results.

One model's folder:
    model.json              the format version, the model's name and a hash of its weights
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
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import append, as_lines, atomic_file, keep_whole_groups, read_log, write_text
from crt_lightning.base.text import in_natural_order
from crt_lightning.grading.fingerprint import without_folders

FORMAT_VERSION = 1
BASE = "base"
TIMELINE = "timeline.jsonl"
RUN = "run.json"
FREE_BASELINES = "free-baselines"
LEVELS = "effort-levels"
ORIGINAL_ANSWERS = "original-answers"
# The key in settings.json for the hashes of the user's own grading code and of the columns that it reads.
FINGERPRINTS = "grading_fingerprints"
# Among those, the key for the hash of what stands in for the gold answers.
STANDARDS = "the original model's answers"


@dataclass(frozen=True)
class BenchmarkFolder:
    path: Path

    @cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(self.path / "settings.json")

    @cached_property
    def questions(self) -> list[dict[str, Any]]:
        return list(read_log(self.path / "questions.jsonl"))

    def responses(self) -> Iterator[dict[str, Any]]:
        """Read one at a time: they can fill gigabytes."""
        return read_log(self.path / "responses.jsonl")

    def response(self, place: int) -> dict[str, Any]:
        return next(read_log(self.path / "responses.jsonl", place))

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
        changes = differences(self.settings, settings) if self.exists else {}
        for key in (FINGERPRINTS, *["grader"] * any_grader):
            changes.pop(key, None)
        remedy = "Give --regrade, or name" if list(changes) == ["grader"] else "Name"
        advice = f"{self.path} holds results made under other settings. {remedy} another --out"
        require(not changes, "\n  ".join([advice, *changes.values()]))

    def rewrite(
        self, settings: Mapping[str, Any], questions: Iterable[Mapping[str, Any]], rows: Iterable[Mapping[str, Any]]
    ) -> None:
        """The settings go last, so that results which were stopped half way still ask to be regraded."""
        with atomic_file(self.path / "responses.jsonl") as file:
            file.writelines(as_lines([row]).encode() for row in rows)
        write_text(self.path / "questions.jsonl", as_lines(questions))
        write_json(self.path / "settings.json", settings)

    def begin(self, settings: Mapping[str, Any], questions: Iterable[Mapping[str, Any]]) -> int:
        """Make the folder, or drop what a crash left of a question, and return the number of questions done."""
        if not self.exists:
            write_text(self.path / "questions.jsonl", as_lines(questions))
            write_text(self.path / "responses.jsonl", "")
            write_json(self.path / "settings.json", settings)
        return keep_whole_groups(self.path / "responses.jsonl", settings["samples"])

    def add(self, responses: Iterable[Mapping[str, Any]]) -> None:
        append(self.path / "responses.jsonl", responses)


@dataclass(frozen=True)
class ModelFolder:
    path: Path

    @cached_property
    def description(self) -> dict[str, Any]:
        found = read_json(self.path / "model.json")
        version = found.get("format_version")
        require(version == FORMAT_VERSION, f"{self.path} has results in format {version}; this release reads only 1")
        return found

    def claim(self, description: Mapping[str, Any]) -> None:
        if not (self.path / "model.json").exists():
            write_json(self.path / "model.json", {"format_version": FORMAT_VERSION, **description})
        held = self.description
        how = f"in {held['dtype']}" if held["dtype"] else f"at {held['location']}"
        require(
            held["weights"] == description["weights"],
            f"{self.path} holds results for other weights, those of {held['name']} when it was evaluated {how}. "
            "Name another --out",
        )
        changes = differences(held.get("shortcut", {}), description.get("shortcut", {}))
        advice = f"{self.path} holds results made under other settings. Name another --out"
        require(not changes, "\n  ".join([advice, *changes.values()]))
        if self.description["location"] != description["location"]:  # the model has moved
            write_json(self.path / "model.json", self.description | {"location": description["location"]})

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

    own = [ModelFolder(path)] if (path / "model.json").is_file() else matching(BASE)
    if own and own[0].path != path:
        own += [each for each in matching("step-*") if re.fullmatch(r"step-\d+", each.path.name)]
    levels = sorted(
        matching(f"{LEVELS}/*"), key=lambda each: (each.description["step"] or 0, each.description["place"])
    )
    return own + levels + matching(f"{FREE_BASELINES}/*")


def stored_settings(path: Path) -> dict[str, dict[str, Any]]:
    """By benchmark, for the first model in these results. The folder need not exist."""
    return {name: each.benchmark(name).settings for each in _folders_in(path)[:1] for name in each.benchmarks()}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    old, new = (without_folders(dict(each)) for each in (old, new))
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return {key: f"{key}: {json.dumps(old.get(key))} against {json.dumps(new.get(key))}" for key in changed}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise CRTError(f"cannot read {path}: {error}") from error


def write_json(path: Path, contents: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(contents, indent=2) + "\n")
