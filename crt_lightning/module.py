"""The LightningModule: it shards the policy, updates it by the GRPO loss, and saves it.

The collector samples and grades each batch, and callbacks decide what is rewarded. The loss's terms are in
grpo/loss.py, and grpo/update.py adds them up.
"""

import gc
import math
import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from crt_lightning.base.arguments import Remembered
from crt_lightning.base.console import say, warn
from crt_lightning.base.devices import gpu_bytes_in_use, named_dtype, prepare_device
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import atomic_folder
from crt_lightning.base.ranks import on_every_rank, on_first_rank, require_every_rank
from crt_lightning.collect.collector import PLAIN, Load, RunCollector, StepPlan, timed
from crt_lightning.collect.drawing import Collector
from crt_lightning.collect.pseudo_labels import check_graders, paid_calls
from crt_lightning.collect.reference import FrozenReference
from crt_lightning.core.problem import Problem
from crt_lightning.grading import MathGrader
from crt_lightning.grading.by_source import comparing_graders, measure_of
from crt_lightning.grading.outages import Patience
from crt_lightning.grading.verifier import GraderOrFunction, as_grader
from crt_lightning.grpo import LossSettings
from crt_lightning.grpo.optimizer import OptimizerSettings, adamw, adamw_arguments, learning_rate
from crt_lightning.grpo.update import MiniBatch, Objective, UpdateSettings
from crt_lightning.models.architecture import untied_state
from crt_lightning.models.files import Weights
from crt_lightning.models.lora import LoraSettings
from crt_lightning.models.sharding import kept_by_first_rank, read_by_first_rank, whole
from crt_lightning.models.source import ModelSource
from crt_lightning.models.weights import Placement, PolicyWeights, Snapshot
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.warm_start import WarmStart
from crt_lightning.sampling import Sampler, SamplingSettings, ServingSettings, TorchSampler, VLLMSampler
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.memory_budget import Training, plan_memory
from crt_lightning.sampling.vllm.server import ServerPool

__all__ = ["GRPOModule", "LoraSettings", "OptimizerSettings", "UpdateSettings"]

# From Python a Path will do. The command line reads the annotations.
if TYPE_CHECKING:
    Location = str | os.PathLike[str]
else:
    Location = str


class GRPOModule(Remembered, LightningModule):
    """Trains a chat model by GRPO on the rewards that a callback sets.

    Args:
        name: The model: a Hub id or a folder. It is also the reference, and the base of every comparison.
        group_size: Responses that the policy gives to each problem.
        reference_samples: Responses that the reference gives to each problem. Under 1 it is a share of the
            group size, and null is all of it.
        budget: Cut responses off at this many tokens in training. Held-out ones keep sampling.max_tokens.
        val_samples: Responses to each held-out problem.
        compute_dtype: auto is bfloat16 where the hardware has it. What is trained is always float32.
        reference_cache: Keep the Stage I reference's responses for later runs: true for the user's cache folder,
            another folder's path, or false.
        sampler: Draws the responses: TorchSampler, which is the default, VLLMSampler, LocalVLLMServers or VLLMServer.
        reference_sampler: Draws the reference's responses. With null the two models take turns in one sampler.
        grader: Judges the responses: MathGrader, which is the default, ChoiceGrader, ExactGrader, CodeGrader,
            Verifier or BySource; or with no gold answers, ReferenceVote or PairwiseJudge. From Python, a function that
            scores one will do.
        trust_remote_code: Run the Python that comes with the model, if it needs any.
        warm_start: Begin with the weights of this checkpoint, run or export. The named model stays the reference.
        grader_patience: Seconds to wait for a grader that has stopped working. The run then saves and stops.
        staleness: With 1, each step is sampled during the update of the step before.
        reference_steps: Draw the reference's responses for this many steps in one batch. That is faster when it
            gives few, and changes them only by rounding.
    """

    def __init__(
        self,
        name: Location,
        group_size: int = 16,
        reference_samples: int | float | None = None,
        budget: int | None = None,
        val_samples: int = 4,
        reference_cache: bool | str = True,
        compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto",
        sampling: SamplingSettings = SamplingSettings(),
        loss: LossSettings = LossSettings(),
        optimizer: OptimizerSettings = OptimizerSettings(),
        update: UpdateSettings = UpdateSettings(),
        lora: LoraSettings = LoraSettings(),
        sampler: Sampler | None = None,
        reference_sampler: Sampler | None = None,
        grader: GraderOrFunction | None = None,
        trust_remote_code: bool = False,
        warm_start: Location | None = None,
        serving: ServingSettings = ServingSettings(),
        grader_patience: float = 300.0,
        staleness: int = 0,
        reference_steps: int = 1,
    ) -> None:
        super().__init__()
        self._remember_all(locals())
        require(group_size >= 2, "model.group_size must be at least 2: GRPO learns by comparing a problem's responses")
        drawn = group_size if reference_samples is None else reference_samples
        require(
            0 < drawn < 1 or (drawn >= 1 and drawn % 1 == 0), "model.reference_samples must be at least 1, or a share"
        )
        require(budget is None or budget >= 1, "model.budget must be at least 1, or null")
        require(val_samples >= 1, "model.val_samples must be at least 1")
        require(
            sampling.top_p == 1 or not loss.importance_cap,
            "with model.sampling.top_p under 1 the sampler's and the trainer's probabilities cannot be compared: "
            "set model.loss.importance_cap to null",
        )
        require(reference_steps >= 1, "model.reference_steps must be at least 1")
        require(staleness in (0, 1), "model.staleness must be 0 or 1")
        require(
            loss.importance_cap or not staleness, "model.staleness needs model.loss.importance_cap to correct for it"
        )
        servers = [
            place for each in (sampler, reference_sampler) if isinstance(each, ServerPool) for place in each.places
        ]
        require(
            len(set(servers)) == len(servers),
            "a server or its device is named twice. For the policy and the reference to take turns, leave "
            "model.reference_sampler null",
        )
        require(
            not isinstance(reference_sampler, VLLMSampler),
            "model.reference_sampler: to sample the reference with vLLM, make it model.sampler and leave this null",
        )
        if drawn == 1 and isinstance(drawn, float):
            warn("model.reference_samples 1.0 draws one response, not a whole group. For a whole group, give null")
        self.automatic_optimization = False
        self._optimizer: torch.optim.Optimizer | None = None
        self.grader_patience, self._patience = grader_patience, Patience(grader_patience)
        self.is_consistent = True  # false while a step or a switch is half applied, and must not be saved
        self.source = ModelSource(os.fspath(name), trust_remote_code)
        self.warm_start = WarmStart(os.fspath(warm_start), self.source) if warm_start else None
        self.sampling, self.serving, self.held_out_sampling = sampling, serving, serving.applied_to(sampling)
        self.training_sampling = replace(sampling, max_tokens=min(sampling.max_tokens, budget or sampling.max_tokens))
        self.sampler = sampler or TorchSampler()
        self.reference_sampler = reference_sampler
        self._samplers = [*filter(None, [reference_sampler]), self.sampler]
        self.grader = MathGrader() if grader is None else as_grader(grader)
        self._remember(sampler=self.sampler, grader=self.grader)
        self.measure = measure_of(self.grader)
        self.group_size, self.val_samples = group_size, val_samples
        self.reference_samples = max(int(drawn * group_size if drawn < 1 else drawn), 1)
        self.variants, self.staleness, self.reference_steps = PLAIN, staleness, reference_steps
        self.optimizer_settings, self.reference_cache = optimizer, reference_cache
        self._dtype_name, self._loss, self._update, self._lora = compute_dtype, loss, update, lora

    @property
    def reference_step(self) -> int:
        """The step whose result is the frozen reference: 0 for the original model."""
        return self._reference.step

    @property
    def is_in_cold_start(self) -> bool:
        """Whether the coming step belongs to it."""
        return self.global_step < self.variants.cold_start_steps

    def roll_out(self, problems: Sequence[Problem]) -> Rollouts:
        """Sample the current policy on held-out problems, with the same random numbers each time."""
        return self._held_out_batch(problems)

    def roll_out_original(self, problems: Sequence[Problem]) -> Rollouts:
        """As `roll_out` did before training. It is for a new grader, which finds its own standards."""
        self._collector.held_out_standards.clear()
        if self.sampler.holds_adapters:
            return self._held_out_batch(problems, partial(self.sampler.load_adapter, None))
        original = untied_state(self.source.load(self.compute_dtype)).items()
        return self._held_out_batch(problems, partial(self.sampler.load_weights, original))

    def freeze_reference(self) -> None:
        """Make the current policy the frozen reference."""
        self._set_reference(self.weights.snapshot(), self.global_step)

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the current policy and its tokenizer for `from_pretrained`, in place of whatever `folder` holds."""
        require_every_rank()

        def write(weights: Weights) -> None:
            with atomic_folder(folder) as partial:
                self.source.save(partial, weights, dtype)

        read_by_first_rank(self.weights.for_export(dtype), write)

    def require_origin(self, fingerprint: str) -> None:
        require(
            fingerprint == self.weights.fingerprint,
            f"cannot resume: the original model has changed since the run began, or {self.source.name} is not it",
        )

    def check_samplers(self) -> None:
        for sampler in self._samplers:
            sampler.check(self.source)

    def configure_callbacks(self) -> list[Callback]:
        """This is the first hook that any trainer calls, so the wrong one is turned away before data is read."""
        require(
            isinstance(self.trainer.strategy, ModelParallelStrategy),
            "GRPOModule needs this package's Trainer, which extends Lightning's with FSDP, the method and the run's "
            "folder: from crt_lightning import Trainer",
        )
        return []

    def configure_model(self) -> None:
        device, mesh = self.trainer.strategy.root_device, cast(DeviceMesh, self.device_mesh)["data_parallel"]
        dtype = self.compute_dtype = named_dtype(self._dtype_name, device)
        prepare_device(device)
        require(
            not self.staleness
            or self.sampler.is_remote
            or (device.type == "cpu" and isinstance(self.sampler, TorchSampler)),
            "model.staleness needs a sampler that can work during the update: make model.sampler "
            "LocalVLLMServers or VLLMServer",
        )
        check_graders(self.grader)
        longest = getattr(cast(Any, self.trainer).datamodule, "longest_prompt", 0) + self.sampling.max_tokens
        self._release_model()
        training = Training(self._update, self._lora, self._loss.kl_weight > 0, bool(self.warm_start))
        plan = plan_memory(self.source, dtype, device, self._samplers, longest, training, awake=self.reference_sampler)
        self._token_budget, self._peak_bytes = plan.token_budget, 0
        place = Placement(mesh, device, dtype, shares_base=any(each.shares_base for each in self._samplers))
        self.weights = PolicyWeights.load(self.source, place, self._lora, replaces_base=bool(self.warm_start))
        self.policy = self.weights.model.train()
        on_first_rank(self.source.prepare_to_save)
        if plan.activation_checkpointing:
            self.policy.gradient_checkpointing_enable({"use_reentrant": False})
        if self.warm_start:
            on_every_rank(partial(self.warm_start.require_same_origin, self.weights))
        self._kl_model = self.weights.frozen_copy() if self._loss.kl_weight else None
        kl_model = self._kl_model.model if self._kl_model else None
        self._objective = Objective(self.policy, kl_model, self._loss, self.sampling.temperature)
        adapter = self.weights.adapter() if self.weights.adapters_only else None
        for sampler in self._samplers:
            sampler.offered_adapter = adapter
            sampler.offered_base = self.weights.whole_base if sampler.shares_base else None
            sampler.start(self.source, dtype, device)
        sampler = self.reference_sampler or self.sampler
        cache = SampleCache.for_setting(
            self.reference_cache, self.source, (self.weights.fingerprint, dtype), sampler, device
        )
        original = self.weights.snapshot(with_frozen=self.warm_start is not None)
        votes = bool(comparing_graders(self.grader))
        self._reference = FrozenReference(self.weights, original, sampler, sampler is self.sampler, cache, votes)
        collector = Collector(self.sampler, self.source.tokenizer, self.grader, self._patience)
        self._collector = RunCollector(collector, self.weights, self._reference, self._plans_around)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        require(
            self.optimizer_settings.schedule == "constant" or math.isfinite(self._last_step),
            "model.optimizer.schedule needs to know the run's length: give trainer.max_steps or trainer.max_epochs",
        )
        self.variants.require_room(self._last_step)
        self._optimizer = adamw(self.policy.parameters(), self.optimizer_settings)
        return self._optimizer

    def on_train_start(self) -> None:
        # The callbacks' hooks come before this one, so the score from before training is the original model's.
        if self.warm_start and self.global_step == 0:
            on_every_rank(partial(self.warm_start.load_into, self.weights, self._lora))
            say(f"The policy starts from {self.warm_start.path}. The reference is {self.source.name}")

    def transfer_batch_to_device(self, batch: list[Problem], device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def on_after_batch_transfer(self, batch: list[Problem], dataloader_idx: int) -> Rollouts:
        if not self.trainer.training:
            return self.roll_out(self.variants.render(batch, self.variants.default))
        self._step_began = time.perf_counter()
        return self._collector.training_batch(self._plan(self.global_step + 1, batch))

    def training_step(self, batch: Rollouts, batch_idx: int) -> None:
        if batch.rewards is None or batch.advantages is None:
            raise CRTError("no callback set this step's rewards: add a RewardCallback to trainer.callbacks")
        # The ranks must plan the same update, even if a callback's rewards are random.
        advantages = cast(Tensor, on_first_rank(lambda: batch.advantages)).float()
        if batch.problems[0].has_no_majority:  # so were all the step's others, and brevity must not go unopposed
            advantages = batch.advantages = torch.zeros_like(advantages)
        if rehearsed := batch.rehearsed:
            rehearsed.advantages = on_first_rank(lambda: rehearsed.advantages)
        in_sampling = gpu_bytes_in_use() if self.device.type == "cuda" else 0
        batch.metrics["train/lr"] = self._apply_optimizer_settings()
        with self._sampler_during_update(), timed(batch.metrics, "time/update"):
            groups = self._update.mini_batch_size and self._update.mini_batch_size * len(self.variants.names)
            *earlier, last = self._objective.plan(batch, advantages, groups, self._token_budget)
            # Lightning counts a step whenever its wrapper steps, and a step here is a batch of problems.
            counted = cast(LightningOptimizer, self.optimizers())
            updates = [self._optimise(mini_batch, counted.optimizer) for mini_batch in earlier]
            updates.append(self._optimise(last, counted))
            self.is_consistent = True
        batch.metrics |= {f"train/{name}": fmean(update[name] for update in updates) for name in updates[0]}
        batch.metrics["train/reward"] = batch.rewards.double().mean().item()
        batch.metrics["train/no_signal"] = (advantages == 0).all(1).double().mean().item()
        if self.device.type == "cuda":
            self._peak_bytes = max(self._peak_bytes, *on_every_rank(lambda: max(in_sampling, gpu_bytes_in_use())))
            batch.metrics["memory/peak_gib"] = self._peak_bytes / 2**30
        batch.metrics["time/step"] = time.perf_counter() - self._step_began
        batch.metrics |= paid_calls(self.grader)
        # For callbacks that monitor a metric, such as EarlyStopping.
        figures = {name: float(value) for name, value in batch.metrics.items()}
        self.log_dict(self.measure.keyed(figures), logger=False, batch_size=1)

    def validation_step(self, batch: Rollouts, batch_idx: int) -> None:
        self.log_dict(self.measure.keyed(batch.metrics), logger=False, batch_size=1, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The Stage I reference is the model that the run began with, so its fingerprint is enough.
        snapshot = self._reference.snapshot if self._reference.step else {}
        checkpoint["reference_weights"] = kept_by_first_rank((name, whole(part)) for name, part in snapshot.items())
        checkpoint["reference_step"], checkpoint["fingerprint"] = self._reference.step, self.weights.fingerprint
        checkpoint["adapters_only"] = self.weights.adapters_only
        if standards := self._collector.held_out_standards:
            checkpoint["held_out_standards"] = standards
        if drawn := self._collector.drawn_ahead(self.global_step + 1):
            checkpoint["drawn_ahead"] = drawn
        # A step that has failed may have read it too.
        checkpoint["reference_was_read_in"] = min(self._collector.reference_was_read_in, self.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._patience.has_worked = True
        self._collector.held_out_standards.update(checkpoint.get("held_out_standards", {}))
        self._collector.reference_was_read_in = checkpoint.get("reference_was_read_in", -1)
        if self.staleness and "drawn_ahead" in checkpoint:
            self._collector.restore_drawn_ahead(checkpoint.pop("drawn_ahead"))
        if step := checkpoint["reference_step"]:
            self._set_reference(self.weights.snapshot_from(checkpoint.pop("reference_weights")), step)

    def teardown(self, stage: str) -> None:
        self.grader.close()
        self.close_samplers()

    def close_samplers(self) -> None:
        if hasattr(self, "_collector"):
            self._collector.cancel()
        for sampler in self._samplers:
            sampler.close()

    def _release_model(self) -> None:
        """The model and the optimiser of an earlier `check` or `fit` would count against this one's memory."""
        if not hasattr(self, "policy"):
            return
        if self._optimizer:  # its trainer may still refer to it
            self._optimizer.state.clear()
            self._optimizer.param_groups.clear()
        del self.policy
        for name in ("weights", "_kl_model", "_objective", "_reference", "_collector"):
            vars(self).pop(name, None)
        gc.collect()

    def _plan(self, step: int, problems: Sequence[Problem]) -> StepPlan:
        counts = self.group_size, self.reference_samples
        if step <= self.variants.cold_start_steps:
            counts = 1, max(self.group_size, len(self.variants.names))
        return StepPlan(step, problems, self.variants, *counts, self.training_sampling, self.held_out_sampling)

    def _plan_for(self, step: int) -> StepPlan:
        return self._plan(step, cast(Any, self.trainer).datamodule.train_dataloader().batch(step - 1))

    def _plans_around(self, plan: StepPlan) -> list[StepPlan]:
        """Blocks are counted from step 1, so that a resumed run draws the same batch, with the same rounding."""
        start = plan.step - (plan.step - 1) % self.reference_steps
        first, last = max(start, self.reference_step + 1), min(start + self.reference_steps - 1, self._last_step)
        return [
            plan if step == plan.step else self._plan_for(step)
            for step in sorted({plan.step, *range(first, int(last) + 1)})
        ]

    def _sampler_during_update(self) -> AbstractContextManager[None]:
        """It draws the next step, or else gives up its memory."""
        if self.staleness and (step := self.global_step + 1) < self._last_step:
            return self._collector.drawing_ahead(self._plan_for(step + 1))
        self.sampler.sleep()
        return nullcontext()

    def _held_out_batch(self, problems: Sequence[Problem], load: Load | None = None) -> Rollouts:
        if comparing_graders(self.grader):
            plain = cast(Any, self.trainer).datamodule.held_out
            problems = self._collector.with_held_out_standards(problems, plain, self.held_out_sampling)
        return self._collector.held_out_batch(problems, self.val_samples, self.held_out_sampling, load)

    def _set_reference(self, snapshot: Snapshot, step: int) -> None:
        self._reference.replace(snapshot, step)
        if self._kl_model:
            self.weights.copy_into(self._kl_model, snapshot)

    @property
    def _last_step(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        return steps if steps >= 0 else math.inf

    def _apply_optimizer_settings(self) -> float:
        """A checkpoint brings back the settings that it was saved with, and today's must win."""
        optimizer, begun = self.trainer.optimizers[0], self.variants.cold_start_steps
        if self.is_in_cold_start:
            steady = replace(self.optimizer_settings, schedule="constant")
            lr = learning_rate(steady, self.global_step + 1, math.inf) * self.variants.cold_start_rate
        else:
            lr = learning_rate(self.optimizer_settings, self.global_step + 1 - begun, self._last_step - begun)
        if begun and self.global_step == begun:
            # Imitation has far larger gradients, and their memory would stall the reward's for hundreds of steps.
            for moments in optimizer.state.values():
                for each in moments.values():
                    each.zero_()
        optimizer.param_groups[0].update(adamw_arguments(self.optimizer_settings, lr))
        return lr

    def _optimise(
        self, mini_batch: MiniBatch, optimizer: torch.optim.Optimizer | LightningOptimizer
    ) -> dict[str, float]:
        step = self.global_step + 1

        metrics = self._objective.accumulate_gradient(mini_batch, self.manual_backward, f"step {step}: updating")
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.optimizer_settings.max_grad_norm)
        metrics["grad_norm"] = whole(norm).item()
        problem = (
            f"step {step} has a non-finite gradient, so the run stopped before it reached the weights. "
            "A lower model.optimizer.lr may help"
        )
        on_every_rank(lambda: require(math.isfinite(metrics["grad_norm"]), problem))
        self.is_consistent = False
        optimizer.step()
        optimizer.zero_grad()
        return metrics
