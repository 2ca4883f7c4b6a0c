"""Log-probabilities of the response tokens, from a slice of the vocabulary at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from crt_lightning.grpo.packing import Predictions
from crt_lightning.models.lean_layers import has_sliced_head

# A slice stays in the cache on a CPU, and is worth its kernel launches on a GPU.
_LOGITS_PER_SLICE = {"cpu": 2**20, "cuda": 2**27}
_WORDS_A_MULTIPLE_OF = 128  # matrix products are fastest so


def response_log_probs(
    model: PreTrainedModel, batch: Predictions, temperature: float, with_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """Each response token's log-probability and the entropy at its position (zero unless asked for), [tokens]."""

    def score(states: Tensor, weight: Tensor | None) -> Tensor:
        return _LogProbs.apply(states, weight, batch.predictor_of, batch.targets, temperature, with_entropy)

    scores = _at_the_head(model, batch, score)
    return scores[0], scores[1]


@torch.no_grad()
def log_probs_and_likeliest(
    model: PreTrainedModel, batch: Predictions, temperature: float, is_read: Tensor
) -> tuple[Tensor, Tensor]:
    """The likeliest token in the place of each target that `is_read`, and the log-probabilities of the others."""
    likeliest = []

    def score(states: Tensor, weight: Tensor | None) -> Tensor:
        slices = _slices(states[batch.predictor_of[is_read]], weight, batch.targets[:0], temperature)
        found = [(*logits.max(1), words.start) for words, logits, _ in slices]
        best = torch.stack([highest for highest, _, _ in found]).argmax(0, keepdim=True)
        likeliest.append(torch.stack([at + start for _, at, start in found]).gather(0, best)[0])
        scored, rows = batch.predictor_of[~is_read].unique(return_inverse=True)
        return _LogProbs.apply(states[scored], weight, rows, batch.targets[~is_read], temperature, False)

    return _at_the_head(model, batch, score)[0], likeliest[0]


def _at_the_head(
    model: PreTrainedModel, batch: Predictions, score: Callable[[Tensor, Tensor | None], Tensor]
) -> Tensor:
    """`score` is given the predictors' states and the head's weight, or else their logits and None."""
    head = model.get_output_embeddings()

    def keep_predictors(_head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].flatten(0, 1)[batch.predictors][None]

    # The model's own forward pass stays in charge, with FSDP's hooks and any scaling of the logits.
    with head.register_forward_pre_hook(keep_predictors):
        if not has_sliced_head(model):
            return score(model(**batch.inputs, use_cache=False).logits[0], None)
        head.forward = lambda hidden: score(hidden[0], head.weight)
        try:
            return model(**batch.inputs, use_cache=False).logits
        finally:
            del head.forward


class _LogProbs(torch.autograd.Function):
    """The logits are `states` times `weight`, or else `states` itself. The backward pass works them out again."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        with_entropy: bool,
    ) -> Tensor:
        chosen = torch.zeros(len(targets), device=states.device)
        slice_totals, slice_means = [], []
        for words, logits, tokens in _slices(states, weight, targets, temperature):
            chosen[tokens] = logits[rows[tokens], targets[tokens] - words.start]
            if with_entropy:
                slice_means.append((logits.softmax(1) * logits).sum(1))
            highest = logits.amax(1)
            slice_totals.append(logits.sub_(highest[:, None]).exp_().sum(1).log_() + highest)
        log_totals = torch.stack(slice_totals).logsumexp(0)
        # The entropy is the log of the total, less the mean logit.
        means = (torch.stack(slice_totals).softmax(0) * torch.stack(slice_means)).sum(0) if with_entropy else log_totals
        ctx.save_for_backward(states, weight, rows, targets, log_totals, means)
        ctx.temperature, ctx.with_entropy = temperature, with_entropy
        return torch.stack([chosen - log_totals[rows], (log_totals - means)[rows]])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, rows, targets, log_totals, means = ctx.saved_tensors
        by_token = gradients[0] / ctx.temperature
        of_chosen, of_entropy = (torch.zeros_like(means).index_add_(0, rows, part)[:, None] for part in by_token)
        of_states = torch.zeros_like(states, dtype=None if weight is None else torch.float32)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for words, logits, tokens in _slices(states, weight, targets, ctx.temperature):
            # d log p[t] / d z = onehot(t) - p, and d H / d z = -p (z - mean z).
            factor = of_chosen + of_entropy * (logits - means[:, None]) if ctx.with_entropy else of_chosen
            of_logits = logits.sub_(log_totals[:, None]).exp_().mul_(-factor)
            of_logits.index_put_((rows[tokens], targets[tokens] - words.start), by_token[0, tokens], accumulate=True)
            of_logits = of_logits.to(states.dtype)
            if weight is None:
                of_states[:, words] = of_logits
                continue
            of_states += of_logits @ weight[words]
            if of_weight is not None:
                torch.mm(of_logits.T, states, out=of_weight[words])
        return of_states.to(states.dtype), of_weight, None, None, None, None


def _slices(
    states: Tensor, weight: Tensor | None, targets: Tensor, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each slice of the vocabulary, its logits after temperature, and the indices of the targets that lie in it."""
    vocabulary = states.shape[1] if weight is None else len(weight)
    size = max(_LOGITS_PER_SLICE[states.device.type] // max(len(states), 1) // _WORDS_A_MULTIPLE_OF, 1)
    size *= _WORDS_A_MULTIPLE_OF
    starts = range(0, vocabulary, size)
    counts = (targets // size).bincount(minlength=len(starts)).tolist()
    for start, tokens in zip(starts, targets.argsort(stable=True).split(counts), strict=True):
        words = slice(start, start + size)
        logits = states[:, words].to(torch.float32, copy=True) if weight is None else (states @ weight[words].T).float()
        yield words, logits.div_(temperature), tokens
