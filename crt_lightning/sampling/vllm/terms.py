"""Our settings, weights and responses in vLLM's terms, for the engine and the server alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.errors import require
from crt_lightning.models.architecture import is_hybrid, longrope_threshold, wraps_text_model
from crt_lightning.models.files import Weights
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Request
from crt_lightning.settings.decoding import Decoding

# An engine shows what it holds by its log-probabilities of this text.
PROBE = (
    "A train covers 180 km in 3 hours, so its speed is 180 / 3 = 60 km an hour. Wait, let me check that again. "
    "In 5 hours it would go 5 * 60 = 300 km. The answer is \\boxed{300}."
)
PROBE_TOLERANCE = 0.15  # the mean difference that rounding may explain
MOST_SEQUENCES = 512  # vLLM captures CUDA graphs up to this size, and would run twice as many on an H100
# A cap far above this, as in evaluation, says little about what most responses need.
_LONGEST_TYPICAL_SEQUENCE = 4096
# A user's own values for these win.
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@torch.no_grad()
def probe_log_probs(model: PreTrainedModel, probe_ids: list[int]) -> Tensor:
    """Of each token but the first."""
    ids = torch.tensor([probe_ids], device=model.device)
    logits = model.eval()(input_ids=ids, use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(1).gather(1, ids[0, 1:, None]).squeeze(1).cpu()


def sampling_arguments(decoding: Decoding, end_tokens: list[int]) -> dict[str, Any]:
    """Even the neutral values are stated, since a server may take its defaults from the model's generation config."""
    return asdict(decoding) | {"stop_token_ids": end_tokens, "logprobs": 0}


def completion(token_ids: Sequence[int], log_probs: Sequence[float], end_tokens: list[int]) -> Completion:
    return Completion(torch.tensor(token_ids), torch.tensor(log_probs), truncated=token_ids[-1] not in end_tokens)


def require_room(needed: int, context: int, remedy: str) -> None:
    """vLLM would end the responses early, in silence."""
    require(needed <= context, f"a prompt and its response need {needed} tokens, and vLLM allows {context}: {remedy}")


def sequences_that_fit(cache_tokens: int, longest: int | None) -> int:
    """More than the KV cache holds would be preempted, and computed again."""
    typical = min(longest or _LONGEST_TYPICAL_SEQUENCE, _LONGEST_TYPICAL_SEQUENCE)
    return max(cache_tokens // typical, 1)


def longest_sequence(requests: Sequence[Request], decoding: Decoding) -> int:
    return max((len(request.prompt_ids) for request in requests), default=0) + decoding.max_tokens


def with_tied_copies(weights: Weights, tied: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
    """vLLM may keep a tied output head apart, and would then go on with the old one."""
    originals = {}
    for name, weight in weights:
        if name in tied.values():
            originals[name] = weight
        yield name, weight
    for name, first in tied.items():
        yield name, originals[first].clone()


def open_to_servers(folder: Path, weights_dir: Path | None) -> None:
    """A temporary folder stays private. In a weights_dir a server may run as another user, and its permissions rule."""
    if weights_dir:
        for path in (folder, *folder.iterdir()):
            path.chmod(0o755)


def shared_arguments(model: ModelSource, device: torch.device) -> dict[str, Any]:
    """What an engine and a server both need for this model on this kind of device."""
    arguments = {
        # -1 is as much of the model's context as the cache can hold.
        "max_model_len": longrope_threshold(model.config) or -1,
        "enforce_eager": device.type != "cuda",
    }
    return arguments | ({"language_model_only": True} if wraps_text_model(model.config) else {})


def arguments_to_run(model: ModelSource, device: torch.device) -> dict[str, Any]:
    """These decide whether it runs at all and not what it samples, so they stay out of the cache's key."""
    arguments = {"trust_remote_code": model.trust_remote_code}
    if device.type != "cuda":  # there, a seeded request whose prompt is split kills the engine
        arguments["enable_chunked_prefill"] = False
        if is_hybrid(model.config):  # it could cache their prefixes only by splitting prompts
            arguments["enable_prefix_caching"] = False
    return arguments
