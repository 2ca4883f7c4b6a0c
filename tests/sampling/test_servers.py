"""What the samplers on servers make of a server's replies. tests/vllm_engine has real ones."""

from pathlib import Path

import pytest
from fake_vllm import FakeServer, sampler_on

import toys
from crt_lightning.models.lora import Adapter, LoraSettings, choose_trained_weights
from crt_lightning.sampling.vllm.adapters import AdapterFolder


@pytest.mark.parametrize(("is_given", "mode"), [(False, 0o700), (True, 0o755)])
def test_weights_and_adapters_are_private_unless_they_go_through_a_weights_dir(is_given, mode, tmp_path):
    weights_dir = tmp_path if is_given else None
    with sampler_on(server := FakeServer(), tmp_path, weights_dir=weights_dir):
        assert server.folder_modes == [mode]
    model, settings = toys.model(), LoraSettings(rank=4)
    choose_trained_weights(model, settings)
    adapter = Adapter({name: each for name, each in model.state_dict().items() if ".lora_" in name}, settings)
    folder = AdapterFolder(adapter, weights_dir)
    assert Path(folder.path).stat().st_mode & 0o777 == mode
    folder.remove()
