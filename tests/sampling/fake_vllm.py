"""A stand-in for vLLM's server, for what a real one on a CPU will not do on demand."""

from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import torch

import toys
from crt_lightning.sampling import ModelSource, VLLMServer


class FakeServer:
    """`replies` override its own, by path. Its probe is wrong, so a sampler needs a wide tolerance."""

    def __init__(self, **replies):
        self.replies = {f"/{name}": reply for name, reply in replies.items()}
        self.label, self.forced_log_prob, self.folder_modes = "default", 0.0, []

    def __call__(self, request):
        path, body = urlsplit(request.path).path, request.body
        if path in self.replies:
            return self.replies[path]
        if path == "/update_weight_version":
            self.label = body["new_version"]
        if path == "/collective_rpc":
            self.folder_modes.append(Path(body["kwargs"]["weights_path"]).stat().st_mode & 0o777)
        if path == "/v1/completions":
            return 200, {"choices": self.choices(body)}
        replies = {
            "/version": {"version": "0.32.0"},
            "/v1/models": {"data": [{"id": "toy", "max_model_len": 10**6}]},
            "/weight_info": {"weight_version": self.label},
            "/reset_prefix_cache": {"success": True},
            "/server_info": {"vllm_config": {"weight_transfer_config": {"backend": "nccl"}}},
            "/get_world_size": {"world_size": 1},
        }
        return 200, replies.get(path)

    def choices(self, body):
        if "prompt_logprobs" in body:
            return [{"prompt_logprobs": [{token: {"logprob": -1.0}} for token in body["prompt"]]}]
        if "allowed_token_ids" in body:
            return [{"logprobs": {"token_logprobs": [self.forced_log_prob]}}]
        return self.responses(body)

    def responses(self, body):
        choice = {"finish_reason": "stop", "token_ids": [body["prompt"][0]], "logprobs": {"token_logprobs": [-1.0]}}
        return [choice] * body["n"]


@contextmanager
def sampler_on(server, folder, **settings):
    source = ModelSource(str(toys.save(folder / "model")))
    with toys.http_server(server) as url, closing(VLLMServer(url, retries=0, tolerance=99, **settings)) as sampler:
        sampler.check(source)
        sampler.start(source, torch.float32, torch.device("cpu"))
        yield sampler
