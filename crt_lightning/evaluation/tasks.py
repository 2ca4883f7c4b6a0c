"""Reads the benchmarks that were asked for, and turns each into what is sampled: prompts, a grader and a cap."""

import datetime
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from crt_lightning.base.arguments import config_entry
from crt_lightning.base.console import say
from crt_lightning.base.errors import require
from crt_lightning.base.seeds import digest
from crt_lightning.compare.gate import DEFAULT_MAX_TOKENS
from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.core.problem import Problem
from crt_lightning.data.labels import labels_of, shareable
from crt_lightning.data.prompts import PromptFormat, parse_date
from crt_lightning.data.readers.own_fields import only_for_servers
from crt_lightning.data.readers.repeats import Repeats
from crt_lightning.data.readers.shards import is_glob
from crt_lightning.data.readers.sources import is_on_hub, is_source, left_out_of
from crt_lightning.data.readers.table import Row, TableReader
from crt_lightning.data.readers.text import uncompressed
from crt_lightning.data.readers.versions import FIRST_READING, reader_class
from crt_lightning.data.screening import Screening
from crt_lightning.data.sources import GENERATED_DATASETS, entries_of, named_rows, own_rows
from crt_lightning.data.splits import Splits
from crt_lightning.data.trained import TrainedQuestions
from crt_lightning.data.units import Outline, Units
from crt_lightning.episodes.environment import Environment, OneTurn, WithTools, environment_for
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.evaluation.benchmarks import BENCHMARKS, DEFAULT_SAMPLES, USER_PROMPTS, benchmark_rows, limited
from crt_lightning.evaluation.decoding import EvaluationDecoding
from crt_lightning.grading import ChoiceGrader, CodeGrader, Grader
from crt_lightning.grading.by_source import graders_within, measure_of
from crt_lightning.grading.comparing import Comparing
from crt_lightning.grading.fingerprint import grading_fingerprints
from crt_lightning.grading.functions import without_pickle_files
from crt_lightning.grading.interface import THINK_TAGS, attempt_at, chosen_tags
from crt_lightning.grading.outages import Patience
from crt_lightning.models.source import ModelSource
from crt_lightning.models.tool_calls import ToolForm
from crt_lightning.results.rows import QuestionRow
from crt_lightning.results.store import FINGERPRINTS, TAGGED_CALLS
from crt_lightning.run.checkpoint import newest_sound, read_metadata
from crt_lightning.run.config import read_settings
from crt_lightning.run.folder import RunFolder
from crt_lightning.sampling import Decoding
from crt_lightning.settings.decoding import DECODING_FIELDS, ROWS_DECODE
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.fields import as_list
from crt_lightning.settings.production import DEFAULT_SYSTEM_PROMPT, Production
from crt_lightning.settings.run import DataSettings

HELD_OUT = "held_out"
# By class, the arguments that change no verdict.
_PLUMBING = {
    "Verifier": ("concurrency",),
    "PairwiseJudge": ("url", "key_env", "concurrency", "retries", "cache", "max_reply_tokens"),
}
# Results leave these out while they have these values, as do those that were stored before the arguments existed.
_UNSTATED = {"PairwiseJudge": {"judge_temperature": 0}}
# What a benchmark's own grader takes over from the run's.
_READING_SETTINGS = ("allow_unclosed_reasoning", "reasoning_tags")
# In the settings of a benchmark whose prompts have tool calls in a form that is suited to the template.
_ADAPTED_TOOL_CALLS = "adapted_tool_calls"
_LASTING_LIMITS = ("max_turns", "max_result_length")  # those of an episode that determine its results


@dataclass(frozen=True)
class Task:
    """`model` is None for an endpoint, where any value of `decoding` may be too.

    `recipe` is the prompts and the grader's settings, as plain data. `reasoning_tags` are by source. `columns` are
    those that the user asked to have stored.
    """

    name: str
    problems: list[Problem]
    prompts: PromptFormat
    model: ModelSource | None
    samples: int
    decoding: dict[str, Any]
    grader: Grader
    recipe: dict[str, Any]
    reasoning_tags: dict[str, tuple[str, str]]
    columns: Sequence[str] = ()
    environment: Environment = field(default_factory=OneTurn)

    @property
    def has_episodes(self) -> bool:
        return isinstance(self.environment, WithTools)

    @property
    def longest_prompt(self) -> int:
        return max(len(problem.prompt_ids) for problem in self.problems)

    @property
    def sampling(self) -> Decoding:
        """A condition's longer prompts may leave less of the context than the cap."""
        cap, context = self.decoding["max_tokens"], self.model and self.model.context_length
        cap = min(cap, context - self.longest_prompt) if context else cap
        require(cap > 0, f"the prompts of {self.name} leave no room for a response in the model's context")
        return Decoding(**self.decoding | {"max_tokens": cap})

    def tags_of(self, question: int) -> tuple[str, str]:
        return self.reasoning_tags[self.problems[question].source]

    def under(self, condition: Condition) -> "Task":
        """The same questions and settings, with the prompts that this condition sends."""
        tokenizer = self.model.tokenizer if self.model else None
        return replace(self, problems=self.prompts.under(condition, self.problems, tokenizer))

    @property
    def measure(self) -> Measure:
        return Measure(self.recipe["grader"].get("measure", ACCURACY))

    def has_no_gold(self, problem: Problem) -> bool:
        return self.measure != ACCURACY and isinstance(self.grader.for_source(problem.source), Comparing)

    def extracted(self, problem: Problem, response: str) -> str | None:
        """With no gold answer it is stored, so that a report can tell where two models differ."""
        return (self.grader.extract(attempt_at(problem, response)) or "") if self.has_no_gold(problem) else None

    def settings(self) -> dict[str, Any]:
        asked = (each.id + (json.dumps(each.request, sort_keys=True) if each.request else "") for each in self.problems)
        contents = hashlib.sha256("".join(asked).encode()).hexdigest()[:16]
        sizes = {"questions": len(self.problems), "questions_hash": contents, "samples": self.samples}
        # Through JSON, so that it compares equal to what was saved.
        return json.loads(json.dumps(sizes | self.decoding | self.recipe))

    def questions(self, trained: TrainedQuestions) -> list[QuestionRow]:
        outlines = [*map(Outline.of, self.problems)]
        labels = shareable([*map(labels_of, self.problems)], self.columns)
        for name in self.columns:
            require(any(name in own for own in labels), f"--columns: {self.name} has no short column {name!r}")
        return [
            QuestionRow(
                id=problem.id,
                question=problem.question,
                prompt=problem.prompt,
                answer=problem.gold,
                columns=own,
                original=int(original),
                unit=int(unit),
                was_trained_on=outline in trained,
                has_no_majority=problem.has_no_majority if self.has_no_gold(problem) else None,
                max_tokens=problem.request.get("max_tokens"),
            )
            for problem, outline, own, original, unit in zip(
                self.problems, outlines, labels, *Units.of(outlines), strict=True
            )
        ]


@dataclass(frozen=True)
class TaskReader:
    """`run_data` is the run's data settings, and `stored` those of each benchmark that the results hold already.

    `model` is None for an endpoint.
    """

    settings: EvaluationSettings
    production: Production
    decoding: EvaluationDecoding
    run: RunFolder | None
    run_data: DataSettings | None
    model: ModelSource | None
    stored: dict[str, dict[str, Any]]
    patience: Patience

    @cached_property
    def tools(self) -> ToolSet:
        return ToolSet.of(self.production.tools, self.production.environment_factory)

    @property
    def prompts(self) -> PromptFormat:
        return PromptFormat.of(self.production, self.tools.offered)

    @property
    def grader(self) -> Grader:
        return self.production.grader

    def rows(self) -> dict[str, list[Row]]:
        """By benchmark, after the limit."""
        entries, found = dict.fromkeys(entries_of(self.settings.benchmarks, "benchmarks")), {}
        require(entries, "--benchmarks: give at least one")
        require(
            self.settings.allow_code_execution or "mbpp" not in entries,
            "mbpp is graded by running the model's code. Read docs/grading.md, then give --allow_code_execution",
        )
        for entry in entries:
            name = _name_of(entry)
            require(name not in found, f"--benchmarks: two are named {name}; rename one of the files")
            reader = self._reader(name)
            if entry in BENCHMARKS:
                # The paper's benchmarks keep their published sizes. A report counts their few repeats once.
                root = Path(self.settings.data_root).expanduser() if self.settings.data_root else None
                found[name] = limited(benchmark_rows(entry, root, reader), self.settings.limit)
                continue
            repeats = Repeats(self.grader, reader.drops_repeats)
            found[name] = limited(self._own_rows(entry, reader, repeats), self.settings.limit)
            if report := repeats.report():
                say(f"{name}:{report}")
        return found

    def task(self, name: str, rows: list[Row]) -> Task:
        benchmark, grader, model, decoding = BENCHMARKS.get(name), self.grader, self.model, self.decoding.recorded
        prompts, described = self._prompts(name, model), _described(grader)
        if benchmark and benchmark.kind in USER_PROMPTS:
            prompts = replace(prompts, user_prompt=USER_PROMPTS[benchmark.kind])
            reading = _reading_settings(grader)
            grader = ChoiceGrader(**reading) if benchmark.kind == "choice" else CodeGrader(True, **reading)
            described = {"class": type(grader).__name__} | reading
        problems, max_tokens = self._usable_problems(name, rows, prompts, grader)
        measure = Measure.of_all(measure_of(grader.for_source(source)) for source in {each.source for each in problems})
        described |= {"measure": str(measure)} if measure != ACCURACY else {}
        recipe = vars(prompts) | {"grader": described, "date": str(prompts.date)}
        del recipe["adapts"], recipe["offered"]
        limits = self.production.episodes
        if self.tools:  # grading again could not make up for a change in these
            code = grading_fingerprints(self.tools.code_with(grader), (problem.columns for problem in problems))
            recipe["tools"] = {"code": digest(*code.values())} | {
                name: getattr(limits, name) for name in _LASTING_LIMITS
            }
        if not model and any(each.tools for each in problems):
            recipe[TAGGED_CALLS] = True
        if model and prompts.tool_form((each.messages for each in problems), model.tokenizer) != ToolForm():
            recipe[_ADAPTED_TOOL_CALLS] = True
        # Results are added to only under equal settings, and those of the first reading may have neither of these keys.
        if not (model and prompts.prints_date(model.tokenizer)) or "date" not in self.stored.get(name, recipe):
            del recipe["date"]
        if (version := self._reader(name).version) != FIRST_READING:
            recipe["reading_version"] = version
        if fingerprints := grading_fingerprints([grader], (problem.columns for problem in problems)):
            recipe[FINGERPRINTS] = fingerprints
        recipe |= _of_own_fields(problems, decoding, is_served=not model)
        # Greedy responses to one question are all the same.
        is_greedy = all(each.request.get("temperature", decoding["temperature"]) == 0 for each in problems)
        samples = self.settings.samples or (1 if is_greedy else benchmark.samples if benchmark else DEFAULT_SAMPLES)
        decoding = decoding | {"max_tokens": max_tokens}
        tags = {each.source: _reasoning_tags(each, prompts, grader) for each in problems}
        for _, closing in tags.values():
            problem = f"--thinking_end must hold {closing}, which closes the reasoning"
            require(closing in (self.settings.thinking_end or closing), problem)
        columns = as_list(self.settings.columns)
        environment = environment_for(self.tools, limits, grader, self.patience, model, prompts)
        return Task(name, problems, prompts, model, int(samples), decoding, grader, recipe, tags, columns, environment)

    def _usable_problems(
        self, name: str, rows: list[Row], prompts: PromptFormat, grader: Grader
    ) -> tuple[list[Problem], int | None]:
        """With the cap. By default that is production's, or 32,768 tokens, within the context; or an endpoint's own."""
        model, asked, usual = self.model, self.decoding.recorded["max_tokens"], self.decoding.production_cap
        context = (model and model.context_length) or 2 * max(
            asked or 0, usual or 0, 0 if asked else DEFAULT_MAX_TOKENS
        )
        screening = Screening(
            prompts, model.tokenizer if model else None, grader, context // 2, "half the model's context"
        )
        problems = list(screening.problems(rows))
        if not model:  # a server does not tell
            problems = [replace(each, reasoning_tags=self.production.reasoning_tags) for each in problems]
        say(f"Questions: {screening.report()}")
        prompts.warn_if_ignored(screening.chats)
        require(problems, f"{name} has no usable question")
        room = context - screening.longest_prompt
        require(
            (asked or 0) <= room,
            f"--max_tokens: the longest prompt of {name} leaves {room} tokens of the model's context of {context}",
        )
        return problems, asked or (min(room, usual or DEFAULT_MAX_TOKENS) if model else usual)

    def _prompts(self, benchmark: str, model: ModelSource | None) -> PromptFormat:
        """Results that are there already keep their prompts, so that they can be added to."""
        prompts, stored = replace(self.prompts, date=self._date(benchmark)), self.stored.get(benchmark)
        if model and not (stored and stored.get("system_prompt") == DEFAULT_SYSTEM_PROMPT):
            prompts = prompts.suited_to(model.tokenizer)
        return replace(prompts, adapts=_ADAPTED_TOOL_CALLS in stored) if stored else prompts

    def _reader(self, benchmark: str) -> TableReader:
        """Reads as the results that are there already were read, so that they can be added to."""
        of_run = self.run_data.reading_version if self.run_data else None
        if benchmark == HELD_OUT and self.run_data:
            version = of_run  # another reading could split the rows elsewhere, and score what was trained on
        elif self.settings.reading_version is not None:
            version = self.settings.reading_version
        elif stored := self.stored.get(benchmark):
            version = stored.get("reading_version", FIRST_READING)
        else:
            # The first reading words a table's questions differently, so its models and results keep it. The later
            # ones differ only in what they misread, so a new benchmark gets the newest.
            beside = (each.get("reading_version", FIRST_READING) for each in self.stored.values())
            version = FIRST_READING if next(beside, of_run) == FIRST_READING else None
        columns = self.production.question_column, self.production.answer_column
        return reader_class(version, "--reading_version")(*columns, self.grader)

    def _date(self, benchmark: str) -> datetime.date:
        stored = self.stored.get(benchmark, {}).get("date")
        return parse_date(self.settings.date or stored or self.production.date, "--date") or datetime.date.today()

    def _scored_by_run(self) -> list[str] | None:
        checkpoint = self.run and newest_sound(self.run, read_metadata)
        states = read_metadata(checkpoint).values() if checkpoint else ()
        # Lightning keeps the data module's state under the name of its class.
        return next((state["held_out"] for state in states if isinstance(state, dict) and "held_out" in state), None)

    def _own_rows(self, entry: str, reader: TableReader, repeats: Repeats) -> Iterable[Row]:
        if entry in GENERATED_DATASETS:
            return repeats.filter(named_rows(entry, "test", None, replace(reader, question=None, answer=None)))
        if entry == HELD_OUT:
            require(self.run_data, f"give --benchmarks: any of {', '.join(BENCHMARKS)}, or a file")
            require(
                self.settings.reading_version in (None, reader.version),
                f"--reading_version: the run's held-out problems are those of its own reading, {reader.version}",
            )
            assert self.run and self.run_data
            of_run, settings = read_settings(self.run), self.settings
            base = self.model or ModelSource(str(settings.base_model or of_run.model.name), settings.trust_remote_code)
            splits, prompts = Splits(self.run_data, self.grader), PromptFormat.of(of_run.production)
            return splits.held_out_rows(repeats, self.run.held_out, prompts, base, self._scored_by_run)
        if notice := left_out_of(entry, "test"):
            say(notice)
        return repeats.filter(own_rows(entry, "test", reader))


def _of_own_fields(problems: Sequence[Problem], decoding: dict[str, Any], is_served: bool) -> dict[str, Any]:
    """For the settings: how logged requests departed from them. Only a server follows a field such as `stop`."""
    usual = vars(Decoding()) | decoding
    names = [name for name in DECODING_FIELDS if name != "max_tokens"]
    found = {
        ROWS_DECODE: any(each.request.get(name, usual[name]) != usual[name] for each in problems for name in names),
        "server_followed": is_served and sorted({name for each in problems for name in only_for_servers(each.request)}),
    }
    return {name: value for name, value in found.items() if value}


def _reasoning_tags(problem: Problem, prompts: PromptFormat, grader: Grader) -> tuple[str, str]:
    """Those that the user gave the grader or asked for in a prompt, or else the model's own."""
    is_asked_for = THINK_TAGS[0] in f"{prompts.system_prompt} {prompts.user_prompt}"
    own = None if is_asked_for else problem.reasoning_tags
    return chosen_tags(grader.for_source(problem.source)) or own or THINK_TAGS


def _reading_settings(grader: Grader) -> dict[str, Any]:
    """A BySource has none itself, so it gives the tags that the graders inside it were given, if they agree."""
    reading = {name: getattr(grader, name) for name in _READING_SETTINGS if hasattr(grader, name)}
    inner = set(filter(None, map(chosen_tags, graders_within(grader))))
    return reading or ({"reasoning_tags": inner.pop()} if len(inner) == 1 else {})


def _name_of(entry: str) -> str:
    if entry in (*BENCHMARKS, *GENERATED_DATASETS, HELD_OUT):
        return entry
    require(is_source(entry), f"--benchmarks: {entry} is no file, and none of {', '.join(BENCHMARKS)}")
    path = Path(entry).expanduser()
    if is_on_hub(entry):
        return entry.replace("/", "--")
    if path.is_dir() or is_glob(entry):
        folder = (path if path.is_dir() else path.parent).resolve().name
        words = re.findall(r"\w+", folder if path.is_dir() else f"{folder} {uncompressed(path).stem}")
        name = "-".join(words)
        return f"{name}-files" if name in ("", *BENCHMARKS, HELD_OUT) else name
    # The whole name keeps gsm8k.jsonl out of the paper's averages, and its own prompts and grader.
    name = path.name if (stem := uncompressed(path).stem) in BENCHMARKS else stem
    require(name not in BENCHMARKS, f"--benchmarks: rename {entry}, which has the name of a benchmark")
    return name


def _described(grader: Grader) -> dict[str, Any]:
    entry = _without_plumbing(without_pickle_files(config_entry(grader)))
    arguments = {key: value for key, value in entry.get("init_args", {}).items() if key != "workers"}
    return {"class": type(grader).__name__} | arguments


def _without_plumbing(value: Any) -> Any:
    """Also of the graders inside another."""
    if not isinstance(value, dict):
        return value
    name = str(value.get("class_path")).removeprefix("crt_lightning.grading.")
    if dropped := _PLUMBING.get(name, ()):
        dropped += tuple(key for key, each in _UNSTATED.get(name, {}).items() if value["init_args"][key] == each)
        return value | {"init_args": {key: each for key, each in value["init_args"].items() if key not in dropped}}
    return {key: _without_plumbing(each) for key, each in value.items()}
