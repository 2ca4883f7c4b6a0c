"""The LightningModule: it samples, grades and updates. Callbacks decide what is rewarded."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, cast

import torch
from lightning import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from crt_lightning._console import status
from crt_lightning._errors import CRTError, require
from crt_lightning._models import ModelSource, copy_weights, save_model
from crt_lightning._optimizer import OptimizerSettings, UpdateSettings
from crt_lightning._sharding import disable_dropout, fastest_dtype, shard, whole_weights
from crt_lightning.grading import Grader, MathGrader
from crt_lightning.grpo import LossSettings, group_advantages
from crt_lightning.grpo._update import MiniBatch, Objective
from crt_lightning.rollouts import Problem, Rollouts
from crt_lightning.sampling import Sampler, SamplingSettings, TorchSampler
from crt_lightning.sampling._reference import FrozenReference
from crt_lightning.sampling._rollout import describe, grade_completions, requests_for

__all__ = ["GRPOModule", "OptimizerSettings", "UpdateSettings"]


class GRPOModule(LightningModule):
    """Trains a chat model by GRPO on the rewards that a callback sets.

    Args:
        name: A Hub id or a folder.
        group_size: Responses that the policy gives to each problem.
        reference_samples: Responses that the reference gives to each problem. null is the group size.
        compute_dtype: auto is bfloat16 where the hardware has it. Weights and optimiser state are always float32.
        sampler: Draws the responses.
        grader: Judges them.
    """

    def __init__(
        self,
        name: str,
        group_size: int = 16,
        reference_samples: int | None = None,
        compute_dtype: Literal["auto", "bfloat16", "float32"] = "auto",
        sampling: SamplingSettings = SamplingSettings(),
        loss: LossSettings = LossSettings(),
        optimizer: OptimizerSettings = OptimizerSettings(),
        update: UpdateSettings = UpdateSettings(),
        sampler: Sampler | None = None,
        grader: Grader | None = None,
    ) -> None:
        super().__init__()
        require(group_size >= 2, "model.group_size must be at least 2: GRPO learns by comparing a problem's responses")
        require(reference_samples is None or reference_samples >= 1, "model.reference_samples must be at least 1")
        self.automatic_optimization = False
        self.source = ModelSource(name)
        self.sampling = sampling
        self.sampler = sampler or TorchSampler()
        self.grader = grader or MathGrader()
        self._group_size, self._reference_samples = group_size, reference_samples or group_size
        self._dtype_name, self._loss, self._optimizer, self._update = compute_dtype, loss, optimizer, update

    def roll_out(self, problems: Sequence[Problem], samples: int, purpose: str) -> Rollouts:
        """Sample the current policy outside training. The same `purpose` brings the same random numbers."""
        self.sampler.load_weights(whole_weights(self.policy, self._compute_dtype))
        return self._sample(problems, samples, purpose, step=0)

    def freeze_reference(self) -> None:
        """Make the current policy the frozen reference."""
        self._set_reference(FrozenReference(whole_weights(self.policy, self._compute_dtype), self.global_step))

    def export(self, folder: Path, dtype: torch.dtype) -> None:
        """Write the current policy and its tokenizer for `from_pretrained`."""
        save_model(folder, self.policy, whole_weights(self.policy, dtype), dtype, self.source.tokenizer)

    def configure_model(self) -> None:
        device = self.trainer.strategy.root_device
        self._compute_dtype = fastest_dtype(device) if self._dtype_name == "auto" else getattr(torch, self._dtype_name)
        self.policy = self.source.load(torch.float32).train()
        disable_dropout(self.policy)
        if self._update.activation_checkpointing:
            self.policy.gradient_checkpointing_enable({"use_reentrant": False})
        shard(self.policy, cast(DeviceMesh, self.device_mesh)["data_parallel"], self._compute_dtype)
        self.sampler.start(self.source, self._compute_dtype, device)
        kl_model = self.source.load(self._compute_dtype).to(device) if self._loss.kl_weight else None
        self._objective = Objective(self.policy, kl_model, self._loss, self.sampling.temperature)
        self._set_reference(FrozenReference(whole_weights(self.policy, self._compute_dtype), step=0))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.policy.parameters(), **self._optimizer._adamw_arguments, fused=True)

    def on_train_start(self) -> None:
        # A checkpoint brings back the settings that it was saved with. Today's win.
        self.trainer.optimizers[0].param_groups[0].update(self._optimizer._adamw_arguments)

    def transfer_batch_to_device(self, batch: list[Problem], device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def on_after_batch_transfer(self, batch: list[Problem], dataloader_idx: int) -> Rollouts:
        self._step_began = time.perf_counter()
        metrics: dict[str, float] = {}
        with _timed(metrics, "time/policy"):
            self.sampler.load_weights(whole_weights(self.policy, self._compute_dtype))
            rollouts = self._sample(batch, self._group_size, "policy", self.global_step + 1)
        rollouts.metrics = metrics | describe(rollouts, "policy")
        rollouts._draw_reference = partial(self._draw_reference, batch, rollouts.metrics, self.global_step + 1)
        return rollouts

    def training_step(self, batch: Rollouts, batch_idx: int) -> None:
        if batch.rewards is None:
            raise CRTError("no callback set this step's rewards: add a RewardCallback to trainer.callbacks")
        advantages = group_advantages(batch.rewards)
        with _timed(batch.metrics, "time/update"):
            *earlier, last = self._objective.plan(
                batch, advantages, self._update.mini_batch_size, self._update.token_budget
            )
            # Lightning counts a step whenever its wrapper steps, and a step here is a batch of problems.
            counted = cast(LightningOptimizer, self.optimizers())
            updates = [self._optimise(mini_batch, counted.optimizer) for mini_batch in earlier]
            updates.append(self._optimise(last, counted))
        batch.metrics |= {f"train/{name}": fmean(update[name] for update in updates) for name in updates[0]}
        batch.metrics["train/reward"] = batch.rewards.double().mean().item()
        batch.metrics["train/no_signal"] = (advantages == 0).all(1).double().mean().item()
        batch.metrics["time/step"] = time.perf_counter() - self._step_began
        # For callbacks that monitor a metric, such as EarlyStopping.
        self.log_dict({name: float(value) for name, value in batch.metrics.items()}, logger=False, batch_size=1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["reference_step"] = self._reference.step
        if self._reference.step:
            checkpoint["reference_weights"] = self._reference.weights

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["reference_step"]:
            self._set_reference(FrozenReference(checkpoint["reference_weights"].items(), checkpoint["reference_step"]))

    def teardown(self, stage: str) -> None:
        self.sampler.close()
        self.grader.close()

    def _set_reference(self, reference: FrozenReference) -> None:
        self._reference = reference
        if self._objective.reference is not None:
            copy_weights(self._objective.reference, reference.weights.items())

    def _draw_reference(self, problems: Sequence[Problem], metrics: dict[str, float], step: int) -> Rollouts:
        with _timed(metrics, "time/reference"):
            self.sampler.load_weights(self._reference.weights.items())
            rollouts = self._sample(problems, self._reference_samples, "reference", step)
        metrics |= describe(rollouts, "reference")
        return rollouts

    def _sample(self, problems: Sequence[Problem], samples: int, purpose: str, step: int) -> Rollouts:
        began = time.perf_counter()

        def show_progress(finished: int, tokens: int) -> None:
            rate = tokens / (time.perf_counter() - began)
            done = f"{finished}/{len(problems) * samples} responses, {tokens:,} tokens, {rate:,.0f} a second"
            status(f"{f'step {step}: ' if step else ''}sampling {purpose}: {done}")

        groups = self.sampler.sample(requests_for(problems, samples, purpose, step), self.sampling, show_progress)
        return grade_completions(problems, groups, self.source.tokenizer, self.grader)

    def _optimise(
        self, mini_batch: MiniBatch, optimizer: torch.optim.Optimizer | LightningOptimizer
    ) -> dict[str, float]:
        step = self.global_step + 1

        def backward(loss: Tensor) -> None:
            status(f"step {step}: updating")
            self.manual_backward(loss)

        metrics = self._objective.accumulate_gradient(mini_batch, backward)
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self._optimizer.max_grad_norm)
        metrics["grad_norm"] = cast(DTensor, norm).full_tensor().item()
        require(
            math.isfinite(metrics["grad_norm"]),
            f"step {step} has a non-finite gradient, so the run stopped before it reached the weights. "
            "A lower model.optimizer.lr or model.compute_dtype float32 may help",
        )
        optimizer.step()
        optimizer.zero_grad()
        return metrics


@contextmanager
def _timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - began
