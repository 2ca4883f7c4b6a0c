import hypothesis
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toys
from crt_lightning import CRTError
from crt_lightning.collect.models import Model
from crt_lightning.collect.scheduler import Draw
from crt_lightning.core.problem import Problem
from crt_lightning.sampling import Decoding, ModelSource, Request, TorchSampler
from crt_lightning.sampling.torch import batches, kv_cache
from crt_lightning.sampling.torch.drawing import _nucleus_floor, draw_tokens

PROMPTS = [[0, 4], [0, 5, 6, 7, 4, 4, 5], [0, 6, 7]]
REQUESTS = [Request(prompt, 6, seed) for seed, prompt in enumerate(PROMPTS)]


def started(folder, **arguments):
    sampler = TorchSampler(**arguments)
    sampler.start(ModelSource(str(folder)), torch.float32, torch.device("cpu"))
    return sampler


def sample(sampler, requests=REQUESTS, **settings):
    return sampler.sample(requests, Decoding(**{"max_tokens": 20} | settings), lambda *_: None)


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
@pytest.mark.parametrize("max_rows", [1, 5, 64])  # alone with no mask, joining others, and all at once
def test_cached_decoding_gives_the_log_probs_of_a_plain_forward_pass(kind, changes, max_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("crt_lightning.models.products._FEWEST_WEIGHTS", 0)
    sampler = started(toys.save(tmp_path, toys.model(kind, seed=5, **changes)), max_rows=max_rows)
    model = toys.model(kind, **changes).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)  # norms begin as ones, and biases as zeros
    sampler.load_weights(model.named_parameters())
    groups = sample(sampler, temperature=2.0)
    assert sampler._rolls
    assert len({len(ids) for group in tokens(groups) for ids in group}) > 3
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for completion in group:
            ids = completion.token_ids
            logits = model(torch.tensor([prompt + ids.tolist()])).logits[0, len(prompt) - 1 : -1]
            torch.testing.assert_close(completion.log_probs, (logits / 2).log_softmax(1)[range(len(ids)), ids])


@pytest.mark.parametrize("at_once", [1, 6, 9])
@pytest.mark.parametrize("requests", [REQUESTS, REQUESTS[1:2]])
def test_prompts_are_read_a_slice_at_a_time(at_once, requests, tmp_path, monkeypatch):
    sampler, read = started(toys.save(tmp_path)), []
    whole = sample(sampler, requests)
    monkeypatch.setitem(batches._PREFILLED_AT_ONCE, "cpu", at_once)
    sampler._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].shape[1]))
    sliced = sample(sampler, requests)
    assert max(read) <= at_once and tokens(sliced) == tokens(whole)
    torch.testing.assert_close(*([each.log_probs for group in groups for each in group] for groups in (sliced, whole)))


def passes_of(sampler):
    """Each pass's rows and positions."""
    shapes = []
    sampler._model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    return shapes


@pytest.mark.parametrize("max_rows", [1, 4, 64])
def test_a_shared_prefix_is_computed_once_however_the_rows_take_turns(max_rows, tmp_path):
    sampler, system = started(toys.save(tmp_path), max_rows=max_rows), [0, *[4, 5, 6] * 10]
    requests = [Request([*system, first, 4, 5], 1, seed) for seed, first in enumerate([7, 5, 4, 6, 8, 9])]
    shapes = passes_of(sampler)
    sample(sampler, requests, max_tokens=6)
    assert sum(positions for _, positions in shapes if positions > 1) == len(system) + 3 * len(requests)


def test_new_prompts_take_the_places_of_finished_ones(tmp_path):
    sampler = started(toys.save(tmp_path), max_rows=8)
    shapes = passes_of(sampler)
    groups = sample(sampler, [Request([0, 4 + seed % 5, 5], 4, seed) for seed in range(50)], max_tokens=60)
    lengths = [len(ids) for group in tokens(groups) for ids in group]
    steps = sum(positions == 1 for _, positions in shapes)
    in_static_batches = sum(max(lengths[start : start + 8]) for start in range(0, len(lengths), 8))
    assert max(rows for rows, _ in shapes) == 8 and steps < 0.75 * in_static_batches


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 3}])
def test_rows_that_come_and_go_get_the_log_probs_of_a_plain_forward_pass(changes, tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache, "_WORTH_A_CALL", 3)
    monkeypatch.setattr(kv_cache, "_CLEARED_AT_ONCE", 1)
    monkeypatch.setitem(batches._PREFILLED_AT_ONCE, "cpu", 5)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, shape: self.new_full(shape, torch.nan))
    model = toys.model("mistral", **changes).requires_grad_(False)
    sampler = started(toys.save(tmp_path, model))
    prompts = st.lists(st.sampled_from([4, 5]), min_size=1, max_size=7)

    @hypothesis.settings(max_examples=25)
    @given(st.lists(st.builds(Request, prompts, st.integers(0, 3), st.integers(0, 9)), max_size=6), st.integers(1, 14))
    def check(requests, max_rows):
        sampler._max_rows = max_rows
        for request, group in zip(requests, sample(sampler, requests, max_tokens=9, temperature=1.0), strict=True):
            assert len(group) == request.count
            for each in group:
                ids = each.token_ids
                logits = model(torch.tensor([request.prompt_ids + ids.tolist()])).logits[0, -len(ids) - 1 : -1]
                torch.testing.assert_close(each.log_probs, logits.log_softmax(1)[range(len(ids)), ids])

    assert sampler._rolls
    check()


def test_one_long_prompt_does_not_take_the_seats_of_the_short_ones(tmp_path):
    sampler = started(toys.save(tmp_path))
    sampler.cache_gib = 100 * sampler._bytes_a_position / 2**30
    shapes = passes_of(sampler)
    sample(sampler, [Request([0, 4], 20, 0), Request([4] * 80, 2, 1)], max_tokens=8)
    assert max(rows for rows, _ in shapes) >= 8


@pytest.mark.parametrize("top_p", [0.3, 0.9, 0.999])
def test_top_p_from_the_likeliest_few_is_that_of_a_full_sort(top_p):
    spreads = torch.tensor([0.01, 1, 3, 20])[:, None]  # from nearly flat to nearly certain
    probs = (spreads * torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))).softmax(1)
    descending = probs.sort(descending=True).values
    kept = (descending.cumsum(1) < top_p).sum(1, keepdim=True)
    assert kept.min() < 32 and kept.max() > 1024
    assert _nucleus_floor(probs, top_p).equal(descending.gather(1, kept))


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
        return [
            request.seed
            for request in Draw(
                Model.POLICY, role, step, [Problem("", "", "", "", "", [0])] * 2, 4, Decoding(), ""
            ).requests
        ]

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
    assert all(weight.untyped_storage().nbytes() == 4 for weight in sampler._model.parameters())
    with pytest.raises(CRTError, match="needs every weight"):
        sampler.load_weights(list(model.named_parameters())[1:])
    with pytest.raises(CRTError, match="asleep"):
        sample(sampler)
    sampler.load_weights(model.named_parameters())
    assert tokens(sample(sampler)) == expected
