"""What VLLMSampler does around vLLM's constructor. tests/vllm_engine starts real engines."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment

import toys
from crt_lightning import CRTError
from crt_lightning.sampling import ModelSource, VLLMSampler


@pytest.mark.parametrize("earlier", [{}, {"RANK": "5", "LOCAL_RANK": "1"}])
def test_vllm_gets_the_devices_number_and_lightning_keeps_its_local_rank(earlier, tmp_path, monkeypatch):
    def engine(*args, **kwargs):
        raise ValueError(f"on device {os.environ['LOCAL_RANK']}")

    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")}
    monkeypatch.setattr(os, "environ", inherited | earlier)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=engine))
    monkeypatch.setattr("crt_lightning.sampling.vllm.engine.dist", SimpleNamespace(is_initialized=lambda: True))
    with pytest.raises(CRTError, match="on device 3"):
        VLLMSampler().start(ModelSource(str(toys.save(tmp_path))), torch.float32, torch.device("cpu", 3))
    assert LightningEnvironment().local_rank() == int(earlier.get("LOCAL_RANK", 0))
    assert {name: os.environ[name] for name in ("RANK", "LOCAL_RANK") if name in os.environ} == earlier
