import os

import pytest
import torch

import engines
from crt_lightning import CRTError
from crt_lightning.sampling import ModelSource, SamplingSettings, VLLMSampler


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


def test_a_response_that_the_context_would_cut_is_refused(sampler):
    with pytest.raises(CRTError, match="need 600 tokens, and vLLM allows 512"):
        engines.sample(sampler, settings=SamplingSettings(max_tokens=400))


def test_smollm2_trains_through_the_switch_on_two_ranks(run):
    sampler = ["--model.sampler=VLLMSampler", "--model.sampler.cache_gib=0.5"]
    engines.train_smol_through_the_switch(run, *sampler, "--trainer.devices=2")
