"""A vLLM engine inside each rank's process."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from crt_lightning.base.console import status
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.ranks import on_every_rank, rank
from crt_lightning.models.architecture import longrope_threshold, tied_weights, untied_state
from crt_lightning.models.files import Weights
from crt_lightning.models.lora import Adapter
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, LocalSampler, NextTurn, Progress, Request, Turns
from crt_lightning.sampling.torch.kv_cache import bytes_per_position
from crt_lightning.sampling.vllm.adapters import (
    BASE,
    ON_TOP,
    AdapterFolder,
    blank,
    is_applied,
    room_for,
    use_for,
)
from crt_lightning.sampling.vllm.terms import (
    ENVIRONMENT,
    MOST_SEQUENCES,
    PROBE,
    PROBE_TOLERANCE,
    arguments_to_run,
    completion,
    longest_sequence,
    probe_log_probs,
    require_room,
    sampling_arguments,
    sequences_that_fit,
    shared_arguments,
    with_tied_copies,
)
from crt_lightning.settings.decoding import Decoding

_PROBE_TOKENS = 64
_FIXED_ARGUMENTS = {
    "tensor_parallel_size": 1,
    "generation_config": "vllm",
    "logprobs_mode": "processed_logprobs",
    "skip_tokenizer_init": True,
    # Every weight is sent to it. One that failed to arrive then shows as nonsense, and cannot pass as the right one.
    "load_format": "dummy",
}


class VLLMSampler(LocalSampler):
    """Samples with vLLM. The policy and the reference take turns in one engine, which sleeps during the update.

    Args:
        cache_gib: Memory for the KV cache. null is 40% of the GPU or as much as is left, and 2 on a CPU.
        engine_args: Further arguments for vllm.LLM, such as max_num_seqs or enforce_eager. With enable_lora,
            a LoRA policy and its base are sampled in one pass.
    """

    gpu_cache_share, follows_decoding = 0.4, True

    def __init__(self, cache_gib: float | None = None, engine_args: dict[str, Any] | None = None) -> None:
        super().__init__(cache_gib)
        self._engine_args, self._adapter_ids = engine_args or {}, count(1)
        self._adapters: dict[str, tuple[AdapterFolder, Any]] = {}  # each with vLLM's request for it, by use
        fixed = self._engine_args.keys() & {"model", "dtype", "distributed_executor_backend", *_FIXED_ARGUMENTS}
        require(not fixed, f"the sampler's engine_args cannot set {', '.join(sorted(fixed))}")

    def check(self, model: ModelSource) -> None:
        require(
            find_spec("vllm"),
            "VLLMSampler needs vLLM: install this package with its `vllm` extra, or give --model.sampler TorchSampler",
        )

    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        status("starting vLLM")
        os.environ.update(
            ENVIRONMENT | {"VLLM_LOGGING_LEVEL": "ERROR"} | os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        )
        import vllm

        plain, probe_ids = model.load(dtype), model.tokenizer.encode(PROBE)[:_PROBE_TOKENS]
        expected = probe_log_probs(plain.to(device), probe_ids)
        plain.to("cpu")
        torch.cuda.empty_cache()
        self._arguments = self._default_arguments(model, dtype, device) | self._engine_args | _FIXED_ARGUMENTS
        try:
            with (
                torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),  # it reseeds torch
                _rank_variables_for_vllm(device),
            ):
                self._llm = vllm.LLM(
                    model.location,
                    dtype=str(dtype).removeprefix("torch."),
                    distributed_executor_backend="external_launcher" if dist.is_initialized() else "uni",
                    **arguments_to_run(model, device) | self._arguments,
                )
        except (TypeError, ValueError) as error:
            raise CRTError(f"vLLM cannot start: {error}") from error
        self._version, self._is_asleep = vllm.__version__, False
        self._source, self._end_tokens, self._tied = model, model.end_tokens, tied_weights(plain)
        self._dtype, self.holds_adapters = dtype, False
        self._load_original(plain)
        gap = self._gap(probe_ids, expected)
        require(
            gap <= PROBE_TOLERANCE,
            f"this build of vLLM cannot take the weights of {model.name}: after loading them, its log-probabilities "
            f"are {gap:.2f} from those of Transformers. Use TorchSampler as the sampler",
        )
        like = self.offered_adapter if self._arguments.get("enable_lora") else None
        # The ranks must agree, since they gather the weights together.
        self.holds_adapters = like is not None and all(on_every_rank(lambda: self._applies(plain, like, probe_ids)))
        if like and self.holds_adapters:
            self._set_adapter(BASE, blank(like))

    def load_adapter(self, adapter: Adapter | None) -> None:
        if not self._holds_original:
            self._load_original(self._source.load(self._dtype))
        self._wake()
        self._set_adapter(ON_TOP, adapter)

    def load_weights(self, weights: Weights) -> None:
        if self._is_asleep:
            torch.cuda.empty_cache()  # the engine cannot use what torch holds in reserve
            self._llm.wake_up(["weights"])
        stored = self._source.as_stored(with_tied_copies(weights, self._tied))
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stored})
        if self._is_asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(["kv_cache"])
        self._is_asleep = self._holds_original = False
        if self.holds_adapters:
            self._set_adapter(ON_TOP, None)
        require(self._llm.reset_prefix_cache(), "vLLM kept states that it computed with the previous weights")

    def sample(self, requests: Sequence[Request], decoding: Decoding, progress: Progress) -> list[list[Completion]]:
        engine = self._llm.llm_engine
        require_room(longest_sequence(requests, decoding), engine.model_config.max_model_len, self._remedy_for_length())
        # vLLM would split a group in this way itself, but then report nothing until its longest response ended.
        rows = [(request, request.seed + index) for request in requests for index in range(request.count)]
        for place, (request, seed) in enumerate(rows):
            self._add(place, request, seed, decoding)

        finished: dict[int, Completion] = {}
        tokens = 0
        while engine.has_unfinished_requests():
            finished |= (latest := self._step())
            tokens += sum(len(each.token_ids) for each in latest.values())
            progress(len(finished), tokens)
        in_order = (finished[place] for place in range(len(rows)))
        return [list(islice(in_order, request.count)) for request in requests]

    def take_turns(self, turns: Turns, decoding: Decoding, progress: Progress) -> None:
        """A turn joins the engine as soon as it is ready, and finds the earlier ones in its prefix cache."""
        require_room(turns.longest, self._llm.llm_engine.model_config.max_model_len, self._remedy_for_length())
        under_way: dict[int, NextTurn] = {}
        numbers, finished, tokens = count(), 0, 0
        while not turns.is_over:
            for turn, number in zip(turns.take(turns.count, len(under_way)), numbers, strict=False):
                self._add(number, turn.request, turn.request.seed, replace(decoding, max_tokens=turn.room))
                under_way[number] = turn
            for number, drawn in self._step().items() if under_way else ():
                turns.give(under_way.pop(number), drawn)
                finished, tokens = finished + 1, tokens + len(drawn.token_ids)
            progress(finished, tokens)

    def _add(self, number: int, request: Request, seed: int, decoding: Decoding) -> None:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        lean = {"detokenize": False, "flat_logprobs": True, "output_kind": RequestOutputKind.FINAL_ONLY}
        asked = SamplingParams(seed=seed, **sampling_arguments(decoding, self._end_tokens) | lean)
        prompt, adapter = tokens_input(list(request.prompt_ids)), self._lora_request(use_for(request, self._adapters))
        self._llm.llm_engine.add_request(str(number), prompt, asked, lora_request=adapter)

    def _step(self) -> dict[int, Completion]:
        """The responses that it finishes."""
        finished = {}
        for result in self._llm.llm_engine.step():
            (output,) = result.outputs
            scores = [output.logprobs.logprobs[start] for start in output.logprobs.start_indices]
            finished[int(result.request_id)] = completion(output.token_ids, scores, self._end_tokens)
        return finished

    def sleep(self) -> None:
        if not self._is_asleep:
            # Level 2 drops the weights, which are about to be out of date. Level 1 keeps them in host memory.
            self._llm.sleep(level=1 if self.holds_adapters else 2)
        self._is_asleep = True

    def fingerprint(self) -> str:
        return f"vLLM {self._version}, {json.dumps(self._arguments, sort_keys=True)}"

    def close(self) -> None:
        # Dropping an engine that is asleep would unmap its memory a second time.
        if "_llm" in vars(self):
            self._wake()
            for use in list(self._adapters):
                self._set_adapter(use, None)
        vars(self).pop("_llm", None)

    def _load_original(self, model: PreTrainedModel) -> None:
        self.load_weights(untied_state(model).items())
        self._holds_original = True

    def _wake(self) -> None:
        if self._is_asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up()
        self._is_asleep = False

    def _set_adapter(self, use: str, adapter: Adapter | None) -> None:
        from vllm.lora.request import LoRARequest

        if use in self._adapters:
            folder, request = self._adapters.pop(use)
            self._llm.llm_engine.remove_lora(request.lora_int_id)
            folder.remove()
        if adapter:
            folder = AdapterFolder(adapter, None)
            self._adapters[use] = folder, (request := LoRARequest(folder.name, next(self._adapter_ids), folder.path))
            self._llm.llm_engine.add_lora(request)

    def _lora_request(self, use: str) -> Any:
        return self._adapters[use][1] if use in self._adapters else None

    def _applies(self, plain: PreTrainedModel, like: Adapter, probe_ids: list[int]) -> bool:
        def gap_with(adapter: Adapter, expected: torch.Tensor) -> float:
            self.load_adapter(adapter)
            return self._gap(probe_ids, expected)

        applied = is_applied(plain, like, probe_ids, PROBE_TOLERANCE, gap_with)
        self._set_adapter(ON_TOP, None)
        return applied

    def _gap(self, ids: list[int], expected: torch.Tensor) -> float:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import SamplingParams

        asked = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        (result,) = self._llm.generate(
            [tokens_input(ids)], asked, use_tqdm=False, lora_request=self._lora_request(ON_TOP)
        )
        scores = [result.prompt_logprobs[place][ids[place]].logprob for place in range(1, len(ids))]
        return (torch.tensor(scores) - expected).abs().mean().item()

    def _default_arguments(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        on_gpu, cache_bytes = device.type == "cuda", int(self._cache_bytes(device))
        arguments = {
            "kv_cache_memory_bytes": cache_bytes,
            # With the cache's size given, this only sets how much of the GPU must be free at the start.
            "gpu_memory_utilization": 0.1,
            "enable_sleep_mode": on_gpu,
        }
        if self.offered_adapter and self._engine_args.get("enable_lora"):
            arguments |= room_for(self.offered_adapter)
        if on_gpu:
            cache_tokens = cache_bytes // bytes_per_position(model.config, dtype)
            arguments["max_num_seqs"] = min(sequences_that_fit(cache_tokens, self._longest), MOST_SEQUENCES)
        return arguments | shared_arguments(model, device)

    def _remedy_for_length(self) -> str:
        if longrope_threshold(self._source.config):
            return (
                "above that it uses longrope's long tables for short sequences too, which the trainer does not. "
                "Lower max_tokens, use TorchSampler, or accept that by setting max_model_len in engine_args"
            )
        return "raise the sampler's cache_gib"


@contextmanager
def _rank_variables_for_vllm(device: torch.device) -> Iterator[None]:
    """vLLM reads LOCAL_RANK once, as a GPU's number. Lightning keeps reading it, as an index into trainer.devices."""
    variables = {"RANK": str(rank()), "LOCAL_RANK": str(device.index or 0)}
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)
