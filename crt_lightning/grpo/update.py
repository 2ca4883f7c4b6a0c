"""Turns rewarded rollouts into the gradient of the GRPO loss."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.base.errors import require
from crt_lightning.base.ranks import on_every_rank, rank, world_size
from crt_lightning.grpo.log_probs import response_log_probs
from crt_lightning.grpo.loss import LossSettings, clipped_loss, importance_weights, k3_divergence
from crt_lightning.grpo.packing import MicroBatch, Trajectory, collate, deal
from crt_lightning.models.architecture import longrope_threshold
from crt_lightning.models.attention import takes_layouts
from crt_lightning.rollouts import Rollouts


@dataclass(frozen=True)
class UpdateSettings:
    """How a step's responses go through the model.

    Args:
        mini_batch_size: Problems in each optimiser step, with all their responses. null makes one update a step.
        token_budget: The most tokens in a forward pass. It sets the memory, not the gradient, and is lowered to fit.
        activation_checkpointing: Recompute activations in the backward pass to save memory. It is turned on
            wherever the longest response would not fit without it.
    """

    mini_batch_size: int | None = None
    token_budget: int = 8192
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        size = self.mini_batch_size
        require(size is None or size >= 1, "model.update.mini_batch_size must be at least 1, or null")
        require(self.token_budget >= 1, "model.update.token_budget must be at least 1")


@dataclass
class MiniBatch:
    """This rank's part in one optimiser step. `tokens` counts every rank's responses, skipped ones too."""

    micro_batches: list[list[Trajectory]]
    tokens: int
    old_log_probs: list[Tensor] | None = None


@dataclass(frozen=True)
class Objective:
    """The loss of one policy. `reference` is needed only for a KL term."""

    policy: PreTrainedModel
    reference: PreTrainedModel | None
    settings: LossSettings
    temperature: float

    def plan(
        self, rollouts: Rollouts, advantages: Tensor, mini_batch_size: int | None, token_budget: int
    ) -> list[MiniBatch]:
        groups = _trajectories(rollouts, advantages, is_rehearsed=False)
        if (rehearsed := rollouts.rehearsed) and rehearsed.advantages is not None:
            for group, more in zip(groups, _trajectories(rehearsed, rehearsed.advantages, True), strict=True):
                group += [row for row in more if row.advantage]
        size = mini_batch_size or len(groups)
        mini_batches = [
            self._pack([row for group in groups[start : start + size] for row in group], token_budget)
            for start in range(0, len(groups), size)
        ]
        # The first mini-batch meets the weights that were sampled from, so it is its own old policy.
        for later in mini_batches[1:]:
            later.old_log_probs = [self._score(self.policy, self._collate(rows)) for rows in later.micro_batches]
        return mini_batches

    def accumulate_gradient(
        self, mini_batch: MiniBatch, backward: Callable[[Tensor], None], title: str = "updating"
    ) -> dict[str, float]:
        """Call `backward` with each micro-batch's share of the loss. Return token means."""
        own: Counter[str] = Counter()
        passes = tracked(mini_batch.micro_batches, title, lambda rows: sum(row.width for row in rows))
        for index, batch in enumerate(map(self._collate, passes)):
            terms = self._token_terms(batch, mini_batch.old_log_probs[index] if mini_batch.old_log_probs else None)
            # FSDP averages the ranks' gradients, where we want their sum.
            backward(terms["loss"].sum() * world_size() / mini_batch.tokens)
            scored = int((~batch.is_rehearsed).sum())
            own.update({name: values.sum().item() for name, values in terms.items()}, scored=scored)
        shares = on_every_rank(lambda: own)
        totals = {name: sum(share[name] for share in shares) for name in own}
        # The gap is known only where the model ran. The other terms are zero elsewhere.
        gap = totals.pop("sampler_gap") / max(totals.pop("scored"), 1)
        return {name: total / mini_batch.tokens for name, total in totals.items()} | {"sampler_gap": gap}

    def _token_terms(self, batch: MicroBatch, old_log_probs: Tensor | None) -> dict[str, Tensor]:
        settings = self.settings
        log_probs, entropy = response_log_probs(self.policy, batch, self.temperature, settings.entropy_weight > 0)
        if old_log_probs is None:
            old_log_probs = log_probs.detach()
        # The policy's sampler did not draw a rehearsed token, so there is no mismatch to correct or to report.
        sampler_log_probs = old_log_probs.where(batch.is_rehearsed, batch.sampler_log_probs)
        loss, clipped = clipped_loss(log_probs - old_log_probs, batch.advantages, settings)
        if settings.importance_cap:
            loss = loss * importance_weights(old_log_probs, sampler_log_probs, settings.importance_cap)
        is_own = ~batch.is_rehearsed
        terms = {"clipped": clipped * is_own, "sampler_gap": (old_log_probs - sampler_log_probs).abs()}
        if self.reference is not None:
            terms["kl"] = k3_divergence(log_probs, self._score(self.reference, batch)).where(is_own, 0.0)
            loss = loss + settings.kl_weight * terms["kl"]
        if settings.entropy_weight:
            terms["entropy"] = entropy * is_own
            loss = loss - settings.entropy_weight * terms["entropy"]
        return terms | {"loss": loss}

    def _pack(self, rows: list[Trajectory], token_budget: int) -> MiniBatch:
        tokens = sum(len(row.response_ids) for row in rows if not row.is_rehearsed)
        if not (self.settings.kl_weight or self.settings.entropy_weight):
            rows = [row for row in rows if row.advantage]
        apart = [rows]
        # Each token must meet the rotary tables that it was sampled with, and the longest row sets a pass's tables.
        if threshold := longrope_threshold(self.policy.config):
            parts = [part for row in rows for part in row.cut_at(threshold)]
            apart = [[part for part in parts if (part.width > threshold) == is_long] for is_long in (False, True)]
        shares = (deal(some, token_budget, world_size(), takes_layouts(self.policy))[rank()] for some in apart)
        return MiniBatch([part for share in shares for part in share], tokens)

    def _collate(self, rows: list[Trajectory]) -> MicroBatch:
        return collate(rows, takes_layouts(self.policy), self.policy.device)

    @torch.no_grad()
    def _score(self, model: PreTrainedModel, batch: MicroBatch) -> Tensor:
        return response_log_probs(model, batch, self.temperature)[0]


def _trajectories(rollouts: Rollouts, advantages: Tensor, is_rehearsed: bool) -> list[list[Trajectory]]:
    prompts = [torch.tensor(problem.prompt_ids) for problem in rollouts.problems]
    return [
        [
            Trajectory(prompt, response.token_ids, response.log_probs, advantage, is_rehearsed)
            for response, advantage in zip(group, group_advantages, strict=True)
        ]
        for prompt, group, group_advantages in zip(prompts, rollouts.responses, advantages.tolist(), strict=True)
    ]
