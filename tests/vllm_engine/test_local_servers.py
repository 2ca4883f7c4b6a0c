"""Servers that a run starts itself, and adapters on them."""

import json
import os
import signal
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning import Callback

import engines
import toys
from crt_lightning import CRTError
from crt_lightning.sampling import LocalVLLMServers, ModelSource

SMALL = ["--kv-cache-memory-bytes=268435456"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return engines.save(tmp_path_factory.mktemp("model"))


def servers_of(process):
    alive = [each for each in process.children() if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in alive if "api_server" in " ".join(each.cmdline())]


class LosesAServer(Callback):
    """It kills one after step 1, and waits after step 3 until that one answers again."""

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        sampler = pl_module.models.sampler
        batch.metrics["check/live"] = len(sampler._roster.live)
        if trainer.global_step == 1 and trainer.is_global_zero:
            os.killpg(servers_of(psutil.Process())[0].pid, signal.SIGKILL)
        deadline = time.monotonic() + 600
        while trainer.global_step == 3 and not all(each.is_healthy() for each in sampler._roster.servers):
            assert time.monotonic() < deadline
            time.sleep(0.5)


class Waits(Callback):
    def on_train_end(self, trainer, pl_module):
        if trainer.is_global_zero:
            Path(trainer.default_root_dir, "waiting").touch()
        time.sleep(600)


def test_a_lora_run_starts_its_servers_restarts_one_and_leaves_none_when_it_is_killed(folder, run, tmp_path):
    sampler = {"devices": [0, 1], "server_args": SMALL, "retries": 0}
    flags = [f"--model.sampler={json.dumps({'class_path': 'LocalVLLMServers', 'init_args': sampler})}"]
    watchers = [toys.entry(f"{__name__}.{name}") for name in ("LosesAServer", "Waits")]
    method = toys.callbacks(*toys.crt(at_latest=4), toys.entry("engines.CheckSwaps"), *watchers)
    process = engines.start_lora_run(folder, run, tmp_path, method, *flags)
    try:
        deadline = time.monotonic() + 1200
        while not (run / "waiting").exists():
            assert process.poll() is None and time.monotonic() < deadline, toys.finish(process)[1]
            time.sleep(0.5)
        trainer = psutil.Process(process.pid)
        started = [each for server in servers_of(trainer) for each in (server, *server.children(recursive=True))]
    finally:
        process.kill()
    assert len(started) >= 4
    _, alive = psutil.wait_procs(started, timeout=30)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
    rows = engines.assert_lora_run_was_in_one_pass(run)
    assert [row["check/live"] for row in rows] == [2, 1, 1, 2, 2, 2]


def assert_only_its_user_can_reach(server):
    assert not server.net_connections("inet")
    family = [server, *server.children(recursive=True)]
    sockets = {Path(each.laddr) for process in family for each in process.net_connections("unix") if each.laddr}
    assert len(sockets) > 1 and not any(each.stat().st_mode & 0o077 for each in sockets)


def test_an_only_server_is_private_is_started_again_if_it_dies_or_sticks_and_is_stopped_by_close(folder):
    def freeze_and_fail(weights):
        for worker in second.children(recursive=True):
            worker.suspend()
        raise CRTError("the transfer has failed")

    with closing(LocalVLLMServers([0], server_args=SMALL, timeout=120, retries=0)) as sampler:
        sampler.start(ModelSource(folder), torch.float32, torch.device("cpu"))
        (first,) = servers_of(psutil.Process())
        assert_only_its_user_can_reach(first)
        first.kill()
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)  # it looks like a zombie before its last thread ends
        sampler.load_weights(engines.model(seed=1).named_parameters())
        engines.assert_holds(sampler, engines.model(seed=1), engines.model())

        (second,) = servers_of(psutil.Process())
        sampler._roster.servers[0].nccl = SimpleNamespace(send=freeze_and_fail, leave=lambda: None)
        sampler.load_weights(engines.model(seed=2).named_parameters())
        engines.assert_holds(sampler, engines.model(seed=2), engines.model(seed=1))
        (third,) = servers_of(psutil.Process())
    assert not (second.is_running() or third.is_running())


def test_a_server_that_cannot_start_is_quoted(folder):
    sampler = LocalVLLMServers([0], server_args=["--no-such-flag"])
    with closing(sampler), pytest.raises(CRTError, match=r"(?s)did not start.*arguments: --no-such-flag"):
        sampler.start(ModelSource(folder), torch.float32, torch.device("cpu"))
