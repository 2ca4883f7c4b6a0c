"""Turns examples into the gradient of the loss. `Objective._token_terms` is where its terms are added up."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.base.ranks import on_every_rank, rank, world_size
from crt_lightning.grpo.examples import Example
from crt_lightning.grpo.log_probs import response_log_probs
from crt_lightning.grpo.loss import clipped_loss, imitation_loss, importance_weights, k3_divergence
from crt_lightning.grpo.packing import MicroBatch, collate, deal
from crt_lightning.models.architecture import longrope_threshold
from crt_lightning.models.attention import takes_layouts
from crt_lightning.settings.update import LossSettings


@dataclass(frozen=True)
class MiniBatch:
    """This rank's part in one optimiser step. The counts are over every rank's examples, skipped ones too.

    `tokens` is the denominator of the policy's terms, and `imitation_tokens` that of imitation.
    """

    micro_batches: list[list[Example]]
    tokens: int
    imitation_tokens: int
    old_log_probs: list[Tensor] | None = None


@dataclass(frozen=True)
class Objective:
    """The loss of one policy. `reference` is needed only for a KL term."""

    policy: PreTrainedModel
    reference: PreTrainedModel | None
    settings: LossSettings
    temperature: float

    def plan(self, groups: Sequence[list[Example]], mini_batch_size: int | None, token_budget: int) -> list[MiniBatch]:
        size = mini_batch_size or len(groups)
        first, *later = (
            self._pack([row for group in groups[start : start + size] for row in group], token_budget)
            for start in range(0, len(groups), size)
        )
        # The first mini-batch meets the weights that were sampled from, so it is its own old policy.
        return [first, *map(self._with_old_log_probs, later)]

    def accumulate_gradient(
        self, mini_batch: MiniBatch, backward: Callable[[Tensor], None], title: str = "updating"
    ) -> dict[str, float]:
        """Call `backward` with each micro-batch's share of the loss. Return token means."""
        own: Counter[str] = Counter()
        passes = tracked(mini_batch.micro_batches, title, lambda rows: sum(row.width for row in rows))
        for index, batch in enumerate(map(self._collate, passes)):
            old_log_probs = mini_batch.old_log_probs[index] if mini_batch.old_log_probs else None
            terms = self._token_terms(batch, old_log_probs, mini_batch.tokens / mini_batch.imitation_tokens)
            # FSDP averages the ranks' gradients, where we want their sum.
            backward(terms["loss"].sum() * world_size() / mini_batch.tokens)
            own.update(
                {name: values.sum().item() for name, values in terms.items()}, scored=int(batch.is_sampled.sum())
            )
        shares = on_every_rank(lambda: own)
        totals = {name: sum(share[name] for share in shares) for name in own}
        # The gap is known only where the model ran. The other terms are zero elsewhere.
        gap = totals.pop("sampler_gap") / max(totals.pop("scored"), 1)
        return {name: total / mini_batch.tokens for name, total in totals.items()} | {"sampler_gap": gap}

    def _token_terms(
        self, batch: MicroBatch, old_log_probs: Tensor | None, imitation_scale: float
    ) -> dict[str, Tensor]:
        """`loss` is what is minimised. The other terms are logged."""
        settings, is_sampled = self.settings, batch.is_sampled
        log_probs, entropy = response_log_probs(self.policy, batch, self.temperature, settings.entropy_weight > 0)
        if old_log_probs is None:
            old_log_probs = log_probs.detach()
        log_ratio = log_probs - old_log_probs
        loss, clipped = clipped_loss(log_ratio, batch.advantages, settings)
        if settings.importance_cap:
            loss = loss * importance_weights(old_log_probs, batch.sampler_log_probs, settings.importance_cap)
        loss = loss + imitation_scale * imitation_loss(log_ratio, batch.imitation, settings)
        terms = {"clipped": clipped, "sampler_gap": (old_log_probs - batch.sampler_log_probs).abs() * is_sampled}
        if self.reference is not None:
            terms["kl"] = k3_divergence(log_probs, self._score(self.reference, batch)).where(is_sampled, 0.0)
            loss = loss + settings.kl_weight * terms["kl"]
        if settings.entropy_weight:
            terms["entropy"] = entropy * is_sampled
            loss = loss - settings.entropy_weight * terms["entropy"]
        return terms | {"loss": loss}

    def _pack(self, rows: list[Example], token_budget: int) -> MiniBatch:
        sampled = sum(int(row.is_sampled.sum()) for row in rows)
        # Beside sampled tokens, imitation is averaged over those, which puts its weights on the scale of advantages.
        imitation_tokens = sampled or sum(len(row.trained) for row in rows)
        if not (self.settings.kl_weight or self.settings.entropy_weight):
            rows = [row for row in rows if row.has_signal]
        apart = [rows]
        # Each token must meet the rotary tables that it was sampled with, and the longest row sets a pass's tables.
        if threshold := longrope_threshold(self.policy.config):
            parts = [part for row in rows for part in row.cut_at(threshold)]
            apart = [[part for part in parts if (part.width > threshold) == is_long] for is_long in (False, True)]
        shares = (deal(some, token_budget, world_size(), takes_layouts(self.policy))[rank()] for some in apart)
        return MiniBatch([part for share in shares for part in share], max(sampled, 1), max(imitation_tokens, 1))

    def _with_old_log_probs(self, mini_batch: MiniBatch) -> MiniBatch:
        scores = [self._score(self.policy, self._collate(rows)) for rows in mini_batch.micro_batches]
        return replace(mini_batch, old_log_probs=scores)

    def _collate(self, rows: list[Example]) -> MicroBatch:
        return collate(rows, takes_layouts(self.policy), self.policy.device)

    @torch.no_grad()
    def _score(self, model: PreTrainedModel, batch: MicroBatch) -> Tensor:
        return response_log_probs(model, batch, self.temperature)[0]
