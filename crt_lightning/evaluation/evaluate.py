"""`evaluate`: works out the models and the tasks, and hands them to the evaluator."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

import torch
import yaml
from lightning import Fabric
from lightning.fabric.strategies import DDPStrategy

from crt_lightning.base.arguments import config_entry
from crt_lightning.base.console import quieten_libraries, say
from crt_lightning.base.devices import chosen_accelerator, named_dtype
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import locked_folder, write_text
from crt_lightning.base.ranks import on_every_rank, on_first_rank, world_size
from crt_lightning.data.prompts import DEFAULT_SYSTEM_PROMPT, DEFAULT_USER_PROMPT, QUESTION, PromptFormat
from crt_lightning.evaluation.evaluator import Evaluator, Score, Subject
from crt_lightning.evaluation.measures import decoding_in_words
from crt_lightning.evaluation.store import BASE, TIMELINE, ModelFolder, stored_settings
from crt_lightning.evaluation.tasks import Task, TaskReader
from crt_lightning.grading import Grader, MathGrader
from crt_lightning.grading.outages import Patience
from crt_lightning.grading.verifier import GraderOrFunction, as_grader
from crt_lightning.models.source import ModelSource
from crt_lightning.run.checkpoint import newest_sound, original_model, read_metadata
from crt_lightning.run.config import built_from, read_config
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.launch import collective_timeout, require_rank_timeout, seeded, supervising
from crt_lightning.sampling import Sampler, SamplingSettings, ServingSettings, TorchSampler

_PAPER_TEMPERATURE, _PAPER_TOP_P = 0.6, 0.95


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
    as_trained: bool = False,
    seed: int = 0,
    allow_code_execution: bool = False,
    trust_remote_code: bool = False,
    question_column: str | EllipsisType | None = ...,
    answer_column: str | EllipsisType | None = ...,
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
) -> Evaluation:
    """Sample and grade a model on benchmarks. The same call again resumes.

    An argument that is left at `...` is the run's own, or for a model that is no run, the default of training.

    Args:
        model: A Hub id, a model's folder, or a run's folder for its base model and exports.
        out: The folder for the results.
        benchmarks: Any of gsm8k, math500, sat_math, amc23, aime24, olympiadbench, mbpp, mmlu and arc_challenge, a
            generated dataset, a file, a folder, a glob, a Hub id, or held_out for a run's held-out problems.
        steps: A run's exports: last, all, or step numbers.
        data_root: Read benchmarks from DIR/NAME/SPLIT.jsonl in place of the Hub.
        limit: Use a fixed random subset of this many questions of each.
        samples: Responses to each question. null is 16, or 10 for mbpp.
        max_tokens: The cap on a response. null is 32,768, or all that the context leaves.
        temperature: Divides the logits. null is 0.6.
        top_p: Sample from the likeliest tokens that together have this probability. null is 0.95.
        as_trained: Use the run's temperature, top-p and cap where these are null. Its promise was judged at those.
            An export that still lies in its run then takes the run's prompts and grader too.
        seed: Sets every sample.
        allow_code_execution: Run the code in the responses, which mbpp needs.
        trust_remote_code: Run the Python that comes with the model, if it needs any.
        question_column: In your files, if it is not question, problem or prompt. By default the run's.
        answer_column: In your files, if it is not answer, solution or ground_truth. By default the run's.
        system_prompt: By default the run's. null sends none. Rows that are chats keep their own.
        user_prompt: By default the run's. Multiple choice and code have their own.
        chat_template_kwargs: Passed to the chat template. By default the run's.
        date: The day that a chat template prints. null is the run's, or else today.
        reading_version: 1 or 2. null is that of the results that are there already, the run's, or 2.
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
    """
    quieten_libraries()
    for name, count in {"limit": limit, "samples": samples, "max_tokens": max_tokens, "devices": devices}.items():
        require(count is None or (isinstance(count, int) and count >= 1), f"--{name} must be a whole number above 0")
    require(temperature is None or temperature > 0, "--temperature must be above 0")
    require(top_p is None or 0 < top_p <= 1, "--top_p must be above 0 and at most 1")
    require(dtype in ("auto", "bfloat16", "float32"), "--dtype must be auto, bfloat16 or float32")
    require_rank_timeout(rank_timeout, "--rank_timeout")
    patience = Patience(grader_patience, "--grader_patience")
    run, folder, carried = run_at(model), Path(out).expanduser(), carried_settings(model, as_trained)
    of_run = _decoding_of(run or RunFolder.of_export(str(model)))
    decoding = _decoding(of_run, as_trained, max_tokens, temperature, top_p)

    def own(name: str, value: Any) -> Any:
        return carried[name] if value is ... else value

    prompts = PromptFormat(
        own("system_prompt", system_prompt),
        own("user_prompt", user_prompt),
        own("chat_template_kwargs", chat_template_kwargs) or {},
    )
    require(QUESTION in prompts.user_prompt, f"--user_prompt must hold {QUESTION}, where the question goes")
    grader = built_from(carried["grader"], Grader, "grader") if grader is ... else as_grader(grader)
    sampler = built_from(carried["sampler"], Sampler, "sampler") if sampler is ... else sampler
    require(run or not (base_model or train_files or val_files), "only a run has a base model and data that can move")
    subjects = _subjects(str(model), run, folder, steps, trust_remote_code, base_model)
    reader = TaskReader(
        prompts=prompts,
        grader=grader,
        columns=(own("question_column", question_column), own("answer_column", answer_column)),
        run=run,
        run_data=_run_data(run, train_files, val_files, data_root) if run else None,
        base=subjects[0].source,
        stored=stored_settings(folder),
        data_root=Path(data_root).expanduser() if data_root else None,
        limit=limit,
        date=date,
        reading_version=reading_version,
    )
    rows, first = reader.rows(benchmarks, allow_code_execution), subjects[0].source
    sampler.check(first)
    prompts.warn_of_unused_parts(first.tokenizer)
    with ExitStack() as stack:
        stack.enter_context(seeded(seed))
        device, strategy = _launch(accelerator, devices, rank_timeout)
        timeout = "--rank_timeout", rank_timeout
        stack.enter_context(supervising(strategy, sampler.close, "Lower --sampler.cache_gib", timeout))
        stack.enter_context(closing(grader))
        provenance = {"seed": seed, "sampler": type(sampler).__name__}
        evaluator = Evaluator(sampler, named_dtype(dtype, device), device, cache, provenance, patience)
        tasks: list[Task] = []
        task = partial(reader.task, model=first, samples=samples, decoding=decoding)
        on_every_rank(lambda: tasks.extend(task(name, rows[name]) for name in rows))
        say(_decoding_notice(of_run, *decoding[1:]))
        on_first_rank(lambda: stack.enter_context(locked_folder(folder, "--out")))
        on_first_rank(lambda: evaluator.check(subjects, tasks, folder, regrade))
        scores = [score for subject in subjects for score in evaluator.evaluate(subject, tasks)]
        if run and run.metrics.exists():
            on_first_rank(lambda: write_text(folder / TIMELINE, run.metrics.read_text(encoding="utf-8")))
    return Evaluation(folder, scores)


def run_at(model: str | Path) -> RunFolder | None:
    run = RunFolder(Path(model).expanduser())
    return run if run.config.is_file() and not (run.path / "config.json").exists() else None


def carried_settings(model: str | Path, as_trained: bool) -> dict[str, Any]:
    """What each `...` among the arguments of `evaluate` stands for, as a config would give it."""
    defaults: dict[str, dict[str, Any]] = {
        "model": {"sampler": config_entry(TorchSampler()), "grader": config_entry(MathGrader())},
        "data": {"system_prompt": DEFAULT_SYSTEM_PROMPT, "user_prompt": DEFAULT_USER_PROMPT}
        | dict.fromkeys(("chat_template_kwargs", "question_column", "answer_column")),
    }
    run = run_at(model) or (RunFolder.of_export(str(model)) if as_trained else None)
    config = read_config(run) if run else defaults
    return {key: config[group][key] for group in defaults for key in defaults[group]}


def _run_data(run: RunFolder, train_files: Any, val_files: Any, data_root: str | Path | None) -> dict[str, Any]:
    """The run's data settings, with its files where they now are."""
    data = read_config(run)["data"]
    for key, files in {"train_files": train_files, "val_files": val_files}.items():
        require(data[key] or not files, f"--{key}: the run had none. Give other problems as --benchmarks")
        data[key] = files or data[key]
    if data["val_files"] and data["train_files"]:  # the training files are then not read, and need not be there
        data["train_files"] = data["val_files"]
    return data | ({"root": str(data_root)} if data_root and data["root"] and not Path(data["root"]).exists() else {})


def _decoding_of(run: RunFolder | None) -> SamplingSettings | None:
    """The one at which the run scored its held-out problems."""
    if run is None:
        return None
    model = read_config(run)["model"]
    return ServingSettings(**model.get("serving", {})).applied_to(SamplingSettings(**model["sampling"]))


def _decoding(
    of_run: SamplingSettings | None,
    as_trained: bool,
    max_tokens: int | None,
    temperature: float | None,
    top_p: float | None,
) -> tuple[int | None, float, float]:
    if not as_trained:
        return max_tokens, temperature or _PAPER_TEMPERATURE, top_p or _PAPER_TOP_P
    if of_run is None:
        raise CRTError("--as_trained needs a run's folder, or one of the exports in it")
    return max_tokens or of_run.max_tokens, temperature or of_run.temperature, top_p or of_run.top_p


def _decoding_notice(of_run: SamplingSettings | None, temperature: float, top_p: float) -> str:
    notice = f"Sampling at {decoding_in_words(temperature, top_p)}."
    if of_run is None or (of_run.temperature, of_run.top_p) == (temperature, top_p):
        return notice
    return (
        f"{notice} That differs from the run's {decoding_in_words(of_run.temperature, of_run.top_p)}, and accuracy "
        "that is kept at one decoding can be lost at another. --as_trained uses the run's."
    )


def _launch(accelerator: str, devices: int, rank_timeout: float) -> tuple[torch.device, Any]:
    """This rank's device, and the strategy that started the other ranks."""
    if torch.distributed.is_initialized():  # a script has trained already, and its ranks share this work too
        require(devices in (1, world_size()), f"devices: this process is one of {world_size()}, and cannot start more")
        if world_size() > 1:
            is_on_gpu = chosen_accelerator(accelerator) == "cuda" and "nccl" in torch.distributed.get_backend()
            return torch.device("cuda", torch.cuda.current_device()) if is_on_gpu else torch.device("cpu"), None
    try:
        strategy: Any = DDPStrategy(timeout=collective_timeout(rank_timeout)) if devices > 1 else "auto"
        fabric = Fabric(accelerator=chosen_accelerator(accelerator), strategy=strategy, devices=devices)
    except (ValueError, RuntimeError) as error:
        raise CRTError(f"--devices: {error}") from error
    fabric.launch()
    return fabric.device, fabric.strategy


def _subjects(
    model: str,
    run: RunFolder | None,
    out: Path,
    steps: str | int | Sequence[str | int],
    trust_remote_code: bool,
    base_model: str | Path | None,
) -> list[Subject]:
    wanted = [str(step) for step in ([steps] if isinstance(steps, str | int) else steps)]
    source = partial(ModelSource, trust_remote_code=trust_remote_code)
    other_layout = out / ("model.json" if run else BASE)
    require(not other_layout.exists(), f"{out} holds another model's results. Name another --out")
    if run is None:
        require(wanted == ["last"], f"--steps needs a run's folder, and {model} holds no config.yaml")
        return [Subject(source(model), ModelFolder(out), _short(model))]
    exports = run.saved("exports")
    require(exports, f"{run.path} has no exports yet. `crt-lightning export` makes a model's folder of a checkpoint")
    known = {"last": list(exports)[-1:], "all": list(exports)} | {str(step): [step] for step in exports}
    for step in wanted:
        require(step in known, f"--steps: there is no export {step}. Choose from {', '.join(known)}")
    base, name = str(base_model or read_config(run)["model"]["name"]), run.path.resolve().name
    is_gone = Path(base).is_absolute() and not Path(base).exists()
    require(not is_gone, f"the run's original model is not in {base}. --base_model says where it is")
    has_moved = base != yaml.safe_load(run.config.read_bytes())["model"]["name"]
    if has_moved and (checkpoint := newest_sound(run, read_metadata)):
        original_model(source(base), read_metadata(checkpoint))
    return [Subject(source(base), ModelFolder(out / BASE), _short(base), is_base=True)] + [
        Subject(source(str(exports[step].resolve())), ModelFolder(out / f"step-{step}"), name, step)
        for step in sorted({step for choice in wanted for step in known[choice]})
    ]


def _short(model: str) -> str:
    return Path(model).resolve().name
