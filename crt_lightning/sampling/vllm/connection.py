"""One vLLM server: what it holds, how it gets other weights, and its responses.

Two checks show what it holds. A label, which is a hash of the weights, catches a restart or another run. A probe text,
whose log-probabilities we work out ourselves, catches weights that never arrived or that came without a label.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from crt_lightning.base.console import warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.http import JsonClient, RequestFailed
from crt_lightning.base.routes import UNIX, is_loopback
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Request
from crt_lightning.sampling.vllm.nccl import NcclGroup, can_use_nccl, own_version
from crt_lightning.sampling.vllm.terms import PROBE, completion, sampling_arguments, sequences_that_fit
from crt_lightning.settings.decoding import Decoding

CONNECTIONS = 128
_SECONDS_TO_SHOW_LIFE = 2.0
_ROUNDING_OF_ZERO = 1e-4


@dataclass(frozen=True)
class Expected:
    label: str
    probe_log_probs: Tensor


class Connection:
    def __init__(self, url: str, timeout: float, retries: int, tolerance: float) -> None:
        url, key = url.rstrip("/").removesuffix("/v1"), os.environ.get("VLLM_API_KEY")
        self._client = JsonClient(url, key, timeout, retries, CONNECTIONS)
        self._once = JsonClient(url, key, timeout, 0, 1)
        self._impatient = JsonClient(url, key, _SECONDS_TO_SHOW_LIFE, 0, 1)
        self.url, self._timeout, self._tolerance = self._client.url, timeout, tolerance
        self.is_local = self.url.startswith(UNIX) or is_loopback(self.url)
        self.nccl: NcclGroup | None = None

    def check(self, model: ModelSource) -> None:
        self._source, self._probe_ids = model, model.tokenizer.encode(PROBE)
        self._read_version()
        with self._reading("its model"):
            served = self._client.get("/v1/models")["data"][0]
            self._name, self.context = served["id"], int(served["max_model_len"])
        try:
            self.label()
        except RequestFailed as error:
            raise CRTError(f"{error}. Start the server with VLLM_SERVER_DEV_MODE=1, so that it takes weights") from None
        self._require_processed_log_probs()
        self._cache_tokens = self._read_cache_tokens()

    def running_at_once(self, longest: int, max_num_seqs: int) -> int:
        """How many responses it works on while the others queue, if none is longer than this with its prompt."""
        return (
            min(sequences_that_fit(self._cache_tokens, longest), max_num_seqs) if self._cache_tokens else max_num_seqs
        )

    def check_again(self, device: torch.device) -> None:
        """After it may have restarted, with other flags or another release, and outside any NCCL group."""
        self._read_version()
        self._require_processed_log_probs()
        self.choose_transfer(device)

    def choose_transfer(self, device: torch.device) -> None:
        """NCCL, if it was started for that and the trainer has a GPU and the same release of vLLM."""
        self.leave_nccl()
        if can_use_nccl(device):
            try:
                self.nccl = self._nccl_group(device)
            except CRTError as error:
                warn(f"the server at {self.url} will read its weights from a folder, and not by NCCL: {error}")

    def _nccl_group(self, device: torch.device) -> NcclGroup | None:
        with self._reading("its config"):
            # This route also lists the server's packages, and fails in an environment that has no pip.
            config = self._once.get("/server_info?config_format=json")["vllm_config"]
            if (config["weight_transfer_config"] or {}).get("backend") != "nccl":
                return None
            workers = self._client.get("/get_world_size")["world_size"]
        # Releases cut the weights into different chunks, so the two ends would hang or load garbage.
        require(self.version == own_version(), f"it runs vLLM {self.version}, and the trainer has {own_version()}")
        return NcclGroup(self._once, workers, device, self._timeout, self.is_local)

    def _read_version(self) -> None:
        with self._reading("its version"):
            self.version = self._client.get("/version")["version"]

    def _read_cache_tokens(self) -> int | None:
        """A server may have been started without metrics, or lie behind a gateway that hides them."""
        with suppress(RequestFailed):
            if found := re.search(r'kv_cache_size_tokens="(\d+)"', self._once.text("/metrics")):
                return int(found[1])
        return None

    def _require_processed_log_probs(self) -> None:
        """By default vLLM reports log-probabilities from before temperature, which would skew the importance weights.

        The probe cannot tell, since a prompt's are always raw. But a token that is the only one allowed has a
        processed log-probability of 0, whatever the model.
        """
        body = {"model": self._name, "prompt": self._probe_ids, "max_tokens": 1, "temperature": 1.0, "logprobs": 0}
        body["allowed_token_ids"] = self._probe_ids[:1]
        with self._reading("the log-probability of a sampled token"):
            (found,) = self._client.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
            is_processed = abs(found) < _ROUNDING_OF_ZERO
        require(
            is_processed,
            f"the server at {self.url} does not report the log-probabilities that it samples from. "
            "Start it with --logprobs-mode processed_logprobs",
        )

    def leave_nccl(self) -> None:
        if self.nccl:
            self.nccl.leave()
        self.nccl = None

    def is_healthy(self) -> bool:
        try:
            self._impatient.get("/health")
        except RequestFailed:
            return False
        return True

    def is_back(self) -> bool:
        """Whether it answers at once, and serves the model that it did."""
        try:
            return self.is_healthy() and bool(self._impatient.get("/v1/models")["data"][0]["id"] == self._name)
        except (RequestFailed, LookupError, TypeError):
            return False

    def require_original(self, expected: Expected) -> None:
        gap = self.gap(expected.probe_log_probs)
        require(
            gap <= self._tolerance,
            f"the server at {self.url} holds {self._name}, whose log-probabilities are {gap:.2f} from those of "
            f"{self._source.name}. Start it with that model",
        )

    def load(self, transfer: Callable[[], None], expected: Expected, meanwhile: str) -> None:
        """`meanwhile` is its label until the weights are whole."""
        self._client.post("/update_weight_version", {"new_version": meanwhile})
        transfer()
        with self._reading("the state of its cache"):
            cleared = self._client.post("/reset_prefix_cache")["success"]
        require(cleared, f"the server at {self.url} is busy with other requests; give each run its own")
        self._client.post("/update_weight_version", {"new_version": expected.label})

    def read_weights(self, folder: str) -> None:
        with explaining_failed_delivery(RequestFailed):
            self._client.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})

    def load_adapter(self, name: str, folder: str) -> None:
        try:
            if not self._holds(name):
                self._client.command("/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder})
        except RequestFailed:
            if not self._holds(name):  # it refuses a second try whose first had arrived
                raise

    def unload_adapter(self, name: str) -> None:
        with suppress(RequestFailed):  # one that is left behind is never asked for
            self._impatient.command("/v1/unload_lora_adapter", {"lora_name": name})

    def _holds(self, adapter: str) -> bool:
        with self._reading("its models"):
            return any(each["id"] == adapter for each in self._client.get("/v1/models")["data"])

    def sample(self, request: Request, decoding: Decoding, adapter: str | None = None) -> list[Completion]:
        if not decoding.temperature and request.count > 1:  # vLLM refuses a group of greedy responses
            return self.sample(replace(request, count=1), decoding, adapter) * request.count
        end_tokens = self._source.end_tokens
        body = {
            "model": adapter or self._name,
            "prompt": list(request.prompt_ids),
            "n": request.count,
            "seed": request.seed,
        }
        body |= sampling_arguments(decoding, end_tokens) | {"return_token_ids": True}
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
                f"the server at {self.url} did not reply with {expected}, as vLLM does "
                f"({type(error).__name__}: {error!s:.100})"
            ) from error

    def verify(self, expected: Expected, adapter: str | None = None) -> None:
        problem = f"the server at {self.url} does not hold the weights that it was given"
        remedy = "Give this run a server to itself, and resume it"
        require(self.label() == expected.label, f"{problem}: it has restarted, or another run has used it. {remedy}")
        gap = self.gap(expected.probe_log_probs, adapter)
        require(gap <= self._tolerance, f"{problem}: its log-probabilities are {gap:.2f} away. {remedy}")

    def label(self) -> str:
        with self._reading("the version of its weights"):
            return str(self._client.get("/weight_info")["weight_version"])

    def gap(self, probe_log_probs: Tensor, adapter: str | None = None) -> float:
        body = {"model": adapter or self._name, "prompt": self._probe_ids, "max_tokens": 1, "prompt_logprobs": 0}
        with self._reading("the log-probabilities of a prompt"):
            positions = self._client.post("/v1/completions", body)["choices"][0]["prompt_logprobs"][1:]
            scores = [found[str(token)]["logprob"] for token, found in zip(self._probe_ids[1:], positions, strict=True)]
            return (torch.tensor(scores) - probe_log_probs).abs().mean().item()


@contextmanager
def explaining_failed_delivery(*failures: type[Exception]) -> Iterator[None]:
    """Of weights through a folder, whether we could not write it or the server could not read it."""
    try:
        yield
    except failures as error:
        raise CRTError(f"cannot pass the server its weights; check weights_dir. {error}") from error
