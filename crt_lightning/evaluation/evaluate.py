"""`evaluate`: works out the models and the tasks, and hands them to the evaluator."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

import torch
from lightning import Fabric

from crt_lightning.base.console import quieten_libraries, say
from crt_lightning.base.devices import chosen_accelerator, named_dtype
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import locked_folder
from crt_lightning.base.http import JsonClient, key_from
from crt_lightning.base.ranks import on_every_rank, on_first_rank, world_size
from crt_lightning.collect.pseudo_labels import check_graders, paid_calls
from crt_lightning.core.condition import CONCISE_PROMPT, Condition
from crt_lightning.data.prompts import QUESTION, PromptFormat
from crt_lightning.evaluation.endpoint import EndpointSource, only_model
from crt_lightning.evaluation.evaluator import Evaluator, Score
from crt_lightning.evaluation.free_baselines import free_baselines_of
from crt_lightning.evaluation.local import LocalSource
from crt_lightning.evaluation.origin import (
    adapts_prompts,
    at_levels,
    carried_settings,
    decoding_of,
    lone_subject,
    record_run,
    require_room_for_run,
    run_at,
    run_data,
    subjects_of_run,
    with_trained_questions,
)
from crt_lightning.evaluation.original_answers import OriginalAnswers
from crt_lightning.evaluation.source import ReplySource
from crt_lightning.evaluation.tasks import Task, TaskReader
from crt_lightning.grading import Grader
from crt_lightning.grading.outages import Patience
from crt_lightning.grading.verifier import GraderOrFunction, as_grader
from crt_lightning.models.source import ModelSource
from crt_lightning.results.store import stored_settings
from crt_lightning.run.config import built_from, read_config
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.launch import collective_timeout, require_rank_timeout, seeded, supervising
from crt_lightning.run.rendezvous import LoopbackDDPStrategy
from crt_lightning.sampling import Decoding, Sampler, SamplingSettings
from crt_lightning.settings.decoding import decoding_in_words

_PAPERS_DECODING = {"max_tokens": None, "temperature": 0.6, "top_p": 0.95}
_DECODING_FIELDS = asdict(Decoding()).keys()


@dataclass(frozen=True)
class Evaluation:
    """The folder that holds the responses, and a score for each model on each benchmark. The base's come first."""

    path: Path
    scores: list[Score]

    def __fspath__(self) -> str:
        """So that `report` and `select` take it as it is."""
        return str(self.path)


def evaluate(
    model: str | Path,
    out: str | Path,
    *,
    benchmarks: str | Path | Sequence[Any] = "held_out",
    steps: str | int | Sequence[str | int] = "last",
    data_root: str | Path | None = None,
    limit: int | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    thinking_budget: int | Sequence[int] | None = None,
    thinking_end: str | None = None,
    effort: str | Sequence[str] | None = None,
    free_baselines: bool = False,
    concise_prompt: str = CONCISE_PROMPT,
    url: str | None = None,
    served_name: str | None = None,
    key_env: str = "OPENAI_API_KEY",
    extra_body: dict[str, Any] | None = None,
    concurrency: int = 16,
    timeout: float = 1800.0,
    retries: int = 4,
    as_trained: bool = False,
    seed: int = 0,
    allow_code_execution: bool = False,
    trust_remote_code: bool = False,
    trust_run: bool = False,
    question_column: str | EllipsisType | None = ...,
    answer_column: str | EllipsisType | None = ...,
    columns: str | Sequence[str] | None = None,
    system_prompt: str | EllipsisType | None = ...,
    user_prompt: str | EllipsisType = ...,
    chat_template_kwargs: dict[str, Any] | EllipsisType | None = ...,
    date: str | None = None,
    reading_version: int | None = None,
    grader: GraderOrFunction | EllipsisType = ...,
    sampler: Sampler | EllipsisType = ...,
    devices: int = 1,
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    dtype: Literal["auto", "bfloat16", "float32"] = "auto",
    cache: bool | str = True,
    regrade: bool = False,
    base_model: str | Path | None = None,
    train_files: str | Path | Sequence[str | Path] | None = None,
    val_files: str | Path | Sequence[str | Path] | None = None,
    grader_patience: float = 300.0,
    rank_timeout: float = 10800.0,
    original: str | Path | None = None,
) -> Evaluation:
    """Sample and grade a model on benchmarks. The same call again resumes.

    An argument that is left at `...` is the run's own, or for a model that is no run, the default of training.

    Args:
        model: A Hub id, a model's folder, or a run's folder for its base model and exports. With url, the server's
            name for a model, or a run's folder for its prompts, grader and held-out problems.
        out: The folder for the results.
        benchmarks: Any of gsm8k, math500, sat_math, amc23, aime24, olympiadbench, mbpp, mmlu and arc_challenge, a
            generated dataset, a file, a folder, a glob, a Hub id, or held_out for a run's held-out problems.
        steps: A run's exports: last, all, or step numbers.
        data_root: Read benchmarks from DIR/NAME/SPLIT.jsonl in place of the Hub.
        limit: Use a fixed random subset of this many questions of each.
        samples: Responses to each question. null is 16, 10 for mbpp, or 1 where decoding is greedy.
        max_tokens: The cap on a response. null is 32,768, or all that the context leaves, or a server's own.
        temperature: Divides the logits, and 0 is greedy. null is 0.6.
        top_p: Sample from the likeliest tokens that together have this probability. null is 0.95.
        top_k: Sample from this many of the likeliest tokens. This and the next four are off if null, or a server's own.
        min_p: Sample from the tokens that have at least this share of the likeliest one's probability.
        repetition_penalty: Divides the logits of tokens that are in the prompt or the response already.
        presence_penalty: Is taken off the logits of tokens that are in the response already.
        frequency_penalty: Likewise, once for each time that they are.
        thinking_budget: End the reasoning after this many tokens, and let the model answer. With free_baselines,
            the budgets that those try.
        thinking_end: The text that is forced to end it. null is the closing tag alone.
        effort: Evaluate at these values of reasoning_effort, or at all the levels that crt_effort trained.
        free_baselines: Also evaluate the base model with a concise instruction, no thinking, several thinking
            budgets, and a stop at its first re-check.
        concise_prompt: That instruction. It goes at the end of the last user message.
        url: Ask an OpenAI-compatible chat endpoint, such as http://127.0.0.1:8000/v1, and load no weights.
        served_name: The server's name for the model. null is MODEL, or for a run, the server's only model.
        key_env: The variable that holds any key for it.
        extra_body: Further fields for each request, such as reasoning_effort. A field that is null is left out.
        concurrency: Requests at once.
        timeout: Seconds to wait for a reply.
        retries: Further tries after a request fails.
        as_trained: Use the run's temperature, top-p and cap where these are null. Its promise was judged at those.
            An export that still lies in its run then takes the run's prompts and grader too.
        seed: Sets every sample.
        allow_code_execution: Run the code in the responses, which mbpp needs.
        trust_remote_code: Run the Python that comes with the model, if it needs any.
        trust_run: Run the code, and ask the servers, that the config.yaml of someone else's run names.
        question_column: In your files, if it is not question, problem or prompt. By default the run's.
        answer_column: In your files, if it is not answer, solution or ground_truth. By default the run's.
        columns: Data columns to store with the results, beside those that make small slices and look harmless.
        system_prompt: By default the run's. null sends none. Rows that are chats keep their own.
        user_prompt: By default the run's. Multiple choice and code have their own.
        chat_template_kwargs: Passed to the chat template. By default the run's.
        date: The day that a chat template prints. null is the run's, or else today.
        reading_version: 1 to 3. null is that of the results that are there already, or else the newest.
        grader: For all but multiple choice and code. By default the run's, or MathGrader.
        sampler: Draws the responses. By default the run's, or TorchSampler.
        devices: Each samples a share of the questions.
        accelerator: The kind of device.
        dtype: auto is bfloat16 where the hardware has it.
        cache: Reuse a base model's responses: true, a folder, or false.
        regrade: Accept a grader or a column that has changed, and grade the stored responses again.
        base_model: Where a run's original model is, if it has moved.
        train_files: Where a run's training files are, if they have moved. held_out needs them, or val_files.
        val_files: Likewise its held-out files.
        grader_patience: Seconds to wait for a grader that has stopped working.
        rank_timeout: Seconds that one device's process waits for another's.
        original: For a grader with no gold answers, earlier results that hold the original model's. null draws them
            from a run's base, or else from MODEL itself. So does naming `out` here.
    """
    quieten_libraries()
    counts = {"limit": limit, "samples": samples, "max_tokens": max_tokens}
    for name, count in (counts | {"devices": devices, "concurrency": concurrency}).items():
        require(count is None or (isinstance(count, int) and count >= 1), f"--{name} must be a whole number above 0")
    require(dtype in ("auto", "bfloat16", "float32"), "--dtype must be auto, bfloat16 or float32")
    require_rank_timeout(rank_timeout, "--rank_timeout")
    require(url or not (served_name or extra_body), "--served_name and --extra_body need --url")
    require(not url or (devices == 1 and not thinking_end), "--devices and --thinking_end are the server's to set")
    patience = Patience(grader_patience, "--grader_patience")
    replaced = ["grader"] * (grader is not ...) + ["sampler"] * (sampler is not ... or bool(url))
    run, folder = run_at(model), Path(out).expanduser()
    carried = carried_settings(model, as_trained, trust_run, replaced)
    if origin := run or RunFolder.of_export(str(model)):
        require_room_for_run(folder)
    asked: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    further: dict[str, Any] = {"top_k": top_k, "min_p": min_p, "repetition_penalty": repetition_penalty}
    further |= {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
    asked, further = ({name: value for name, value in each.items() if value is not None} for each in (asked, further))
    of_run = decoding_of(origin) if origin else None
    decoding = _decoding(asked | further, of_run, as_trained, extra_body or {})

    def own(name: str, value: Any) -> Any:
        return carried[name] if value is ... else value

    prompts = PromptFormat(
        own("system_prompt", system_prompt),
        own("user_prompt", user_prompt),
        own("chat_template_kwargs", chat_template_kwargs) or {},
        adapts=adapts_prompts(model, as_trained),
    )
    require(QUESTION in prompts.user_prompt, f"--user_prompt must hold {QUESTION}, where the question goes")
    grader = built_from(carried["grader"], Grader, "grader") if grader is ... else as_grader(grader)
    budgets, shortcut = _budgets(thinking_budget, thinking_end, free_baselines, concise_prompt)
    require(run or not (base_model or train_files or val_files), "only a run has a base model and data that can move")
    wanted = [str(step) for step in ([steps] if isinstance(steps, str | int) else steps)]
    if run and not url:
        subjects = subjects_of_run(run, folder, wanted, trust_remote_code, base_model)
    else:
        require(
            wanted == ["last"], f"--steps needs {'no --url' if url else f'the folder of a run, which {model} is not'}"
        )
        client = JsonClient(url, key_from(key_env), timeout, retries, concurrency) if url else None
        name = served_name or (only_model(client) if client and run else str(model))
        subjects = [lone_subject(name, folder)]
    subjects = [replace(subject, condition=shortcut) for subject in subjects]
    subjects = with_trained_questions(subjects, str(model), bool(url), grader, train_files)
    if effort:
        require(not shortcut, "give --effort or --thinking_budget, and not both")
        require(not free_baselines or subjects[0].is_base, "with --effort, only a run has a base for --free_baselines")
        subjects = at_levels(
            subjects, [effort] if isinstance(effort, str) else effort, folder, str(model) if url else None
        )
    first = None if url else ModelSource(subjects[0].model, trust_remote_code)
    reader = TaskReader(
        prompts=prompts,
        grader=grader,
        columns=(own("question_column", question_column), own("answer_column", answer_column)),
        run=run,
        run_data=run_data(run, train_files, val_files, data_root) if run else None,
        base=first or ModelSource(str(base_model or (run and read_config(run)["model"]["name"])), trust_remote_code),
        stored=stored_settings(folder),
        data_root=Path(data_root).expanduser() if data_root else None,
        limit=limit,
        date=date,
        reading_version=reading_version,
        stored_columns=[columns] if isinstance(columns, str) else columns or (),
    )
    rows = reader.rows(benchmarks, allow_code_execution)

    def work(evaluator: Evaluator, stack: ExitStack) -> Evaluation:
        tasks: list[Task] = []
        on_every_rank(lambda: tasks.extend(reader.task(name, rows[name], first, samples, decoding) for name in rows))
        for _, end in (tags for task in tasks for tags in task.reasoning_tags.values()):
            require(end in (thinking_end or end), f"--thinking_end must hold {end}, which closes the reasoning")
        if first:
            tasks[0].prompts.describe_conventions(first.tokenizer)
        say(tasks[0].measure.worded(_decoding_notice(of_run, decoding)))
        on_first_rank(lambda: evaluator.source.try_out(subjects[0], tasks[0]))
        on_first_rank(lambda: stack.enter_context(locked_folder(folder, "--out")))
        on_first_rank(lambda: evaluator.check(subjects, tasks, regrade))
        check_graders(grader)
        home = Path(original).expanduser() if original else folder
        is_original = home.resolve() == folder.resolve() if original else subjects[0].is_base or not origin
        tasks = [*map(OriginalAnswers(evaluator, home, subjects[0] if is_original else None).added_to, tasks)]
        on_first_rank(lambda: evaluator.check_grading(tasks, folder, regrade))
        scores = [score for subject in subjects for score in evaluator.evaluate(subject, tasks)]
        if origin:
            on_first_rank(lambda: record_run(origin, folder))
        if free_baselines:
            sweep = partial(
                free_baselines_of, subjects[0], evaluator.source, tasks, folder, concise_prompt, budgets, thinking_end
            )
            scores += [score for subject in on_first_rank(sweep) for score in evaluator.evaluate(subject, tasks)]
        if calls := paid_calls(grader):
            made, cached, tokens = (calls[f"judge/{name}"] for name in ("calls", "cached", "tokens"))
            say(f"The judge took {made:,} calls and {tokens:,} tokens. Its cache saved {cached:,} calls.")
        return Evaluation(folder, scores)

    with ExitStack() as stack:
        stack.enter_context(seeded(seed))
        source: ReplySource
        if first is None:
            assert client
            require(world_size() == 1, "an endpoint is evaluated by one process, and this is one of several ranks")
            # A stated 0 or 1 is sent too, since the server's default may be another.
            fields = {name: value for name, value in further.items() if name not in decoding} | (extra_body or {})
            source = EndpointSource(client, subjects[0].model, fields, concurrency, seed)
        else:
            sampler = built_from(carried["sampler"], Sampler, "sampler") if sampler is ... else sampler
            is_plain = decoding["temperature"] and decoding.keys() == _PAPERS_DECODING.keys()
            require(is_plain or sampler.follows_decoding, f"{type(sampler).__name__} knows only temperature and top-p")
            sampler.check(first)
            prompts.warn_of_unused_parts(first.tokenizer)
            device, strategy = _launch(accelerator, devices, rank_timeout)
            waiting = "--rank_timeout", rank_timeout
            stack.enter_context(supervising(strategy, sampler.close, "Lower --sampler.cache_gib", waiting))
            kind = named_dtype(dtype, device)
            source = LocalSource(sampler, kind, device, cache, trust_remote_code, seed)
        stack.enter_context(closing(grader))
        return work(Evaluator(source, patience), stack)


def _budgets(
    given: int | Sequence[int] | None, end: str | None, free_baselines: bool, concise_prompt: str
) -> tuple[list[int], Condition]:
    """Those that the free baselines try, and else the one for the models themselves."""
    budgets = [given] if isinstance(given, int) else list(given or [])
    require(
        all(isinstance(each, int) and each >= 0 for each in budgets), "--thinking_budget takes whole numbers from 0"
    )
    require(concise_prompt.strip(), "--concise_prompt is empty")
    require(free_baselines or len(budgets) < 2, "--thinking_budget takes several only with --free_baselines")
    require(free_baselines or budgets or not end, "--thinking_end needs --thinking_budget or --free_baselines")
    is_for_all = budgets and not free_baselines
    return budgets, Condition(thinking_budget=budgets[0], thinking_end=end) if is_for_all else Condition()


def _decoding(
    given: dict[str, Any], of_run: SamplingSettings | None, as_trained: bool, extra_body: dict[str, Any]
) -> dict[str, Any]:
    """As the results record it. The cap may still be None, and so may what `extra_body` leaves to a server."""
    require(of_run or not as_trained, "--as_trained needs a run's folder, or one of the exports in it")
    defaults = asdict(of_run) if of_run and as_trained else _PAPERS_DECODING
    chosen = defaults | given | {name: value for name, value in extra_body.items() if name in _DECODING_FIELDS}
    stated: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    for name, value in stated.items():
        kind, words = (int, "a whole number") if name in ("max_tokens", "top_k") else (int | float, "a number")
        require(isinstance(value, kind), f"--{name} must be {words}")
    return Decoding(**stated).stated() | dict.fromkeys(chosen.keys() - stated.keys())


def _decoding_notice(of_run: SamplingSettings | None, decoding: dict[str, Any]) -> str:
    used, trained = decoding_in_words(**decoding), of_run and decoding_in_words(**asdict(of_run))
    if trained in (None, used):
        return f"Evaluating at {used}."
    return (
        f"Evaluating at {used}. That differs from the run's {trained}, and accuracy that is kept at one decoding can "
        "be lost at another. --as_trained uses the run's."
    )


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
