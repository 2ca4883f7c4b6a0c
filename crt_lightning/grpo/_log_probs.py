"""Log-probabilities of the response tokens, without a float32 copy of all their logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.grpo._packing import MicroBatch

# A chunk stays in the cache on a CPU, and is worth its kernel launches on a GPU.
_LOGITS_PER_CHUNK = {"cpu": 2**20, "cuda": 2**26}


def response_log_probs(
    model: PreTrainedModel, batch: MicroBatch, temperature: float, with_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """Each response token's log-probability and the entropy at its position (zero unless asked for), [tokens]."""

    # A hook leaves the model's own forward pass in charge, with FSDP's hooks and any scaling of the logits.
    def keep_response_positions(_head: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0][batch.predicts_response].unsqueeze(0)

    with model.get_output_embeddings().register_forward_pre_hook(keep_response_positions):
        logits = model(input_ids=batch.input_ids, use_cache=False).logits.squeeze(0)
    return _ChunkedLogProbs.apply(logits, batch.targets, temperature, with_entropy)


class _ChunkedLogProbs(torch.autograd.Function):
    """Keeps only the logits for the backward pass, which works out each chunk's softmax again."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (torch.zeros(len(logits), device=logits.device) for _ in range(2))
        for rows, log_probs in _chunks(logits, temperature):
            chosen[rows] = log_probs.gather(1, targets[rows, None]).squeeze(1)
            if with_entropy:
                entropy[rows] = -(log_probs.exp() * log_probs).sum(1)
        ctx.save_for_backward(logits, targets, entropy)
        ctx.temperature, ctx.with_entropy = temperature, with_entropy
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        logits, targets, entropy = ctx.saved_tensors
        chosen_gradient, entropy_gradient = (gradient[:, None] / ctx.temperature for gradient in gradients)
        result = torch.empty_like(logits)
        for rows, log_probs in _chunks(logits, ctx.temperature):
            # d log p[t] / d z = onehot(t) - p, and d H / d z = -p (log p + H).
            weight = chosen_gradient[rows]
            if ctx.with_entropy:
                weight = weight + entropy_gradient[rows] * (log_probs + entropy[rows, None])
            result[rows] = log_probs.exp_().mul_(-weight).scatter_add_(1, targets[rows, None], chosen_gradient[rows])
        return result, None, None, None


def _chunks(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    size = max(_LOGITS_PER_CHUNK[logits.device.type] // logits.shape[1], 1)
    for start in range(0, len(logits), size):
        rows = slice(start, start + size)
        yield rows, (logits[rows].float() / temperature).log_softmax(1)
