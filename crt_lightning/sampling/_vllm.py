"""A vLLM engine inside each rank's process."""

import json
import os
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from crt_lightning._console import status
from crt_lightning._errors import CRTError, require
from crt_lightning._models import ModelSource, Weights, tied_weights
from crt_lightning._ranks import rank
from crt_lightning.sampling._protocol import Completion, Progress, Request, Sampler, SamplingSettings
from crt_lightning.sampling._vllm_terms import completion, require_room, sampling_arguments, with_tied_copies

_CPU_CACHE_GIB = 2.0
_GPU_CACHE_SHARE = 0.4
# A user's own values for these win.
_ENVIRONMENT = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_FIXED_ARGUMENTS = {
    "tensor_parallel_size": 1,
    "generation_config": "vllm",
    "logprobs_mode": "processed_logprobs",
    "skip_tokenizer_init": True,
    # Every weight comes from the trainer. One that failed to would show as nonsense, not pass as the base model's.
    "load_format": "dummy",
}


class VLLMSampler(Sampler):
    """Samples with vLLM. The policy and the reference take turns in one engine, which sleeps during the update.

    Args:
        cache_gib: Memory for the KV cache. null is 40% of the GPU, or 2 on a CPU.
        engine_args: Further arguments for vllm.LLM, such as max_num_seqs or enforce_eager.
    """

    def __init__(self, cache_gib: float | None = None, engine_args: dict[str, Any] | None = None) -> None:
        require(cache_gib is None or cache_gib > 0, "the sampler's cache_gib must be above 0")
        self._cache_gib, self._engine_args = cache_gib, engine_args or {}
        fixed = self._engine_args.keys() & {"model", "dtype", "distributed_executor_backend", *_FIXED_ARGUMENTS}
        require(not fixed, f"the sampler's engine_args cannot set {', '.join(sorted(fixed))}")

    def check(self, model: ModelSource) -> None:
        require(
            find_spec("vllm"),
            "VLLMSampler needs vLLM: install this package with its `vllm` extra, or give --model.sampler TorchSampler",
        )

    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        status("starting vLLM")
        os.environ.update(_ENVIRONMENT | os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        if dist.is_initialized():
            os.environ.update(RANK=str(rank()), LOCAL_RANK=str(device.index or 0))
        import vllm

        self._arguments = self._default_arguments(device) | self._engine_args | _FIXED_ARGUMENTS
        try:
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):  # it reseeds torch
                self._llm = vllm.LLM(
                    model.location,
                    dtype=str(dtype).removeprefix("torch."),
                    distributed_executor_backend="external_launcher" if dist.is_initialized() else "uni",
                    **{"trust_remote_code": model.trust_remote_code} | self._arguments,
                )
        except (TypeError, ValueError) as error:
            raise CRTError(f"vLLM cannot start: {error}") from error
        self._version, self._is_asleep = vllm.__version__, False
        self._end_tokens, self._tied = model.end_tokens, tied_weights(model.skeleton(dtype))

    def load_weights(self, weights: Weights) -> None:
        if self._is_asleep:
            torch.cuda.empty_cache()  # the engine cannot use what torch holds in reserve
            self._llm.wake_up(["weights"])
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": with_tied_copies(weights, self._tied)})
        if self._is_asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(["kv_cache"])
        self._is_asleep = False
        require(self._llm.reset_prefix_cache(), "vLLM kept states that it computed with the previous weights")

    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, progress: Progress
    ) -> list[list[Completion]]:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self._llm.llm_engine
        require_room(requests, settings, engine.model_config.max_model_len, "raise the sampler's cache_gib")
        lean = {"detokenize": False, "flat_logprobs": True, "output_kind": RequestOutputKind.FINAL_ONLY}
        arguments = sampling_arguments(settings, self._end_tokens) | lean
        # vLLM would split a group in this way itself, but then report nothing until its longest response ended.
        rows = [(request.prompt_ids, request.seed + index) for request in requests for index in range(request.count)]
        for place, (prompt_ids, seed) in enumerate(rows):
            engine.add_request(str(place), tokens_input(list(prompt_ids)), SamplingParams(seed=seed, **arguments))
        finished: dict[int, Completion] = {}
        tokens = 0
        while engine.has_unfinished_requests():
            for result in engine.step():
                (output,) = result.outputs
                scores = [output.logprobs.logprobs[start] for start in output.logprobs.start_indices]
                finished[int(result.request_id)] = completion(output.token_ids, scores, self._end_tokens)
                tokens += len(output.token_ids)
            progress(len(finished), tokens)
        in_order = (finished[place] for place in range(len(rows)))
        return [list(islice(in_order, request.count)) for request in requests]

    def sleep(self) -> None:
        if not self._is_asleep:
            self._llm.sleep(level=2)  # drops the weights too, which are about to be out of date
        self._is_asleep = True

    def fingerprint(self) -> str:
        return f"vLLM {self._version}, {json.dumps(self._arguments, sort_keys=True)}"

    def close(self) -> None:
        vars(self).pop("_llm", None)

    def _default_arguments(self, device: torch.device) -> dict[str, Any]:
        on_gpu = device.type == "cuda"
        default_bytes = _GPU_CACHE_SHARE * torch.cuda.mem_get_info(device)[1] if on_gpu else _CPU_CACHE_GIB * 2**30
        return {
            "kv_cache_memory_bytes": int(self._cache_gib * 2**30 if self._cache_gib else default_bytes),
            # With the cache's size given, this only sets how much of the GPU must be free at the start.
            "gpu_memory_utilization": 0.1,
            "max_model_len": -1,  # as much of the model's context as the cache can hold
            "enable_sleep_mode": on_gpu,
            "enforce_eager": not on_gpu,
        }
