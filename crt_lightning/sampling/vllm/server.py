"""A vLLM server that holds the frozen reference.

Two checks show what it holds. A label, which is a hash of the weights, catches a restart or another run. A probe text,
whose log-probabilities we work out ourselves, catches weights that never arrived or that came without a label.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import status
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.http import JsonClient, RequestFailed
from crt_lightning.base.ranks import on_first_rank
from crt_lightning.base.seeds import digest
from crt_lightning.models.architecture import fingerprint
from crt_lightning.models.files import Weights
from crt_lightning.models.sharding import kept_by_first_rank
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Progress, Request, Sampler, SamplingSettings
from crt_lightning.sampling.vllm.terms import (
    PROBE,
    PROBE_TOLERANCE,
    completion,
    probe_log_probs,
    require_room,
    sampling_arguments,
)

_CONNECTIONS = 128


@dataclass(frozen=True)
class _Expected:
    label: str
    probe_log_probs: Tensor


class VLLMServer(Sampler):
    """Samples the reference on a vLLM server that this run has to itself. Any key comes from $VLLM_API_KEY.

    Args:
        url: The server's address, such as http://127.0.0.1:8000.
        weights_dir: A folder that the server sees under the same path, through which it gets weights.
            null is the temporary folder, for a server on this machine.
        timeout: Seconds to wait for one problem's responses, the server's queue included.
        retries: Further tries after a request fails.
        tolerance: The mean difference in log-probability that rounding may explain.
    """

    follows_decoding = True

    def __init__(
        self,
        url: str,
        weights_dir: str | None = None,
        timeout: float = 1800.0,
        retries: int = 4,
        tolerance: float = PROBE_TOLERANCE,
    ) -> None:
        self._client = JsonClient(
            url.rstrip("/").removesuffix("/v1"), os.environ.get("VLLM_API_KEY"), timeout, retries, _CONNECTIONS
        )
        self._folder, self._tolerance = weights_dir and Path(weights_dir).expanduser().absolute(), tolerance
        require(tolerance > 0, "the server's tolerance must be above 0")
        require(not self._folder or self._folder.is_dir(), f"the server's weights_dir {weights_dir} is not a folder")
        # A folder that the server cannot see kills its engine.
        require(
            weights_dir or urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1"),
            "a server on another machine needs weights_dir: a folder that both machines see under the same path",
        )

    def check(self, model: ModelSource) -> None:
        with self._reading("its version and model"):
            self._version = self._client.get("/version")["version"]
            served = self._client.get("/v1/models")["data"][0]
            self._name, self._context = served["id"], int(served["max_model_len"])
        try:
            self._label()
        except RequestFailed as error:
            raise CRTError(f"{error}. Start the server with VLLM_SERVER_DEV_MODE=1, so that it takes weights") from None

    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        self._source, self._dtype, self._probe_ids = model, dtype, model.tokenizer.encode(PROBE)
        self._family = f"crt-lightning:{digest(str(model.skeleton(dtype)))}:"
        self._expected = on_first_rank(self._take_over)

    def load_weights(self, weights: Weights) -> None:
        kept = kept_by_first_rank(weights)
        self._expected = on_first_rank(lambda: self._send(self._source.with_weights(kept, self._dtype)))

    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, progress: Progress
    ) -> list[list[Completion]]:
        require_room(requests, settings, self._context, "raise the server's --max-model-len")
        self._verify(self._expected)
        threads = ThreadPoolExecutor(_CONNECTIONS)
        try:
            groups = [threads.submit(self._sample_group, request, settings) for request in requests]
            finished = tokens = 0
            for group in as_completed(groups):
                finished += len(group.result())
                tokens += sum(len(response.token_ids) for response in group.result())
                progress(finished, tokens)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        self._verify(self._expected)
        return [group.result() for group in groups]

    def sleep(self) -> None:
        """Its memory is not the trainer's."""

    def fingerprint(self) -> str:
        return f"vLLM server {self._version}"

    def close(self) -> None:
        """The server is the user's to stop."""

    def _take_over(self) -> _Expected:
        """Send weights now, although it has them, so that a run does not find out at its switch that it cannot."""
        model = self._source.load(self._dtype)
        # Another architecture's weights would kill the engine. What an earlier run left is safe to replace.
        if not self._label().startswith(self._family):
            gap = self._gap(self._expect(model))
            require(
                gap <= self._tolerance,
                f"the server at {self._client.url} holds {self._name}, whose log-probabilities are {gap:.2f} from "
                f"those of {self._source.name}. Start it with that model",
            )
        return self._send(model, even_if_held=True)

    def _send(self, model: PreTrainedModel, even_if_held: bool = False) -> _Expected:
        expected = self._expect(model)
        if even_if_held or self._label() != expected.label:
            status("sending the reference to its server")
            self._client.post("/update_weight_version", {"new_version": f"{self._family}loading"})
            stored = self._source.as_stored(model.state_dict().items())
            # Copies, since a tied head and each expert's weight share their memory with other tensors.
            self._reload({name: weight.clone(memory_format=torch.contiguous_format) for name, weight in stored})
            with self._reading("the state of its cache"):
                cleared = self._client.post("/reset_prefix_cache")["success"]
            require(cleared, f"the server at {self._client.url} is busy with other requests; give each run its own")
            self._client.post("/update_weight_version", {"new_version": expected.label})
        self._verify(expected)
        return expected

    def _reload(self, weights: dict[str, Tensor]) -> None:
        try:
            with TemporaryDirectory(prefix="crt-reference-", dir=self._folder or None) as folder:
                save_file(weights, file := Path(folder, "model.safetensors"))
                for path in (file, file.parent):  # the server may run as another user
                    path.chmod(0o755)
                self._client.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        except (OSError, SafetensorError, RequestFailed) as error:
            raise CRTError(f"cannot pass the server its weights; check weights_dir. {error}") from error

    def _sample_group(self, request: Request, settings: SamplingSettings) -> list[Completion]:
        if not settings.temperature and request.count > 1:  # vLLM refuses a group of greedy responses
            return self._sample_group(replace(request, count=1), settings) * request.count
        end_tokens = self._source.end_tokens
        body = {"model": self._name, "prompt": list(request.prompt_ids), "n": request.count, "seed": request.seed}
        body |= sampling_arguments(settings, end_tokens) | {"return_token_ids": True}
        with self._reading("token ids and their log-probabilities"):
            choices = self._client.post("/v1/completions", body)["choices"]
            whole = [choice for choice in choices if choice["finish_reason"] in ("stop", "length")]
            require(len(whole) == request.count, f"the server finished {len(whole)} of {request.count} responses")
            group = [completion(each["token_ids"], each["logprobs"]["token_logprobs"], end_tokens) for each in whole]
            if not all(map(self._is_sound, group)):
                raise ValueError("they are out of range, or differ in number")
        return group

    def _is_sound(self, response: Completion) -> bool:
        ids, vocabulary = response.token_ids, self._source.config.get_text_config().vocab_size
        fits = ids.dtype == torch.int64 and ids.ndim == 1 and ids.shape == response.log_probs.shape
        return fits and bool(((ids >= 0) & (ids < vocabulary) & response.log_probs.isfinite()).all())

    @contextmanager
    def _reading(self, expected: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, RuntimeError) as error:  # torch raises the last for a null
            raise CRTError(
                f"the server at {self._client.url} did not reply with {expected}, as vLLM does "
                f"({type(error).__name__}: {error!s:.100})"
            ) from error

    def _expect(self, model: PreTrainedModel) -> _Expected:
        return _Expected(self._family + fingerprint(model), probe_log_probs(model, self._probe_ids))

    def _verify(self, expected: _Expected) -> None:
        problem = f"the server at {self._client.url} does not hold the reference"
        remedy = "Give this run a server to itself, and resume it"
        require(self._label() == expected.label, f"{problem}: it has restarted, or another run has used it. {remedy}")
        gap = self._gap(expected)
        require(gap <= self._tolerance, f"{problem}: its log-probabilities are {gap:.2f} away. {remedy}")

    def _label(self) -> str:
        with self._reading("the version of its weights"):
            return str(self._client.get("/weight_info")["weight_version"])

    def _gap(self, expected: _Expected) -> float:
        body = {"model": self._name, "prompt": self._probe_ids, "max_tokens": 1, "prompt_logprobs": 0}
        with self._reading("the log-probabilities of a prompt"):
            positions = self._client.post("/v1/completions", body)["choices"][0]["prompt_logprobs"][1:]
            scores = [found[str(token)]["logprob"] for token, found in zip(self._probe_ids[1:], positions, strict=True)]
            return (torch.tensor(scores) - expected.probe_log_probs).abs().mean().item()
