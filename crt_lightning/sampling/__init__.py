"""Draws responses from the policy and from the frozen reference."""

from crt_lightning._models import ModelSource
from crt_lightning.sampling._protocol import Completion, Request, Sampler, SamplingSettings
from crt_lightning.sampling._server import VLLMServer
from crt_lightning.sampling._torch import TorchSampler
from crt_lightning.sampling._vllm import VLLMSampler

__all__ = [
    "Completion",
    "ModelSource",
    "Request",
    "Sampler",
    "SamplingSettings",
    "TorchSampler",
    "VLLMSampler",
    "VLLMServer",
]
