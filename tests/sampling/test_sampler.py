import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import toys
from crt_lightning import CRTError
from crt_lightning.batches import requests_for
from crt_lightning.rollouts import Problem
from crt_lightning.sampling import ModelSource, Request, SamplingSettings, TorchSampler
from crt_lightning.sampling.torch.drawing import draw_tokens

PROMPTS = [[0, 4], [0, 5, 6, 7, 4, 4, 5], [0, 6, 7]]
REQUESTS = [Request(prompt, 6, seed) for seed, prompt in enumerate(PROMPTS)]


def started(folder, **arguments):
    sampler = TorchSampler(**arguments)
    sampler.start(ModelSource(str(folder)), torch.float32, torch.device("cpu"))
    return sampler


def sample(sampler, requests=REQUESTS, **settings):
    return sampler.sample(requests, SamplingSettings(**{"max_tokens": 20} | settings), lambda *_: None)


def tokens(groups):
    return [[completion.token_ids.tolist() for completion in group] for group in groups]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in toys.ARCHITECTURES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "tie_word_embeddings": False}),
        ("qwen3", {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 0.1}),
    ],
)
@pytest.mark.parametrize("max_rows", [1, 64])  # a row on its own has no mask
def test_cached_decoding_gives_the_log_probs_of_a_plain_forward_pass(kind, changes, max_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("crt_lightning.sampling.torch.fast_layers._FEWEST_WEIGHTS", 0)
    sampler = started(toys.save(tmp_path, toys.model(kind, seed=5, **changes)), max_rows=max_rows)
    sample(sampler, max_tokens=2)  # so that there are prepacked weights to go stale
    model = toys.model(kind, **changes).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)  # norms begin as ones, and biases as zeros
    sampler.load_weights(model.named_parameters())
    ran = set()
    with register_module_forward_hook(lambda module, *_: ran.add(type(module))):
        groups = sample(sampler, temperature=2.0)
    # A fused layer does the work of the stock MLP without calling it.
    assert ran and any(each.__name__.endswith("MLP") for each in ran) == (kind == "gpt2")
    assert len({len(ids) for group in tokens(groups) for ids in group}) > 3
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            ids = completion.token_ids
            logits = model(torch.tensor([prompt + ids.tolist()])).logits[0, len(prompt) - 1 : -1]
            torch.testing.assert_close(completion.log_probs, (logits / 2).log_softmax(1)[range(len(ids)), ids])


@pytest.mark.parametrize("at_once", [1, 6, 9])
@pytest.mark.parametrize("requests", [REQUESTS, REQUESTS[1:2]])  # with padding and without
def test_prompts_are_read_a_slice_at_a_time(at_once, requests, tmp_path, monkeypatch):
    sampler, read = started(toys.save(tmp_path)), []
    whole = sample(sampler, requests)
    monkeypatch.setattr("crt_lightning.sampling.torch.sampler._PREFILLED_AT_ONCE", at_once)
    sampler._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    sliced = sample(sampler, requests)
    assert max(read) <= max(at_once, len(requests)) and tokens(sliced) == tokens(whole)
    torch.testing.assert_close(*([each.log_probs for group in groups for each in group] for groups in (sliced, whole)))


OWN_CODE = """
from transformers import LlamaForCausalLM

class Own(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.register_forward_hook(lambda layer, inputs, output: 5 * output)
"""


def test_a_models_own_code_is_not_replaced_by_the_stock_architectures(tmp_path):
    model = toys.model()
    model.config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    (toys.save(tmp_path, model) / "own.py").write_text(OWN_CODE)
    source, sampler = ModelSource(str(tmp_path), trust_remote_code=True), TorchSampler()
    sampler.start(source, torch.float32, torch.device("cpu"))
    ((first,),) = sample(sampler, [Request(PROMPTS[1], 1, 0)], max_tokens=1, temperature=1.0)
    own, stock = (
        each(torch.tensor([PROMPTS[1]])).logits[0, -1].log_softmax(0)[first.token_ids]
        for each in (source.load(torch.float32), model)
    )
    assert not own.allclose(stock)
    torch.testing.assert_close(first.log_probs, own)


def test_a_response_depends_on_its_seed_and_not_on_its_batch(tmp_path):
    folder = toys.save(tmp_path)
    expected = tokens(sample(started(folder)))
    assert all(len(set(map(tuple, group))) > 3 for group in expected)
    assert tokens(sample(started(folder, max_rows=4))) == expected
    assert tokens(sample(started(folder, cache_gib=1e-9), REQUESTS[::-1])) == expected[::-1]
    assert tokens(sample(started(folder), [Request(PROMPTS[0], 6, 99)]))[0] != expected[0]


def test_each_run_seed_step_role_and_place_has_its_own_seed(monkeypatch):
    def seeds(run_seed, role, step):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(run_seed))
        return [request.seed for request in requests_for([Problem("", "", "", "", "", [0])] * 2, 4, role, step)]

    every = [seeds(run_seed, role, step) for run_seed in (0, 1) for role in ("policy", "reference") for step in (1, 2)]
    assert len({seed for pair in every for seed in pair}) == 16
    assert seeds(0, "policy", 1) == every[0]


@pytest.mark.parametrize(("temperature", "top_p"), [(0.6, 1.0), (1.5, 1.0), (1.0, 0.7)])
def test_frequencies_follow_the_settings_and_not_the_models_generation_config(temperature, top_p, tmp_path):
    model = toys.model()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0)
    sampler = started(toys.save(tmp_path, model))
    (group,) = sample(sampler, [Request(PROMPTS[0], 8000, 0)], max_tokens=1, temperature=temperature, top_p=top_p)
    seen = torch.cat([completion.token_ids for completion in group]).bincount(minlength=10) / 8000
    probs = (model(torch.tensor([PROMPTS[0]])).logits[0, -1] / temperature).softmax(0)
    kept = torch.tensor([probs[probs > p].sum() < top_p for p in probs])
    assert kept.sum() > 1 and seen[~kept].sum() == 0
    torch.testing.assert_close(seen, probs * kept / probs[kept].sum(), rtol=0, atol=0.02)


@pytest.mark.parametrize("words", [7, 96, 1024])
def test_a_draw_inverts_the_cumulative_distribution_and_never_gives_an_impossible_token(words):
    torch.manual_seed(0)
    logits = (3 * torch.randn(words)).masked_fill(torch.rand(words) < 0.3, -torch.inf)
    logits[[0, -1]] = -torch.inf
    log_probs = (logits.double() / 2).log_softmax(0)
    possible = logits.isfinite().nonzero().squeeze(1)
    middles = (log_probs.exp().cumsum(0) - log_probs.exp() / 2)[possible]
    uniforms = torch.cat([middles, torch.tensor([0, 1 - 2**-52], dtype=torch.float64)])
    drawn, drawn_log_probs = draw_tokens(logits.expand(len(uniforms), -1), uniforms, temperature=2.0, top_p=1.0)
    assert drawn.tolist() == [*possible.tolist(), possible[0], possible[-1]]
    torch.testing.assert_close(drawn_log_probs, log_probs[drawn].float())


def test_any_end_token_finishes_a_response_and_counts_in_its_length(tmp_path):
    model = toys.model()
    model.generation_config.eos_token_id = toys.SECOND_EOS
    (group,) = sample(started(toys.save(tmp_path, model)), [Request(PROMPTS[0], 300, 0)], max_tokens=4, temperature=3)
    ends, cases = {toys.EOS, toys.SECOND_EOS}, set()
    for completion in group:
        *body, last = completion.token_ids.tolist()
        assert not ends & set(body)
        assert completion.truncated == (last not in ends)
        assert len(body) == 3 or not completion.truncated
        cases.add((last, len(body) == 3))
    assert cases >= {(end, at_the_cap) for end in ends for at_the_cap in (False, True)}


def test_broken_weights_are_reported(tmp_path):
    sampler = started(toys.save(tmp_path))
    sampler.load_weights([("model.norm.weight", torch.full((32,), torch.nan))])
    with pytest.raises(CRTError, match="not finite"):
        sample(sampler)


@pytest.mark.parametrize("kind", toys.ARCHITECTURES)
def test_sleep_frees_the_weights_and_all_must_come_back(kind, tmp_path):
    model = toys.model(kind)
    sampler = started(toys.save(tmp_path, model))
    expected = tokens(sample(sampler))
    sampler.sleep()
    assert not any(weight.untyped_storage().nbytes() for weight in sampler._model.parameters())
    with pytest.raises(CRTError, match="needs every weight"):
        sampler.load_weights(list(model.named_parameters())[1:])
    with pytest.raises(CRTError, match="asleep"):
        sample(sampler)
    sampler.load_weights(model.named_parameters())
    assert tokens(sample(sampler)) == expected
