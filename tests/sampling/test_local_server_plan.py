"""What LocalVLLMServers decides before it starts anything. tests/vllm_engine starts real ones."""

import os
import signal
import sys
from contextlib import closing

import pytest
import torch

import toys
from crt_lightning import CRTError, GRPOModule
from crt_lightning.sampling import LocalVLLMServers, ModelSource
from crt_lightning.sampling.vllm.local import _ServerProcess


class Launched(Exception):
    pass


def launched(sampler, tmp_path, monkeypatch, gpu=0):
    """Each server's GPUs and flags, on a machine that shows five."""
    seen = []

    class Process:
        def __init__(self, gpus, flags):
            self.url = f"unix://{tmp_path}/{len(seen)}"
            seen.append((gpus, flags))

        ask_to_stop = clean_up = lambda self: None

    def stop(servers):
        raise Launched

    monkeypatch.setattr("crt_lightning.sampling.vllm.local._ServerProcess", Process)
    monkeypatch.setattr(sampler, "_wait_for", stop)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,GPU-a,GPU-b")
    with closing(sampler), pytest.raises(Launched):
        sampler.start(ModelSource(str(toys.save(tmp_path))), torch.bfloat16, torch.device("cuda", gpu))
    return seen


def test_devices_are_counted_among_the_visible_ones(tmp_path, monkeypatch):
    first, second = launched(LocalVLLMServers([1, 2, 3, 4], 2, ["--max-num-seqs=8"]), tmp_path, monkeypatch)
    assert (first[0], second[0]) == ("6,5", "GPU-a,GPU-b")
    assert {"--tensor-parallel-size=2", "--dtype=bfloat16", "--max-num-seqs=8"} < set(first[1])


@pytest.mark.parametrize(("flags", "most"), [([], 512), (["--max-num-seqs=8"], 8), (["--max_num_seqs", "900"], 900)])
def test_the_run_and_its_servers_agree_on_the_most_sequences(flags, most, tmp_path, monkeypatch):
    ((_, given),) = launched(sampler := LocalVLLMServers([1], server_args=flags), tmp_path, monkeypatch)
    assert f"--max-num-seqs={most}" in given and sampler._max_num_seqs == most


@pytest.mark.parametrize(("devices", "cause"), [([1, 2], "both the trainer's and the sampler's"), ([5], "GPUs 0 to 4")])
def test_a_gpu_that_is_taken_or_missing_is_refused(devices, cause, tmp_path, monkeypatch):
    with pytest.raises(CRTError, match=cause):
        launched(LocalVLLMServers(devices), tmp_path, monkeypatch, gpu=2)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: LocalVLLMServers([]), "must list"),
        (lambda: LocalVLLMServers([1, 1]), "must list"),
        (lambda: LocalVLLMServers([1, 2, 3], 2), "cannot be split"),
        (lambda: LocalVLLMServers([1], server_args=["--host", "0.0.0.0"]), "cannot set --host"),
        (lambda: LocalVLLMServers([1], server_args=["--uds=/tmp/open"]), "cannot set --uds"),
        (lambda: GRPOModule("x", sampler=LocalVLLMServers([1, 2]), reference_sampler=LocalVLLMServers([2])), "twice"),
    ],
)
def test_bad_settings_are_refused(build, cause):
    with pytest.raises(CRTError, match=cause):
        build()


def test_server_args_key_the_cache_since_they_can_change_the_responses():
    assert (
        LocalVLLMServers([1]).fingerprint() != LocalVLLMServers([1], server_args=["--quantization=fp8"]).fingerprint()
    )


def test_a_server_is_asked_to_stop_even_if_a_forked_process_holds_its_pipe(tmp_path, monkeypatch):
    (server := tmp_path / "server").write_text("#!/bin/sh\nexec sleep 60\n")
    server.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(server))
    process = _ServerProcess("", [])
    with os.fdopen(os.dup(process._process.stdin.fileno())):
        process.ask_to_stop()
        assert process._process.wait(30) == -signal.SIGTERM
        process.clean_up()
