"""Production's decoding, against Transformers' own processors."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import toys
from crt_lightning.sampling import Decoding, ModelSource, Request, TorchSampler
from crt_lightning.sampling.torch.drawing import draw_tokens

PROMPTS = [[0, 4], [0, 5, 6, 7, 4, 4, 5], [0, 6, 7]]


@pytest.mark.parametrize(("top_p", "top_k", "min_p"), [(1, 5, 0), (1, 0, 0.2), (0.7, 8, 0.05), (0.9, 999, 0)])
def test_the_filters_leave_the_distribution_that_transformers_does(top_p, top_k, min_p):
    logits = 2 * torch.randn(1, 32, generator=torch.Generator().manual_seed(0))
    expected = logits / 1.5
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 32), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    uniforms = (torch.arange(10_000).double() + 0.5) / 10_000
    drawn, _ = draw_tokens(logits.expand(len(uniforms), -1), uniforms, 1.5, top_p, top_k, min_p)
    torch.testing.assert_close(drawn.bincount(minlength=32) / 10_000, expected.softmax(1)[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("penalties", [(1, 0, 0), (3, 0, 0), (1, 1.5, 0), (1, 0, 0.3), (1.2, -0.5, 0.4)])
@torch.no_grad()
def test_greedy_decoding_with_penalties_is_that_of_a_plain_loop(penalties, tmp_path):
    model, sampler, (repetition, presence, frequency) = toys.model(seed=3), TorchSampler(), penalties
    sampler.start(ModelSource(str(toys.save(tmp_path, model))), torch.float32, torch.device("cpu"))
    groups = sampler.sample([Request(ids, 2, 0) for ids in PROMPTS], Decoding(12, 0, 1, 0, 0, *penalties), lambda *_: 0)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        ids = []
        while len(ids) < 12 and toys.EOS not in ids:
            logits = model(torch.tensor([prompt + ids])).logits[0, -1].tolist()
            for token in {*prompt, *ids}:
                logits[token] *= 1 / repetition if logits[token] > 0 else repetition
                logits[token] -= presence * (token in ids) + frequency * ids.count(token)
            ids.append(logits.index(max(logits)))
        assert [each.token_ids.tolist() for each in group] == [ids, ids]


def test_plain_decoding_keeps_the_key_that_the_cache_knows():
    assert Decoding(9, 0.6, 0.95).key == "SamplingSettings(max_tokens=9, temperature=0.6, top_p=0.95)"
    assert Decoding(9, 0.6, 0.95, top_k=20).key == (
        "Decoding(max_tokens=9, temperature=0.6, top_p=0.95, top_k=20, min_p=0.0, repetition_penalty=1.0, "
        "presence_penalty=0.0, frequency_penalty=0.0)"
    )
