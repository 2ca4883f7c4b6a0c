import os

import pytest
import torch

import engines
import families
import toys
from crt_lightning import CRTError
from crt_lightning.sampling import Decoding, ModelSource, Request, VLLMSampler


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ModelSource(engines.save(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def sampler(source):
    os.environ.update(engines.ENVIRONMENT)
    sampler = VLLMSampler(cache_gib=0.1)
    sampler.start(source, torch.float32, torch.device("cpu"))
    return sampler


def test_after_each_swap_and_sleep_the_engine_holds_the_weights_that_it_was_given(sampler):
    policy, reference = engines.model(seed=1), engines.model(seed=2)
    for held, other, sleeps in [(policy, engines.model(), 0), (reference, policy, 0), (policy, reference, 2)]:
        for _ in range(sleeps):
            sampler.sleep()
        sampler.load_weights(held.named_parameters())
        engines.assert_holds(sampler, held, other)


def test_seeds_end_tokens_and_the_cap(sampler, source):
    sampler.load_weights(engines.model().named_parameters())
    engines.assert_samples_as_asked(sampler, source)


def test_more_prompt_tokens_than_one_pass_takes(sampler):
    prompts = torch.randint(3, 20, (60, 301), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [Request(prompt, 1, seed) for seed, prompt in enumerate(prompts)]
    assert len(sampler.sample(requests, Decoding(max_tokens=4), lambda *_: None)) == 60


def test_a_response_that_the_context_would_cut_is_refused(sampler):
    with pytest.raises(CRTError, match="need 600 tokens, and vLLM allows 512"):
        engines.sample(sampler, settings=Decoding(max_tokens=400))


def fit_hybrid(sampler, toy_config, run):
    """Nemotron-H, whose tensors Transformers renames, at a width that the engine's kernels take."""
    wide = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
    model = families.save("nemotron_h", run.with_name("model"), **wide, initializer_range=0.05)
    settings = [f"--model.name={model}", f"--model.sampler={sampler}", "--model.sampler.cache_gib=0.3"]
    settings += ["--data.val_size=0", "--trainer.max_steps=2", f"--trainer.default_root_dir={run}"]
    method = toys.callbacks(toys.entry("toys.Distinct"))
    return toys.finish(toys.start("fit", "--config", toy_config, *settings, method, env=engines.ENVIRONMENT))


def test_weights_reach_the_engine_under_their_stored_names(toy_config, run):
    status, output = fit_hybrid("VLLMSampler", toy_config, run)
    assert status == 0, output
    assert max(row["train/sampler_gap"] for row in toys.metrics(run)) < 1e-3


def test_an_engine_that_computes_something_else_is_refused(toy_config, run):
    status, output = fit_hybrid("engines.GarblesWeights", toy_config, run)
    assert status == 1 and "this build of vLLM cannot take the weights" in output


def test_a_lora_policy_and_its_base_are_sampled_in_one_pass(run, tmp_path):
    method = toys.callbacks(*toys.crt(at_latest=4), toys.entry("engines.CheckSwaps"))
    flags = ["--model.sampler=VLLMSampler", '--model.sampler.engine_args={"enable_lora": true}']
    status, output = toys.finish(
        engines.start_lora_run(engines.save(tmp_path / "model"), run, tmp_path, method, *flags), deadline=900
    )
    assert status == 0, output
    engines.assert_lora_run_was_in_one_pass(run)
