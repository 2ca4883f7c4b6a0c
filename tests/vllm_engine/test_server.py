import os
import re
import signal
import time
from contextlib import closing

import pytest
import torch
import urllib3
from safetensors.torch import save_file

import engines
import toys
from crt_lightning import CRTError, GRPOModule, ProblemDataModule, Trainer
from crt_lightning.callbacks import TokenPrice
from crt_lightning.models.lora import Adapter, choose_trained_weights
from crt_lightning.module import OptimizerSettings
from crt_lightning.sampling import ModelSource, SamplingSettings, VLLMServer
from crt_lightning.sampling.vllm.connection import Connection
from crt_lightning.sampling.vllm.nccl import NcclGroup
from crt_lightning.settings.update import LoraSettings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return engines.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def url(serve, folder):
    return serve(folder, "float32")


@pytest.fixture(scope="module")
def equipped(serve, folder):
    transfer = ['--weight-transfer-config={"backend": "nccl"}', "--worker-extension-cls=tcp_for_nccl.Extension"]
    return serve(folder, "float32", "--enable-lora", *transfer)


def adapter():
    model, settings = engines.model(), LoraSettings(rank=4)
    choose_trained_weights(model, settings)
    return Adapter({name: each for name, each in model.state_dict().items() if ".lora_" in name}, settings)


def started(url, folder, offered=None):
    sampler, source = VLLMServer(url), ModelSource(folder)
    sampler.offer(offered)
    sampler.check(source)
    sampler.start(source, torch.float32, torch.device("cpu"))
    return sampler


def post(url, **body):
    assert urllib3.request("POST", url, json=body, timeout=300).status == 200


def test_the_server_takes_new_weights_and_a_later_run_puts_the_first_back(url, folder):
    sampler, first, later = started(url, folder), engines.model(), engines.model(seed=1)
    engines.assert_holds(sampler, first, later)
    sampler.load_weights(later.named_parameters())
    engines.assert_holds(sampler, later, first)
    engines.assert_holds(started(f"{url}/v1/", folder), first, later)
    with pytest.raises(CRTError, match="another run has used it"):
        engines.sample(sampler)


def test_seeds_end_tokens_and_the_cap(url, folder):
    engines.assert_samples_as_asked(started(url, folder), ModelSource(folder))


def test_the_size_of_a_servers_cache_is_read(url, folder):
    (server,) = started(url, folder)._roster.servers
    tokens = 2**29 // (2 * 2 * 64 * 4)  # two layers of keys and values, with one head of 64 float32 numbers
    assert server.running_at_once(4096, 512) == tokens // 4096


def test_a_server_started_with_another_model_is_refused(url, folder, tmp_path):
    started(url, folder)
    post(f"{url}/update_weight_version", new_version="default")
    with pytest.raises(CRTError, match="Start it with that model"):
        started(url, engines.save(tmp_path, seed=1))


def test_a_server_in_vllms_default_logprobs_mode_is_refused(serve, folder):
    raw = serve(folder, "float32", "--logprobs-mode=raw_logprobs")
    try:
        with pytest.raises(CRTError, match="Start it with --logprobs-mode processed_logprobs"):
            started(raw, folder)
    finally:
        os.killpg(serve.processes[raw].pid, signal.SIGKILL)


def test_weights_that_change_under_the_same_label_are_detected(url, folder, tmp_path):
    sampler = started(url, folder)
    save_file({name: w.clone() for name, w in engines.model(1).state_dict().items()}, tmp_path / "model.safetensors")
    post(f"{url}/collective_rpc", method="reload_weights", kwargs={"weights_path": str(tmp_path)})
    with pytest.raises(CRTError, match="does not hold the weights that it was given: its log-probabilities"):
        engines.sample(sampler)


def test_a_server_that_takes_no_adapters_gets_merged_weights(url, folder, capsys):
    assert not started(url, folder, adapter()).holds_adapters
    assert "whole merged weights" in capsys.readouterr().err


def test_an_adapter_that_is_applied_only_in_part_is_found_out(equipped, folder, monkeypatch, capsys):
    assert started(equipped, folder, adapter()).holds_adapters
    save = Adapter.save

    def save_without_mlp(self, path):
        save(Adapter({name: each for name, each in self.weights.items() if "mlp" not in name}, self.settings), path)

    monkeypatch.setattr(Adapter, "save", save_without_mlp)
    assert not started(equipped, folder, adapter()).holds_adapters
    assert "with a trial adapter" in capsys.readouterr().err


def test_an_adapter_that_has_gone_is_not_replaced_by_the_base(equipped, folder):
    sampler = started(equipped, folder, adapter())
    sampler.load_adapter(adapter())
    name = urllib3.request("GET", f"{equipped}/v1/models").json()["data"][-1]["id"]
    post(f"{equipped}/v1/unload_lora_adapter", lora_name=name)
    with pytest.raises(CRTError, match="404"):
        engines.sample(sampler)


def test_an_adapter_goes_on_the_original_whatever_was_loaded_before(equipped, folder):
    sampler, later = started(equipped, folder, adapter()), engines.model(seed=1)
    sampler.load_weights(later.named_parameters())
    engines.assert_holds(sampler, later, engines.model())
    sampler.load_adapter(None)
    engines.assert_holds(sampler, engines.model(), later)


def test_a_server_that_cannot_join_by_nccl_reads_a_folder(url, folder, monkeypatch, capsys):
    def pretend(self, device):
        self.nccl = NcclGroup(self._once, 1, device, 600, is_local=True)

    monkeypatch.setattr(Connection, "choose_transfer", pretend)
    monkeypatch.setattr(
        "vllm.distributed.weight_transfer.nccl_engine.open_trainer_endpoint", lambda _: time.sleep(3600)
    )
    sampler, later = started(url, folder), engines.model(seed=1)
    assert "will read its weights from a folder" in capsys.readouterr().err
    sampler.load_weights(later.named_parameters())
    engines.assert_holds(sampler, later, engines.model())


def test_a_dropped_server_asks_for_weights_when_it_is_back(equipped, url, folder):
    sampler = started([equipped, url], folder)
    assert not sampler.wants_weights_again()
    post(f"{url}/update_weight_version", new_version="default")
    engines.sample(sampler)
    assert len(sampler._roster.live) == 1 and sampler.wants_weights_again()
    sampler.load_weights(engines.model().named_parameters())
    engines.assert_holds(sampler, engines.model(), engines.model(seed=1))
    assert len(sampler._roster.live) == 2


def test_weights_go_through_vllms_transfer_engine_where_the_server_has_one(equipped, url, folder, monkeypatch):
    import tcp_for_nccl  # noqa: F401

    monkeypatch.setattr("crt_lightning.sampling.vllm.connection.can_use_nccl", lambda device: True)
    first, later, read = engines.model(), engines.model(seed=1), []
    read_weights = Connection.read_weights
    monkeypatch.setattr(
        Connection, "read_weights", lambda self, path: read.append(self.url) or read_weights(self, path)
    )
    for _ in range(2):  # a later run joins the server anew
        with closing(started([equipped, url], folder)) as sampler:
            engines.assert_holds(sampler, first, later)
            sampler.load_weights(later.named_parameters())
            engines.assert_holds(sampler, later, first)
            assert len(sampler._roster.live) == 2
    assert read == [url] * 4


def test_two_servers_train_a_policy_through_a_kill_and_a_resume(serve, url, folder, run):
    started(url, folder)  # the last test left other weights under a label of ours
    doomed = serve(folder, "float32")
    rows = [{"question": f"{n} + 1", "answer": "1"} for n in range(32)]

    class KillsAServer(TokenPrice):
        def on_after_backward(self, trainer, pl_module):
            if trainer.global_step == 2 and serve.processes[doomed].poll() is None:
                os.killpg(serve.processes[doomed].pid, signal.SIGKILL)
                serve.processes[doomed].wait()

    def fit(urls, steps, **resuming):
        sampler = VLLMServer(urls, retries=0)
        settings = {"sampling": SamplingSettings(24, 1.0), "optimizer": OptimizerSettings(lr=3e-3), "staleness": 1}
        model = GRPOModule(folder, group_size=8, compute_dtype="float32", sampler=sampler, **settings)
        data = ProblemDataModule(
            train_files=rows, batch_size=8, val_size=0, system_prompt=None, user_prompt="{question}"
        )
        Trainer(default_root_dir=run, max_steps=steps, callbacks=[KillsAServer()]).fit(model, data, **resuming)

    def tokens_of(server):
        metrics = urllib3.request("GET", f"{server}/metrics").data.decode()
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", metrics, re.MULTILINE)[1])

    fit([url, doomed], 2)
    assert tokens_of(doomed) > 200
    fit([url, doomed], 6, ckpt_path="last")
    assert serve.processes[doomed].poll() is not None
    fit([url], 10, ckpt_path="last")
    steps = toys.metrics(run)
    assert [row["policy/responses"] for row in steps] == [64] * 10
    assert [row["step"] for row in steps if "policy/staleness" not in row] == [1, 3, 7]
    assert max(row["train/sampler_gap"] for row in steps if "policy/staleness" not in row) < 1e-3
    assert steps[-1]["policy/length"] < 0.7 * steps[0]["policy/length"]
