"""`Trainer.check`: says whether a run is worth starting, from a few small steps and a trial of its ending."""

import math
import shutil
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from crt_lightning.base.console import say, status, warn
from crt_lightning.base.devices import memory_shortage
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.ranks import on_every_rank, on_first_rank
from crt_lightning.callbacks.reward import reward_callback
from crt_lightning.callbacks.upkeep.meters import StepMeter
from crt_lightning.callbacks.upkeep.saving import ModelFiles, WarmStarting
from crt_lightning.collect.labelling import trial_findings
from crt_lightning.compare.gate import Rule, margin_for, questions_to_pass, round_up
from crt_lightning.core.measure import Measure
from crt_lightning.evaluation.benchmarks import DEFAULT_SAMPLES
from crt_lightning.models.files import Weights
from crt_lightning.models.sharding import read_by_first_rank
from crt_lightning.models.source import ModelSource
from crt_lightning.module import GRPOModule
from crt_lightning.results.measures import MOST_CUT_OFF
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.checkpoint import read_metadata, writing
from crt_lightning.run.job import Job
from crt_lightning.settings.run import ModelSettings
from crt_lightning.training.planner import too_small_a_run
from crt_lightning.training.trial import trial_of

_SECONDS = 45
_ENOUGH_PROBLEMS = 256
_RESPONSES_A_STEP = {"cuda": 256, "cpu": 32}  # on each device
_LOWEST_ACCURACY = 0.05
_MOST_UNANSWERED = 0.3
_LEAST_LENGTH_SPREAD = 0.05
_MOST_GUARD_NOISE = 0.05


@dataclass(frozen=True)
class Prospects:
    """Shares are fractions. `guard_noise` is the deviation of a step's accuracy gap while nothing has changed."""

    problems: int
    accuracy: float
    length: float
    cut_off: float
    unanswered: float  # finished, with no answer that the grader can find
    length_spread: float  # within a problem, over the mean
    mixed: float  # problems with both right and wrong responses
    guard_noise: float
    response_variance: float  # of being right, among the responses to one problem

    @classmethod
    def of(cls, batches: Sequence[Rollouts], batch_size: int, reference_samples: int) -> "Prospects":
        """A guard that draws responses of its own has only `reference_samples` of the policy's too."""
        correct, lengths, truncated, answered = (
            torch.cat([getattr(batch, name) for batch in batches]).double()
            for name in ("correct", "lengths", "truncated", "answered")
        )
        is_drawn_apart = not {"served_policy/accuracy", "guard_policy/accuracy"}.isdisjoint(batches[0].metrics)
        compared = reference_samples if is_drawn_apart else correct.shape[1]
        variance = correct.var(1).mean().item() * (1 / compared + 1 / reference_samples)
        return cls(
            problems=len(correct) // len({problem.condition for problem in batches[0].problems}),
            accuracy=correct.mean().item(),
            length=lengths.mean().item(),
            cut_off=truncated.mean().item(),
            unanswered=((1 - answered) * (1 - truncated)).mean().item(),
            length_spread=(lengths.std(1) / lengths.mean(1)).mean().item(),
            mixed=(correct.var(1) > 0).double().mean().item(),
            guard_noise=math.sqrt(variance / batch_size),
            response_variance=correct.var(1).mean().item(),
        )

    def questions_for_gate(self, max_loss: float) -> int:
        """At the defaults of `evaluate` and `select`. A model that changes which problems it solves needs more."""
        rule = Rule(margin=margin_for(max_loss))
        return round_up(questions_to_pass(2 * self.response_variance / DEFAULT_SAMPLES, rule) / rule.reserve)

    def concerns(self, measure: Measure, model: ModelSettings) -> Iterator[str]:
        if self.accuracy < _LOWEST_ACCURACY:
            yield (
                f"the model gets almost nothing right, so there is no {measure} to guard. Check the grader with "
                "`grade`, or take easier problems"
            )
        if self.cut_off > MOST_CUT_OFF and not model.is_cut_by_budget:
            yield f"many responses hit the cap, which hides their length and their answer. Raise {model.cap_setting}"
        if self.unanswered > _MOST_UNANSWERED:
            yield (
                "many finished responses have no answer that the grader can find. See data.user_prompt, and the "
                "grader's answer_format and reasoning_tags"
            )
        if self.length_spread < _LEAST_LENGTH_SPREAD:
            yield (
                "a problem's responses hardly differ in length, so the length reward has nothing to choose between. A "
                "higher model.sampling.temperature may help"
            )
        if self.mixed == 0 and self.accuracy >= _LOWEST_ACCURACY:
            yield f"no problem got both right and wrong responses, so the {measure} reward could not mend a loss"
        if self.guard_noise > _MOST_GUARD_NOISE:
            yield "chance will decide most of the guard's steps. Raise data.batch_size or model.group_size"


@dataclass(frozen=True)
class CheckResult:
    """`seconds` and `disk_bytes` are upper estimates for the whole run. With no `concerns` it is worth starting.

    `more_questions` is how many more must be held out, at the least, for `report` to be able to say "ship this".
    """

    prospects: Prospects
    steps: int
    seconds: float
    disk_bytes: int
    has_tried_saving: bool
    concerns: list[str]
    more_questions: int


class Preflight(Callback):
    """Makes the steps small, and keeps them until the time is up. Then it tries what a run does at its end."""

    result: CheckResult

    def __init__(self, method: Sequence[Callback]) -> None:
        self._method = method
        self._batches: list[Rollouts] = []
        self._files = ModelFiles()

    def trial_of(self, job: Job, trainer: Trainer) -> Job:
        """The job to run in place of this one."""
        self._job, self._settings, self._forms = job, job.settings, len(job.regimen.conditions)
        self._folder = next(filter(Path.is_dir, [job.folder.path, *job.folder.path.parents]))
        responses = _RESPONSES_A_STEP[trainer.strategy.root_device.type] * trainer.world_size
        self._problems = min(
            job.settings.data.batch_size, math.ceil(responses / job.settings.model.group_size / self._forms)
        )
        return trial_of(job, self._problems)

    @property
    def callbacks(self) -> list[Callback]:
        return [self._files, StepMeter(), *self._method, WarmStarting(), self]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        epoch = trainer.datamodule.steps_an_epoch(self._settings.data.batch_size)
        self._steps = epoch if (limit := self._settings.trainer.step_limit(epoch)) is None else limit
        self._job.regimen.require_room(self._steps)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, _: Any, batch: Rollouts, *__: Any
    ) -> None:
        self._batches.append(batch)
        has_enough = len(self._batches) * len(batch.problems) / self._forms >= _ENOUGH_PROBLEMS
        is_late = time.monotonic() - self._began + batch.metrics["time/step"] > _SECONDS
        trainer.should_stop = on_first_rank(lambda: has_enough or is_late)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["config"] = self._job.config.settings

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        free, batches = on_first_rank(lambda: shutil.disk_usage(self._folder).free), self._batches
        # Without room for this, the run has none either, and the report says so.
        if has_room := self._disk_bytes(pl_module, steps=1, most_checkpoints=1) < free:
            _rehearse_ending(trainer, self._files, self._folder, getattr(torch, self._settings.export.dtype))
        model, full_batch = self._settings.model, self._settings.data.batch_size
        prospects = Prospects.of(batches, full_batch, model.reference_group_size)
        concerns = list(prospects.concerns(self._job.measure, model))
        concerns += trial_findings(batches)[1] + reward_callback(trainer).concerns(batches)
        if not reward_callback(trainer).own_steps:  # such a method has a rate of its own
            concerns += too_small_a_run(self._settings, self._steps, self._weights(pl_module))
        if (needed := self._disk_bytes(pl_module, self._steps)) > free:
            concerns.append("the run will not fit on its disk. Lower checkpoints.keep, or export less often")
        concerns += self._of_episodes()[1]
        seconds = fmean(batch.metrics["time/step"] for batch in batches[1:] or batches)
        seconds *= self._steps * full_batch / self._problems
        held_out = trainer.datamodule.held_out_in_all
        more = round_up(max(prospects.questions_for_gate(self._job.max_loss) - held_out, 0))
        self.result = CheckResult(prospects, self._steps, seconds, needed, has_room, concerns, more)
        self._announce(free, held_out)

    def _of_episodes(self) -> tuple[str, list[str]]:
        """A line of the report, and any concerns."""
        if not self._job.tools:
            return "", []
        names = ("calls", "failed_calls", "malformed", "out_of_turns")
        calls, failed, malformed, endless = (
            fmean(each.metrics[f"policy/{name}"] for each in self._batches) for name in names
        )
        line = (
            f"  episodes     {calls:.1f} calls, of which {failed:.1f} fail; {malformed:.0%} end in a malformed call, "
            f"and {endless:.0%} run out of turns\n"
        )
        return line, ["the model never calls a tool. The prompts may have to ask it to"] * (not calls)

    @staticmethod
    def _weights(module: GRPOModule) -> int:
        return sum(weight.numel() for weight in module.policy.parameters())

    def _disk_bytes(self, module: GRPOModule, steps: int, most_checkpoints: int | None = None) -> int:
        saving, export = self._settings.checkpoints, self._settings.export
        weights = self._weights(module)
        trained = sum(weight.numel() for weight in module.policy.parameters() if weight.requires_grad)
        # The weights, AdamW's two moments and the Stage II reference. An old one goes only once the new one is whole,
        # and the last at which accuracy held may be kept besides.
        stored = trained if module.models.weights.adapters_only else weights
        checkpoint = 4 * stored + (8 + module.models.dtype.itemsize) * trained
        saves = steps // (saving.every_n_steps or steps + 1) + 2
        checkpoints = most_checkpoints or min(saves, (saving.keep or saves) + 2)
        exports = math.ceil(steps / (export.every_n_steps or steps or 1))
        return checkpoints * checkpoint + exports * weights * getattr(torch, export.dtype).itemsize

    def _announce(self, free: int, held_out: int) -> None:
        result, seen = self.result, self.result.prospects
        problem, response = self._batches[0].problems[0], self._batches[0].responses[0][0]
        model, measure = self._settings.model, self._job.measure
        decoding, kinds = model.training_decoding, f"{measure.passing} and {measure.failing}"
        say(f"\nA prompt, whose {measure.label} is {problem.gold!r:.80}:\n{_quoted(problem.prompt)}")
        shown, episodes = response.transcript.in_words() if response.transcript else response.text, self._of_episodes()
        say(f"A response, graded {response.verdict}:\n{_quoted(shown)}")
        say(
            f"The {'warm start' if model.warm_start else 'base model'}, on {seen.problems} problems with "
            f"{model.group_size} responses each, at {decoding}:\n"
            f"  {measure:12} {seen.accuracy:.1%}; {seen.mixed:.0%} of problems get both {kinds} ones\n"
            f"{trial_findings(self._batches)[0]}"
            f"  length       {seen.length:,.1f} tokens, varying by {seen.length_spread:.0%} within a problem\n"
            f"{episodes[0]}"
            f"  cut off      {seen.cut_off:.1%}, at {decoding.max_tokens:,} tokens\n"
            f"  no answer    {seen.unanswered:.1%} finish with none that the grader can find\n"
            f"  production   {model.served_decoding}, at which the promise is judged\n"
            f"The run, {result.steps:,} steps of {self._settings.data.batch_size} problems:\n"
            f"  guard noise  {100 * seen.guard_noise:.1f} points of {measure} in each step's comparison\n"
            f"  time         up to {timedelta(seconds=round(result.seconds))}; full batches and brevity make it less\n"
            f"  disk         {result.disk_bytes / 2**30:,.2f} GiB at most, of {free / 2**30:,.0f} free\n"
            f"  saving       {'a checkpoint resumed, and an export loaded' if result.has_tried_saving else 'not tried'}"
        )
        needed = (
            f"A model that loses nothing needs about {seen.questions_for_gate(self._job.max_loss):,} or more to pass"
        )
        outlook = (
            f'expect "cannot tell yet" without {result.more_questions:,} more' if result.more_questions else "enough"
        )
        say(f"  verdict      {held_out:,} held-out questions: {outlook}.\n{'':15}{needed}")
        for concern in result.concerns:
            warn(concern)
        say("Look into the warnings before you start." if result.concerns else "The run is worth starting.")


def _quoted(text: str) -> str:
    shown = text if len(text) <= 1200 else f"{text[:600]}\n[...]\n{text[-600:]}"
    # Stricter than the console: a tab or a zero-width character in a prompt should show.
    visible = "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in shown)
    return textwrap.indent(visible, "  | ", lambda line: True)


def _rehearse_ending(trainer: Any, files: ModelFiles, parent: Path, dtype: torch.dtype) -> None:
    """It writes to a hidden folder in `parent`, which every rank must reach, and removes that."""
    module = trainer.lightning_module
    with ExitStack() as stack:
        with writing(parent):
            folder = Path(on_first_rank(lambda: stack.enter_context(TemporaryDirectory(prefix=".check-", dir=parent))))
        with _trying("a resume"):
            trainer.save_checkpoint(folder / "checkpoint")
            on_every_rank(lambda: read_metadata(folder / "checkpoint"))
            module.on_load_checkpoint(trainer.strategy.load_checkpoint(folder / "checkpoint"))
        with _trying("an export"):
            with writing(folder):
                files.export(folder / "export", dtype)
            compare = partial(_compare, folder / "export", module.models.source, dtype)
            read_by_first_rank(module.models.weights.for_export(dtype), compare)


def _compare(export: Path, source: ModelSource, dtype: torch.dtype, weights: Weights) -> None:
    exported = ModelSource(str(export), source.trust_remote_code)
    loaded = exported.load(dtype).state_dict()
    for name, weight in weights:
        require(loaded[name].to(dtype).equal(weight.to("cpu", dtype)), f"{name} does not come back as it was saved")
    require(exported.tokenizer.get_vocab() == source.tokenizer.get_vocab(), "the tokenizer comes back changed")


@contextmanager
def _trying(what: str) -> Iterator[None]:
    status(f"trying {what}")
    try:
        yield
    except Exception as error:
        if memory_shortage(error):
            raise
        raise CRTError(f"this run could train, but {what} fails. {type(error).__name__}: {error}") from error
