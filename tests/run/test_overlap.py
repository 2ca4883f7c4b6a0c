import threading
import time

import pytest
import torch
from lightning import Callback

import toys
from crt_lightning.sampling import TorchSampler
from crt_lightning.sampling.interface import BaseRequest
from toys import Spy

pytestmark = pytest.mark.slow
STALE = ["--model.staleness=1", "--model.optimizer.lr=0.02", "--trainer.val_check_interval=2"]


class Remote(TorchSampler):
    is_remote = True


class Merges(TorchSampler):
    """It gets merged weights, and so rounds as `HoldsAdapters` does."""

    shares_base = False


class HoldsAdapters(Merges):
    """As a vLLM engine with LoRA does. It notes how many of each batch's requests were for the base."""

    def start(self, model, dtype, device):
        super().start(model, dtype, device)
        self.base, self.holds_adapters, HoldsAdapters.batches = model.load(dtype).state_dict(), True, []

    def load_adapter(self, adapter):
        self.weights = dict(self.base)
        for name in (name for name in (adapter.weights if adapter else ()) if "lora_A" in name):
            down, up = adapter.weights[name], adapter.weights[name.replace("lora_A", "lora_B")]
            layer, scale = name.replace("lora_A.default.", ""), adapter.settings.alpha / adapter.settings.rank
            self.weights[layer] = torch.addmm(self.base[layer], up, down, alpha=scale)

    def sample(self, requests, settings, progress):
        of_base = [each for each in requests if isinstance(each, BaseRequest)]
        self.batches.append(len(of_base))
        groups = []
        for weights, some in ((self.weights, requests[: len(requests) - len(of_base)]), (self.base, of_base)):
            self.load_weights(weights.items())
            groups += super().sample(some, settings, progress)
        return groups


class Meets(TorchSampler):
    """In the background it goes on only once the update has come to meet it."""

    barrier = threading.Barrier(2, timeout=60)

    def sample(self, requests, settings, progress):
        if threading.current_thread() is not threading.main_thread():
            self.barrier.wait()
        return super().sample(requests, settings, progress)


class FailsInBackground(TorchSampler):
    def sample(self, requests, settings, progress):
        assert threading.current_thread() is threading.main_thread(), "no luck"
        return super().sample(requests, settings, progress)


class KeepsWeights(Callback):
    def on_train_start(self, trainer, pl_module):
        KeepsWeights.models = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        weights = {name: weight.clone() for name, weight in pl_module.models.weights.merged()}
        self.models.append(pl_module.models.source.with_weights(weights, torch.float32))

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step < 5:
            Meets.barrier.wait()


@torch.no_grad()
def gap(model, batch):
    prompt, response = batch.problems[0].prompt_ids, max(batch.responses[0], key=lambda each: len(each.token_ids))
    ids = response.token_ids
    logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return (response.log_probs - (logits / 0.8).log_softmax(1)[range(len(ids)), ids]).abs().max().item()


@pytest.fixture(scope="module")
def whole(toy_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stale") / "run"
    flags = [*STALE, f"--trainer.default_root_dir={folder}", "--model.reference_cache=false"]
    assert toys.main(["fit", f"--config={toy_config}", *flags, "--trainer.callbacks+=toys.Fault"]) == 0
    return folder


def test_each_step_is_sampled_during_the_update_before_it(fit, run, whole):
    watchers = [f"--trainer.callbacks+={name}" for name in (f"{__name__}.KeepsWeights", "toys.Spy")]
    fit(*STALE, f"--model.sampler={__name__}.Meets", *watchers)
    assert [batch.policy_step for batch in Spy.batches] == [0, 0, 1, 2, 3, 4]
    for step, batch in enumerate(Spy.batches):
        assert gap(KeepsWeights.models[batch.policy_step], batch) < 1e-4
        assert not step or gap(KeepsWeights.models[step], batch) > 1e-3
    toys.assert_same_run(run, whole)


@pytest.mark.parametrize("step", [2, 3, 5])
def test_a_resume_is_exact_with_a_batch_drawn_ahead(whole, run, command, step):
    flags = [f"--config={whole}/config.yaml", f"--trainer.default_root_dir={run}"]
    command("fit", *flags, f"--ckpt_path={whole}/checkpoints/step-{step}")
    assert toys.metrics(run)[-(6 - step) :] == toys.metrics(whole)[step:]
    torch.testing.assert_close(toys.weights(run), toys.weights(whole), rtol=0, atol=0)


def test_an_error_in_the_update_saves_the_responses_that_it_was_training_on(whole, run, command, monkeypatch):
    flags = [f"--config={whole}/config.yaml", f"--trainer.default_root_dir={run}", "--checkpoints.every_n_steps=null"]
    monkeypatch.setenv("FAULT", "memory")
    assert "Saved the 2 finished steps" in command("fit", *flags, status=1)
    monkeypatch.delenv("FAULT")
    command("fit", *flags, "--ckpt_path=last")
    toys.assert_same_run(run, whole)


def test_two_ranks_draw_ahead_as_one_does(whole, run):
    flags = [f"--config={whole}/config.yaml", f"--trainer.default_root_dir={run}", "--trainer.devices=2"]
    status, output = toys.run_forked("fit", *flags, ranks=2)
    assert status == 0, output
    names = ("policy/tokens", "policy/staleness", "reference/tokens")
    first, second = ([[*map(row.get, names)] for row in toys.metrics(each)[:4]] for each in (run, whole))
    assert first == second


@pytest.mark.parametrize("flags", [[], STALE])
def test_a_remote_reference_is_drawn_early_and_nothing_else_changes(fit, run, unbroken, whole, flags):
    fit(f"--model.reference_sampler={__name__}.Remote", *flags)
    toys.assert_same_run(run, whole if flags else unbroken)
    assert ["time/reference_early" in row for row in toys.read_rows(run / "metrics.jsonl")] == [False] + [True] * 5


@pytest.mark.parametrize("flags", [[], ["--model.staleness=1"]])
def test_drawing_the_base_in_the_policys_pass_changes_nothing_else_even_across_a_resume(fit, run, command, flags):
    lora, apart, resumed = (
        ["--model.lora.rank=2", "--model.optimizer.lr=0.02", *flags],
        run.with_name("apart"),
        run.with_name("resumed"),
    )
    fit(*lora, f"--model.sampler={__name__}.Merges", into=apart)
    fit(*lora, f"--model.sampler={__name__}.HoldsAdapters")
    toys.assert_same_run(run, apart)
    together = [row["step"] for row in toys.read_rows(run / "metrics.jsonl") if "time/reference_early" in row]
    stage_one = [row["step"] for row in toys.metrics(run) if row["crt/stage"] == 1]
    assert together == stage_one[1:] and len(together) <= sum(map(bool, HoldsAdapters.batches)) <= len(stage_one)
    again = [f"--config={run}/config.yaml", f"--trainer.default_root_dir={resumed}"]
    command("fit", *again, f"--ckpt_path={run}/checkpoints/step-2")
    assert toys.metrics(resumed)[-4:] == toys.metrics(run)[2:]


class Slow(TorchSampler):
    is_sampling = False

    def load_weights(self, weights):
        assert not self.is_sampling
        super().load_weights(weights)

    def sample(self, requests, settings, progress):
        self.is_sampling = True
        time.sleep(0.3 * (threading.current_thread() is not threading.main_thread()))
        groups = super().sample(requests, settings, progress)
        self.is_sampling = False
        return groups


class RollsOutInTheUpdate(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        pl_module.collector.held_out_batch(trainer.job.regimen.default)


def test_a_callback_that_samples_during_the_update_waits_its_turn(fit, run, whole):
    fit(*STALE, f"--model.sampler={__name__}.Slow", f"--trainer.callbacks+={__name__}.RollsOutInTheUpdate")
    toys.assert_same_run(run, whole)


def test_a_failure_in_the_background_is_drawn_again(fit, run, unbroken):
    assert "will be done again: no luck" in fit("--model.staleness=1", f"--model.sampler={__name__}.FailsInBackground")
    toys.assert_same_run(run, unbroken)


def test_staleness_needs_its_correction(fit):
    assert "importance_cap" in fit("--model.staleness=1", "--model.loss.importance_cap=null", status=1)


class CountsRequests(TorchSampler):
    def start(self, model, dtype, device):
        super().start(model, dtype, device)
        CountsRequests.batches = []

    def sample(self, requests, settings, progress):
        self.batches.append(len(requests))
        return super().sample(requests, settings, progress)


def assert_same_but_for_rounding(run, expected):
    for row, wanted in zip(toys.metrics(run), toys.metrics(expected), strict=True):
        assert row == pytest.approx(wanted, abs=1e-4)
    torch.testing.assert_close(toys.weights(run), toys.weights(expected), rtol=0, atol=0)


@pytest.mark.parametrize("flags", [[], STALE, ["--model.serving.temperature=0.5", "--config=methods/crt_steady"]])
def test_steps_share_a_batch_of_the_reference_and_only_rounding_changes(fit, run, flags):
    flags, apart = [*flags, "--model.reference_cache=false"], run.with_name("apart")
    fit(*flags, "--model.reference_steps=1", into=apart)
    fit(*flags, "--model.reference_steps=4")
    assert_same_but_for_rounding(run, apart)


def test_a_shared_batch_ends_with_the_run_and_is_drawn_again_after_a_switch_or_a_resume(fit, run, command):
    counted = [f"--model.reference_sampler={__name__}.CountsRequests", "--model.reference_cache=false"]
    fit(*counted, "--model.reference_steps=4", toys.callbacks(*toys.crt(at_latest=2)), "--trainer.callbacks+=toys.Spy")
    problems = len(Spy.batches[0].problems)
    assert CountsRequests.batches == [4 * problems, 2 * problems, 2 * problems]
    assert not any("time/reference_early" in row for row in toys.read_rows(run / "metrics.jsonl"))
    again = [f"--config={run}/config.yaml", f"--trainer.default_root_dir={run.with_name('resumed')}"]
    command("fit", *again, f"--ckpt_path={run}/checkpoints/step-3")
    assert CountsRequests.batches == [2 * problems, 2 * problems]
    assert toys.metrics(run.with_name("resumed"))[-3:] == toys.metrics(run)[3:]


def test_two_ranks_share_a_batch_of_the_reference_as_one_does(toy_config, run, unbroken):
    flags = [f"--config={toy_config}", f"--trainer.default_root_dir={run}", "--trainer.devices=2"]
    status, output = toys.run_forked("fit", *flags, "--model.reference_steps=4", ranks=2)
    assert status == 0, output
    first, second = ([row["reference/tokens"] for row in toys.metrics(each)[:4]] for each in (run, unbroken))
    assert first == second


def test_a_reference_on_its_own_servers_is_drawn_a_step_at_a_time(fit, run, unbroken):
    fit(f"--model.reference_sampler={__name__}.Remote", "--model.reference_steps=4")
    toys.assert_same_run(run, unbroken)


def test_an_error_after_the_reference_was_read_keeps_it_in_the_policys_pass(fit, run, command, monkeypatch):
    flags = ["--model.lora.rank=2", f"--model.sampler={__name__}.HoldsAdapters", "--trainer.callbacks+=toys.Fault"]
    monkeypatch.setenv("FAULT", "memory")
    fit(*flags, "--checkpoints.every_n_steps=null", status=1)
    monkeypatch.delenv("FAULT")
    command("fit", f"--config={run}/config.yaml", "--ckpt_path=last")
    assert "time/reference_early" in toys.read_rows(run / "metrics.jsonl")[2]


class FreezesInTheUpdate(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if trainer.global_step == 2:
            pl_module.freeze_reference()


def test_the_bases_responses_do_not_pass_for_those_of_a_reference_frozen_meanwhile(fit, run):
    flags = [*STALE, "--model.lora.rank=2", "--config=methods/crt_steady"]
    flags += ["--model.reference_steps=1", f"--trainer.callbacks+={__name__}.FreezesInTheUpdate"]
    fit(*flags, f"--model.sampler={__name__}.Merges", into=run.with_name("apart"))
    fit(*flags, f"--model.sampler={__name__}.HoldsAdapters")
    toys.assert_same_run(run, run.with_name("apart"))
