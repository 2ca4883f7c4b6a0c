"""The LightningModule: it updates the sharded policy by the GRPO loss.

Its collector samples and grades each batch, and callbacks decide what is rewarded. The loss's terms are in
grpo/loss.py, and grpo/update.py adds them up.
"""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any, cast

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from crt_lightning.base.console import timed
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.ranks import on_every_rank, on_first_rank
from crt_lightning.collect.collector import Collector
from crt_lightning.collect.models import Models, samplers_of, with_plugins
from crt_lightning.core.problem import Problem
from crt_lightning.grpo.examples import examples_of
from crt_lightning.grpo.optimizer import adamw, adamw_arguments, forget_moments
from crt_lightning.grpo.update import Objective
from crt_lightning.models.sharding import whole
from crt_lightning.rollouts import Rollouts, Update
from crt_lightning.run.job import job_of
from crt_lightning.settings.fields import built_from
from crt_lightning.settings.run import ModelSettings
from crt_lightning.settings.update import LoraSettings, OptimizerSettings, UpdateSettings

__all__ = ["GRPOModule", "LoraSettings", "OptimizerSettings", "UpdateSettings"]


class GRPOModule(LightningModule):
    """Trains a chat model by GRPO on the rewards that a callback sets.

    `settings` are as they were given. It trains by those of the trainer's job, in which nothing is left null.
    """

    @built_from(ModelSettings)
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings, self.automatic_optimization = with_plugins(settings), False
        self.is_consistent = True  # false while a step or a switch is half applied, and must not be saved
        self._optimizer: torch.optim.Optimizer | None = None

    def freeze_reference(self) -> None:
        """Make the current policy the frozen reference."""
        self.models.freeze_reference(self.global_step)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """If the block fails, the run is not saved in the state that it leaves."""
        self.is_consistent = False
        yield
        self.is_consistent = True

    def configure_callbacks(self) -> list[Callback]:
        """This is the first hook that any trainer calls, so the wrong one is turned away before data is read."""
        require(
            hasattr(self.trainer, "job"),
            "GRPOModule needs this package's Trainer, which extends Lightning's with FSDP, the method and the run's "
            "folder: from crt_lightning import Trainer",
        )
        return []

    def configure_model(self) -> None:
        self.close()
        job, data = job_of(self.trainer), cast(Any, self.trainer).datamodule
        self._settings, self._regimen, batches = job.settings.model, job.regimen, data.train_dataloader()
        environment = job.environment()
        longest_prompt = data.longest_prompt + job.regimen.added_tokens(batches.batch(0)[0])
        device, mesh = self.trainer.strategy.root_device, cast(DeviceMesh, self.device_mesh)["data_parallel"]
        self.models = Models(self._settings, job.source, mesh, device, longest_prompt)
        self.policy = self.models.weights.model
        problems = batches.of_step, guard.of_step if (guard := data.guard_batches()) else None
        self.collector = Collector(
            self._settings, job.regimen, self.models, *problems, lambda: self._last_step, data.held_out, environment
        )
        kl_model = self.models.kl_weights.model if self.models.kl_weights else None
        temperature = self._settings.training_decoding.temperature
        self._objective = Objective(self.policy, kl_model, self._settings.loss, temperature)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        require(
            self._settings.optimizer.schedule == "constant" or math.isfinite(self._last_step),
            "model.optimizer.schedule needs to know the run's length: give trainer.max_steps or trainer.max_epochs",
        )
        self._regimen.require_room(self._last_step)
        self._optimizer = adamw(self.policy.parameters(), self._settings.optimizer)
        return self._optimizer

    def transfer_batch_to_device(self, batch: list[Problem], device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def on_after_batch_transfer(self, batch: list[Problem], dataloader_idx: int) -> Rollouts:
        if self.trainer.training:
            return self.collector.training_batch(self.global_step + 1, batch)
        return self.collector.held_out_batch(self._regimen.default)

    def training_step(self, batch: Rollouts, batch_idx: int) -> None:
        if batch.rewards is None or batch.advantages is None:
            raise CRTError("no callback set this step's rewards: add a RewardCallback to trainer.callbacks")
        # The ranks must plan the same update, even if a callback's rewards are random.
        advantages = cast(Tensor, on_first_rank(lambda: batch.advantages)).float()
        # If nothing in the step could be graded, only length would be rewarded.
        advantages = batch.advantages = advantages if batch.is_rewarded else torch.zeros_like(advantages)
        if rehearsed := batch.rehearsed:
            rehearsed.advantages = on_first_rank(lambda: rehearsed.advantages)
        step = self.global_step + 1
        batch.metrics["train/lr"] = self._prepare_optimizer(step)
        with self.collector.during_update(step), timed(batch.metrics, "time/update"):
            planned = batch.updates or self._updates_by_grpo(batch, advantages)
            # Lightning counts a step whenever its wrapper steps, and a step here is a batch of problems.
            counted = cast(LightningOptimizer, self.optimizers())
            updates = [
                self._optimise(each, counted if at == len(planned) else counted.optimizer, step, f"{at}/{len(planned)}")
                for at, each in enumerate(planned, 1)
            ]
            self.is_consistent = True
        batch.metrics.update({f"train/{name}": fmean(each[name] for each in updates) for name in updates[0]})

    def validation_step(self, batch: Rollouts, batch_idx: int) -> None:
        """There is no loss to validate. The `Validation` callback scores the batch."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= self.models.state_dict() | self.collector.state_dict(self.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.collector.load_state_dict(checkpoint, job_of(self.trainer).regrade)
        self.models.load_state_dict(checkpoint)

    def teardown(self, stage: str) -> None:
        self.close_samplers()

    def close_samplers(self) -> None:
        if hasattr(self, "collector"):
            self.collector.cancel()
        for sampler in samplers_of(self.settings):
            sampler.close()

    @property
    def _last_step(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        return steps if steps >= 0 else math.inf

    def _prepare_optimizer(self, step: int) -> float:
        """A checkpoint brings back the settings that it was saved with, and today's must win."""
        optimizer, settings = self.trainer.optimizers[0], self._settings.optimizer
        if self._regimen.restarts_optimizer(step):
            forget_moments(optimizer)
        lr = self._regimen.learning_rate(self._settings, step, self._last_step)
        optimizer.param_groups[0].update(adamw_arguments(settings, lr))
        return lr

    def _updates_by_grpo(self, batch: Rollouts, advantages: Tensor) -> list[Update]:
        settings = self.models.update
        groups = settings.mini_batch_size and settings.mini_batch_size * len(self._regimen.conditions)
        mini_batches = self._objective.plan(examples_of(batch, advantages), groups, settings.token_budget)
        return [partial(self._objective.accumulate_gradient, each) for each in mini_batches]

    def _optimise(
        self, update: Update, optimizer: torch.optim.Optimizer | LightningOptimizer, step: int, place: str
    ) -> dict[str, float]:
        metrics = update(self.manual_backward, f"step {step}: update {place}")
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self._settings.optimizer.max_grad_norm)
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

    def close(self) -> None:
        """Free the model and the optimiser of the last `check` or `fit`, which would count against the next."""
        if not hasattr(self, "policy"):
            return
        if self._optimizer:  # its trainer may still refer to it
            self._optimizer.state.clear()
            self._optimizer.param_groups.clear()
        del self.policy, self.models, self.collector, self._objective
        gc.collect()
