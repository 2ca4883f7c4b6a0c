"""`evaluate`: works out the models and the tasks, and hands them to the evaluator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Fabric

from crt_lightning.base.console import quieten_libraries, say
from crt_lightning.base.devices import chosen_accelerator, named_dtype
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import locked_folder
from crt_lightning.base.http import JsonClient, key_from
from crt_lightning.base.ranks import on_every_rank, on_first_rank, world_size
from crt_lightning.collect.pseudo_labels import check_graders, paid_calls
from crt_lightning.data.readers.table import Row
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.evaluation.decoding import EvaluationDecoding
from crt_lightning.evaluation.endpoint import EndpointSource
from crt_lightning.evaluation.evaluator import Evaluator, Score
from crt_lightning.evaluation.free_baselines import free_baselines_of
from crt_lightning.evaluation.local import LocalSource
from crt_lightning.evaluation.origin import Origin
from crt_lightning.evaluation.original_answers import OriginalAnswers
from crt_lightning.evaluation.source import ReplySource, Subject
from crt_lightning.evaluation.subjects import subjects_of
from crt_lightning.evaluation.tasks import Task, TaskReader
from crt_lightning.grading import Grader, MathGrader
from crt_lightning.grading.outages import Patience
from crt_lightning.grading.verifier import as_grader
from crt_lightning.models.source import ModelSource
from crt_lightning.results.store import stored_settings
from crt_lightning.run.launch import collective_timeout, seeded, supervising
from crt_lightning.run.parsing import plugin_from
from crt_lightning.run.rendezvous import LoopbackDDPStrategy
from crt_lightning.sampling import Decoding, Sampler, TorchSampler
from crt_lightning.settings.decoding import ROWS_DECODE
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.fields import taking
from crt_lightning.settings.production import Production


@dataclass(frozen=True)
class Evaluation:
    """The folder that holds the responses, and a score for each model on each benchmark. The base's come first."""

    path: Path
    scores: list[Score]

    def __fspath__(self) -> str:
        """So that `report` and `select` take it as it is."""
        return str(self.path)


@taking(EvaluationSettings)
def evaluate(settings: EvaluationSettings) -> Evaluation:
    """Sample and grade a model on benchmarks. The same call again resumes.

    An argument that is left at `...` is production's: that of the run or the export, or else the default of training.
    """
    with opened(settings) as session:
        scores = session.scores()
        if settings.free_baselines:
            scores += session.scores_of(session.free_baselines())
        if calls := paid_calls(session.grader):
            made, cached, tokens = (calls[f"judge/{name}"] for name in ("calls", "cached", "tokens"))
            say(f"The judge took {made:,} calls and {tokens:,} tokens. Its cache saved {cached:,} calls.")
        return Evaluation(settings.folder, scores)


@dataclass
class Session:
    """An evaluation that is ready to sample. `scores` comes first, and gives the `tasks` any pseudo-labels."""

    settings: EvaluationSettings
    origin: Origin
    grader: Grader
    evaluator: Evaluator
    subjects: list[Subject]
    tasks: list[Task]

    @property
    def base(self) -> Subject:
        return self.subjects[0]

    def scores(self) -> list[Score]:
        settings, evaluator, folder = self.settings, self.evaluator, self.settings.folder
        on_first_rank(lambda: evaluator.check(self.subjects, self.tasks, settings.regrade))
        check_graders(self.grader)
        with_labels = Path(settings.original).expanduser() if settings.original else folder
        is_trained = not self.base.is_base and self.origin.is_trained(settings.model)
        is_original = with_labels.resolve() == folder.resolve() if settings.original else not is_trained
        answers = OriginalAnswers(evaluator, with_labels, self.base if is_original else None)
        self.tasks = [*map(answers.added_to, self.tasks)]
        on_first_rank(lambda: evaluator.check_grading(self.tasks, folder, settings.regrade))
        scores = self.scores_of(self.subjects)
        on_first_rank(lambda: self.origin.record_run(folder))
        return scores

    def scores_of(self, subjects: Sequence[Subject]) -> list[Score]:
        return [score for subject in subjects for score in self.evaluator.evaluate(subject, self.tasks)]

    def free_baselines(self) -> list[Subject]:
        settings, source = self.settings, self.evaluator.source
        ways = settings.concise_prompt, settings.budgets, settings.thinking_end, settings.turn_caps
        return on_first_rank(partial(free_baselines_of, self.base, source, self.tasks, settings.folder, *ways))


@contextmanager
def opened(
    settings: EvaluationSettings, rows: Mapping[str, list[Row]] | None = None, described: Production | None = None
) -> Iterator[Session]:
    """A caller that has read the benchmarks' `rows` itself, or knows how production is `described`, gives those."""
    quieten_libraries()
    patience = Patience(settings.grader_patience, "--grader_patience")
    origin = Origin.of(settings.model, settings.production, bool(settings.url))
    origin = replace(origin, production=described) if described else origin
    origin.require_room(settings.folder)
    production, stored = _production(settings, origin), stored_settings(settings.folder)
    client = None
    if settings.url:
        client = JsonClient(
            settings.url, key_from(settings.key_env), settings.timeout, settings.retries, settings.concurrency
        )
    subjects = subjects_of(settings, origin, production.grader, client)
    model = None if client else ModelSource(subjects[0].model, settings.trust_remote_code)
    if not (origin.described_in or described) and (folder := model or _served_folder(settings)):
        production = replace(production, decoding=folder.own_decoding)
    decoding = EvaluationDecoding.of(settings, production, stored)
    reader = TaskReader(settings, production, decoding, origin.run, origin.data(settings), model, stored, patience)
    rows = rows or reader.rows()
    with ExitStack() as stack:
        stack.enter_context(seeded(settings.seed))
        source: ReplySource
        if model:
            reader.prompts.warn_of_unused_parts(model.tokenizer)
            source = _local_source(settings, origin, model, decoding, stack)
        else:
            assert client
            require(world_size() == 1, "an endpoint is evaluated by one process, and this is one of several ranks")
            source = EndpointSource(client, subjects[0].model, settings, decoding)
        stack.enter_context(closing(production.grader))
        tasks: list[Task] = []
        on_every_rank(lambda: tasks.extend(reader.task(name, rows[name]) for name in rows))
        for task in tasks:
            stack.enter_context(closing(task.environment))
        require(tasks[0].has_episodes or not settings.turn_caps, "--turn_cap needs --tools or --environment_factory")
        if model:
            tasks[0].prompts.describe_conventions(model.tokenizer)
        if origin.described_in and not origin.run:
            say(f"The prompts, the decoding and the grader are those of {origin.described_in}, unless you gave others.")
        elif not origin.described_in and settings.system_prompt is ... and settings.user_prompt is ...:
            say("The model does not say how it is called, so it gets the default prompts. --production can name a run.")
        say(decoding.notice(tasks[0].measure, any(ROWS_DECODE in task.recipe for task in tasks)))
        on_first_rank(lambda: source.try_out(subjects[0], tasks[0]))
        on_first_rank(lambda: stack.enter_context(locked_folder(settings.folder, "--out")))
        evaluator = Evaluator(source, patience, production.max_loss, decoding.production_cap)
        yield Session(settings, origin, production.grader, evaluator, subjects, tasks)


def _production(settings: EvaluationSettings, origin: Origin) -> Production:
    """With the user's departures, and with its grader built."""
    production = origin.asked_as(settings)
    if settings.grader is not ...:
        grader = as_grader(settings.grader)
    else:
        entry = origin.grader_entry(settings.trust_run)
        grader = plugin_from(entry, Grader, "grader") if entry else MathGrader()
    tools = ToolSet.of(production.tools, production.environment_factory)
    return replace(production, grader=tools.grader_in_place_of(grader))


def _served_folder(settings: EvaluationSettings) -> ModelSource | None:
    """MODEL may name the folder that the server loaded. Of any other served model, only the server knows."""
    is_model = (Path(settings.model).expanduser() / "config.json").is_file()
    return ModelSource(str(settings.model), settings.trust_remote_code) if is_model else None


def _local_source(
    settings: EvaluationSettings, origin: Origin, model: ModelSource, decoding: EvaluationDecoding, stack: ExitStack
) -> LocalSource:
    if (sampler := settings.sampler) is ...:
        entry = origin.sampler_entry(settings.trust_run)
        sampler = plugin_from(entry, Sampler, "sampler") if entry else TorchSampler()
    sampler.require_decoding(Decoding(**decoding.recorded | {"max_tokens": 1}))
    sampler.check(model)
    device, strategy = _launch(settings.accelerator, settings.devices, settings.rank_timeout)
    waiting = "--rank_timeout", settings.rank_timeout
    stack.enter_context(supervising(strategy, sampler.close, "Lower --sampler.cache_gib", waiting))
    dtype = named_dtype(settings.dtype, device)
    return LocalSource(sampler, dtype, device, settings.cache, settings.trust_remote_code, settings.seed)


def _launch(accelerator: str, devices: int, rank_timeout: float) -> tuple[torch.device, Any]:
    """This rank's device, and the strategy that started the other ranks."""
    if torch.distributed.is_initialized():  # a script has trained already, and its ranks share this work too
        require(devices in (1, world_size()), f"devices: this process is one of {world_size()}, and cannot start more")
        if world_size() > 1:
            is_on_gpu = chosen_accelerator(accelerator) == "cuda" and "nccl" in torch.distributed.get_backend()
            return torch.device("cuda", torch.cuda.current_device()) if is_on_gpu else torch.device("cpu"), None
    try:
        strategy: Any = LoopbackDDPStrategy(timeout=collective_timeout(rank_timeout)) if devices > 1 else "auto"
        fabric = Fabric(accelerator=chosen_accelerator(accelerator), strategy=strategy, devices=devices)
    except (ValueError, RuntimeError) as error:
        raise CRTError(f"--devices: {error}") from error
    fabric.launch()
    return fabric.device, fabric.strategy
