"""What the samplers on servers make of a server's replies. tests/vllm_engine has real ones."""

import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from fake_vllm import FakeServer, sampler_on

import toys
from crt_lightning import CRTError
from crt_lightning.models.lora import Adapter, choose_trained_weights
from crt_lightning.sampling import Decoding, Request
from crt_lightning.sampling.vllm.adapters import AdapterFolder
from crt_lightning.sampling.vllm.nccl import NcclGroup
from crt_lightning.settings.update import LoraSettings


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


@pytest.mark.parametrize("reported", [-2.3, 0.7])  # raw log-probabilities, and logits
def test_a_server_that_reports_other_values_than_it_samples_from_is_refused(reported, tmp_path):
    server = FakeServer()
    server.forced_log_prob = reported
    with pytest.raises(CRTError, match="--logprobs-mode processed_logprobs"), sampler_on(server, tmp_path):
        pass
    assert not server.folder_modes


def test_so_is_one_that_has_restarted_in_that_mode(tmp_path):
    with sampler_on(server := FakeServer(), tmp_path) as sampler:
        server.label, server.forced_log_prob = "default", -2.3
        with pytest.raises(CRTError, match="--logprobs-mode processed_logprobs"):
            sampler.load_weights(toys.model(seed=1).named_parameters())


@pytest.fixture
def sent_by_nccl(monkeypatch):
    """The trainer seems to have a GPU and vLLM 0.32.0."""
    sent = []
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.32.0"))
    monkeypatch.setattr("crt_lightning.sampling.vllm.connection.can_use_nccl", lambda device: True)
    monkeypatch.setattr(NcclGroup, "send", lambda self, weights: sent.append(weights))
    return sent


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ({"version": (200, {"version": "0.35.0"})}, "it runs vLLM 0.35.0, and the trainer has 0.32.0"),
        ({"server_info": (500, "no pip")}, "answered 500"),
    ],
)
def test_a_server_of_another_release_or_with_no_config_reads_a_folder(replies, cause, sent_by_nccl, tmp_path, capsys):
    with sampler_on(server := FakeServer(**replies), tmp_path):
        assert (len(sent_by_nccl), len(server.folder_modes)) == (0, 1)
    assert cause in capsys.readouterr().err


def test_a_server_that_restarts_in_another_release_leaves_nccl(sent_by_nccl, tmp_path):
    with sampler_on(server := FakeServer(), tmp_path) as sampler:
        assert (len(sent_by_nccl), len(server.folder_modes)) == (1, 0)
        server.label, server.replies["/version"] = "default", (200, {"version": "0.35.0"})
        sampler.load_weights(toys.model(seed=1).named_parameters())
        assert (len(sent_by_nccl), len(server.folder_modes)) == (1, 1)


class Counting(FakeServer):
    """Holds its replies until as many responses as `expected` are asked for, and a little longer to see any more."""

    def __init__(self, expected, **replies):
        super().__init__(**replies)
        self.expected, self.awaited, self.most = expected, 0, 0
        self.lock, self.is_full = threading.Lock(), threading.Event()

    def responses(self, body):
        with self.lock:
            self.awaited += body["n"]
            self.most = max(self.most, self.awaited)
            if self.awaited >= self.expected:
                self.is_full.set()
        assert self.is_full.wait(30)
        time.sleep(0.05)
        with self.lock:
            self.awaited -= body["n"]
        return super().responses(body)


def cache_of(tokens):
    return {"metrics": (200, f'vllm:cache_config_info{{block_size="16",kv_cache_size_tokens="{tokens}"}} 1.0'.encode())}


@pytest.mark.parametrize(
    ("replies", "max_num_seqs", "max_tokens", "ranks", "expected"),
    [
        (cache_of(8 * 4096), 512, 32_768, 1, 16),
        (cache_of(8 * 4096), 512, 2047, 1, 32),
        (cache_of(8 * 4096), 512, 2047, 4, 8),
        (cache_of(10**9), 6, 100, 1, 12),
        ({"metrics": (404, None)}, 6, 100, 1, 12),
        (cache_of(1), 512, 100, 1, 4),
    ],
)
def test_a_server_is_asked_for_twice_what_it_runs_at_once(
    replies, max_num_seqs, max_tokens, ranks, expected, tmp_path, monkeypatch
):
    requests = [Request([place % 10], 4, place) for place in range(20)]
    with sampler_on(server := Counting(expected, **replies), tmp_path, max_num_seqs=max_num_seqs) as sampler:
        monkeypatch.setattr("crt_lightning.sampling.vllm.server.world_size", lambda: ranks)
        groups = sampler.sample(requests, Decoding(max_tokens), lambda *_: None)
    assert [[each.token_ids.tolist() for each in group] for group in groups] == [
        [request.prompt_ids] * 4 for request in requests
    ]
    assert server.most == expected
