"""Draws responses from the policy and from the frozen reference."""

from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Request, Sampler
from crt_lightning.sampling.torch.sampler import TorchSampler
from crt_lightning.sampling.vllm.engine import VLLMSampler
from crt_lightning.sampling.vllm.local import LocalVLLMServers
from crt_lightning.sampling.vllm.server import VLLMServer
from crt_lightning.settings.decoding import Decoding, SamplingSettings, ServingSettings

__all__ = [
    "Completion",
    "Decoding",
    "LocalVLLMServers",
    "ModelSource",
    "Request",
    "Sampler",
    "SamplingSettings",
    "ServingSettings",
    "TorchSampler",
    "VLLMSampler",
    "VLLMServer",
]
