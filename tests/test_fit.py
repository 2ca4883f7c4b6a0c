"""Whole runs of a toy model."""

import json
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaAttention

import toys
from crt_lightning.base.markdown import verbatim
from crt_lightning.sampling import TorchSampler
from toys import Spy, callbacks, entry

BREVITY = callbacks(entry("toys.Brevity"), entry("toys.Spy"))
NAMES = """step policy/accuracy policy/length reference/accuracy reference/length crt/stage crt/violated
crt/violation_rate crt/gap policy/truncated reference/truncated train/no_signal train/grad_norm time/step"""


def test_the_run_folder(unbroken):
    rows = toys.read_rows(unbroken / "metrics.jsonl")
    assert [(row["step"], row["crt/stage"]) for row in rows] == list(enumerate([1, 1, 1, 2, 2, 2], 1))
    assert all(set(NAMES.split()) <= set(row) for row in rows)
    summary = json.loads((unbroken / "summary.json").read_text())
    assert (summary["switched_after"], summary["switch_forced"], summary["problems"]) == (3, True, 10)
    assert summary["before"]["length"] != summary["after"]["length"]
    assert 0 < summary["before"]["accuracy"] < 1
    assert sorted(path.name for path in (unbroken / "samples").iterdir()) == [f"step-{n}.jsonl" for n in (1, 5, 6)]


def test_the_terminal(fit):
    output = fit("--model.sampling.max_tokens=3")
    assert len(re.findall(r"^step \d/6  stage I+ +reward (length|accuracy)", output, re.MULTILINE)) == 6
    assert "Switching to Stage II after step 3, forced by at_latest" in output
    assert re.search(r"^after +[\d.]+% \[[\d.]+, [\d.]+\]", output, re.MULTILINE)
    assert output.count("hit the cap of 3 tokens") == 1


def test_tensorboard_has_the_same_metrics_and_a_page_that_finds_them(unbroken):
    events = EventAccumulator(str(unbroken)).Reload()
    rows = toys.read_rows(unbroken / "metrics.jsonl")
    for name in set(rows[0]) - {"step"}:
        logged = {event.step: event.value for event in events.Scalars(name)}
        assert logged == pytest.approx({row["step"]: row[name] for row in rows if name in row})
    page = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    patterns = [tag for section in page.category for chart in section.chart for tag in chart.multiline.tag]
    assert len(patterns) == 10 and all(pattern.strip("^$") in rows[0] for pattern in patterns)
    assert "crt/samples/text_summary" in events.Tags()["tensors"]


@pytest.mark.parametrize("text", ["<b>x</b> ![](http://localhost/x)", "```\n# <b>x</b>\n``````\n<b>x</b>"])
def test_a_response_stays_text_in_tensorboard(text):
    html = markdown_to_safe_html(verbatim(text))
    assert set(re.findall(r"<(\w+)", html)) == {"pre", "code"}


@pytest.mark.slow
def test_the_export_is_the_trained_model_and_stays_tied(fit, run):
    fit(BREVITY)
    exported = AutoModelForCausalLM.from_pretrained(run / "exports/step-6")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    ids = torch.tensor([[0, 4, 5, 7]])
    torch.testing.assert_close(exported(ids).logits, Spy.module.policy(ids).logits)
    assert not torch.allclose(exported(ids).logits, toys.model()(ids).logits, atol=1e-2)
    assert AutoTokenizer.from_pretrained(run / "exports/step-6").chat_template == toys.TEMPLATE


@pytest.mark.slow
def test_a_method_that_reads_no_reference_learns_and_draws_none(fit, run):
    fit(BREVITY, "--model.optimizer.lr=1e-2")
    assert not [name for row in toys.metrics(run) for name in row if name.startswith("reference/")]
    assert json.loads((run / "summary.json").read_text())["change"]["length"] < -0.5


def test_the_reference_is_the_first_model_and_then_the_stage_one_policy(fit, run):
    fit("--trainer.callbacks+=toys.Spy", "--export.every_n_steps=3")
    models = [toys.model()] * 3 + [AutoModelForCausalLM.from_pretrained(run / "exports/step-3")] * 3
    for model, batch in zip(models, Spy.batches, strict=True):
        prompt = batch.problems[0].prompt_ids
        assert prompt[0] == toys.BOS and prompt.count(toys.BOS) == 1
        expected = (model(torch.tensor([prompt])).logits[0, -1] / 0.8).log_softmax(0)
        for response in batch.reference.responses[0]:
            torch.testing.assert_close(response.log_probs[0], expected[response.token_ids[0]])
        assert batch.metrics["train/sampler_gap"] < 1e-5
    assert not torch.equal(Spy.batches[0].lengths, Spy.batches[0].reference.lengths)


@pytest.mark.slow
def test_a_seed_repeats_and_another_differs(fit, run, unbroken, tmp_path):
    fit()
    toys.assert_same_run(run, unbroken)
    fit("--seed_everything=1", "--trainer.max_steps=1", into=tmp_path / "other")
    assert toys.metrics(tmp_path / "other")[0] != toys.metrics(unbroken)[0]


class Sleeper(TorchSampler):
    """As a vLLM engine, it holds memory from `load_weights` until `sleep`, and can sample only then."""

    is_awake = True

    def load_weights(self, weights):
        Sleeper.is_awake = True
        super().load_weights(weights)

    def sleep(self):
        Sleeper.is_awake = False
        super().sleep()

    def sample(self, requests, settings, progress):
        assert Sleeper.is_awake
        return super().sample(requests, settings, progress)


def test_the_sampler_sleeps_through_each_update_and_is_woken_to_sample(fit, monkeypatch):
    awake_in_update, forward = [], LlamaAttention.forward

    def watched(layer, **inputs):
        if torch.is_grad_enabled():
            awake_in_update.append(Sleeper.is_awake)
        return forward(layer, **inputs)

    monkeypatch.setattr(LlamaAttention, "forward", watched)
    fit(f"--model.sampler={__name__}.Sleeper", "--trainer.max_steps=4", "--model.update.mini_batch_size=3")
    assert awake_in_update and not any(awake_in_update)


@pytest.mark.slow
def test_mini_batches_are_several_updates_in_one_step(fit, run):
    fit("--trainer.callbacks+=toys.Spy", "--model.update.mini_batch_size=2", "--model.optimizer.lr=2e-2")
    assert [row["step"] for row in toys.metrics(run)] == [1, 2, 3, 4, 5, 6]
    assert {int(state["step"]) for state in Spy.optimizer.state.values()} == {18}
    assert max(row["train/clipped"] for row in toys.metrics(run)) > 0


@pytest.mark.slow
def test_the_kl_term_is_measured_from_the_current_reference(fit, run):
    fit("--model.loss.kl_weight=0.1", "--model.loss.entropy_weight=0.01")
    assert [row["train/kl"] > 1e-7 for row in toys.metrics(run)] == [False, True, True, False, True, True]


def test_a_step_without_signal_still_counts(fit, run):
    assert "taught nothing" in fit(callbacks(entry("toys.Constant")), "--model.optimizer.weight_decay=0")
    assert [(row["train/no_signal"], row["train/grad_norm"]) for row in toys.metrics(run)] == [(1, 0)] * 6
    assert torch.equal(toys.weights(run)["model.embed_tokens.weight"], toys.model().lm_head.weight)


def test_a_small_step_moves_a_bf16_checkpoint(fit, run, tmp_path):
    model = toys.model().bfloat16()
    settings = ["--model.compute_dtype=bfloat16", "--model.optimizer.lr=1e-6", "--trainer.max_steps=1"]
    fit(BREVITY, f"--model.name={toys.save(tmp_path / 'bf16', model)}", *settings)
    assert {value.dtype for state in Spy.optimizer.state.values() for value in state.values()} == {torch.float32}
    moved = [weight != model.state_dict()[name] for name, weight in toys.weights(run, 1).items()]
    assert torch.cat([part.flatten() for part in moved]).float().mean() > 0.99


def test_a_non_finite_gradient_stops_the_run_before_the_weights_change(fit, run):
    output = fit("--trainer.callbacks+=toys.Spy", "--trainer.callbacks+=toys.PoisonGradient", status=1)
    assert "step 2 has a non-finite gradient" in output
    assert all(parameter.to_local().isfinite().all() for parameter in Spy.module.parameters())
    assert {int(state["step"]) for state in Spy.optimizer.state.values()} == {1}


@pytest.mark.slow
def test_activation_checkpointing_recomputes_in_train_mode_and_changes_nothing(
    fit, run, unbroken, tmp_path, monkeypatch
):
    calls, forward = [], LlamaAttention.forward
    monkeypatch.setattr(
        LlamaAttention,
        "forward",
        lambda layer, **x: calls.append(layer.training and torch.is_grad_enabled()) or forward(layer, **x),
    )
    fit(into=tmp_path / "plain")
    plain = sum(calls)
    fit("--model.update.activation_checkpointing=true")
    assert sum(calls) - plain == 2 * plain > 0
    toys.assert_same_run(run, unbroken)


def test_dropout_is_off_in_the_update(fit, run, tmp_path):
    fit(BREVITY, f"--model.name={toys.save(tmp_path / 'gpt2', toys.model('gpt2'))}", "--trainer.max_steps=2")
    assert max(row["train/sampler_gap"] for row in toys.metrics(run)) < 1e-5


def test_ids_beyond_the_tokenizer_survive_decoding_grading_and_the_update(fit, tmp_path):
    fit(BREVITY, f"--model.name={toys.save(tmp_path / 'wide', toys.model(vocab_size=24))}", "--trainer.max_steps=2")
    assert max(response.token_ids.max() for response in Spy.batches[0].responses[0]) >= len(toys.WORDS)
    assert Spy.batches[0].metrics["policy/grader_errors"] == 0


@pytest.mark.slow
def test_another_logger_gets_the_metrics_too(fit, tmp_path):
    fit(f"--trainer.logger={json.dumps(entry('lightning.pytorch.loggers.CSVLogger', save_dir=str(tmp_path)))}")
    header, *rows = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
    assert "policy/length" in header and len(rows) == 6


def test_max_time_bounds_the_estimate(fit, monkeypatch):
    monkeypatch.setenv("SIGNAL", "SIGTERM 1")
    limits = "--trainer.max_steps=1000000000", "--trainer.max_time=00:01:00:00"
    assert re.search(r" s  (0:5\d:\d\d|1:00:00) left", fit(*limits, "--trainer.callbacks+=toys.Signal", status=143))


def test_max_time_ends_the_run_with_a_checkpoint_and_an_export(fit, run):
    fit("--trainer.max_steps=1000000", "--trainer.max_time=00:00:00:01")
    last = len(toys.metrics(run))
    assert (run / f"checkpoints/step-{last}").is_dir() and (run / f"exports/step-{last}").is_dir()
