"""What the vLLM tests share."""

import json

import torch
from lightning import Callback

import toys
from crt_lightning.base.devices import fastest_dtype
from crt_lightning.sampling import Decoding, Request, VLLMSampler
from crt_lightning.testbed.model import build_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_DTYPE = fastest_dtype(torch.device("cpu"))
SETTINGS = Decoding(max_tokens=16, temperature=0.6)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
}
# The second prompt fills a block of the prefix cache, which holds 128 tokens on a CPU.
REQUESTS = [Request([5, 6, 7], 6, seed=2**61), Request(list(range(5, 205)), 3, seed=7)]
END_TOKENS = list(range(200, 220))


def model(seed=0):
    """Tied, wider than its tokenizer, with many end tokens and a generation config that must be ignored."""
    toy = toys.model(seed=seed, vocab_size=320, hidden_size=64, head_dim=64, max_position_embeddings=512)
    toy.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=END_TOKENS)
    return toy


def save(folder, seed=0):
    return str(toys.save(folder, model(seed), build_tokenizer()))


def sample(sampler, requests=REQUESTS, settings=SETTINGS):
    return sampler.sample(requests, settings, lambda *_: None)


@torch.no_grad()
def gap(model, prompts, groups, temperature=SETTINGS.temperature):
    """The mean distance of the engine's log-probabilities from this model's."""
    gaps = []
    for prompt, group in zip(prompts, groups, strict=True):
        for response in group:
            ids = response.token_ids
            logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1].float()
            gaps.append(response.log_probs - (logits / temperature).log_softmax(1)[range(len(ids)), ids])
    return torch.cat(gaps).abs().mean().item()


def assert_holds(sampler, held, not_held):
    groups, prompts = sample(sampler), [request.prompt_ids for request in REQUESTS]
    assert gap(held, prompts, groups) < 1e-3
    assert gap(not_held, prompts, groups) > 0.3


def assert_samples_as_asked(sampler, source):
    def tokens(requests=REQUESTS):
        return [[tuple(response.token_ids.tolist()) for response in group] for group in sample(sampler, requests)]

    first = tokens()
    assert [len(set(group)) for group in first] == [6, 3]
    assert tokens() == first
    assert not set(tokens([Request(REQUESTS[0].prompt_ids, 6, seed=1000)])[0]) & set(first[0])
    assert sample(sampler, []) == []

    (group,) = sample(sampler, [Request([5, 6, 7], 64, seed=0)])
    for response in group:
        *body, last = response.token_ids.tolist()
        assert not set(body) & set(source.end_tokens)
        assert response.truncated == (last not in source.end_tokens)
        assert len(body) == 15 or not response.truncated
    assert len({int(response.token_ids[-1]) for response in group if not response.truncated}) > 3
    assert any(response.truncated for response in group)
    assert max(response.token_ids.max() for response in group) >= len(source.tokenizer)


class GarblesWeights(VLLMSampler):
    def load_weights(self, weights):
        super().load_weights((name, -weight) for name, weight in weights)


class CheckSwaps(Callback):
    """Logs how far each role's log-probabilities are from the weights that it should have been sampled from."""

    def on_train_start(self, trainer, pl_module):
        self.reference = self.first = self._current(pl_module)

    def on_stage_switch(self, trainer, pl_module):
        self.reference = self._current(pl_module)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        prompts = [problem.prompt_ids for problem in batch.problems]
        pairs = {
            "policy": (self._current(pl_module), batch),
            "reference": (self.reference, batch.reference),
            "reference_from_first": (self.first, batch.reference),
        }
        for name, (model, rollouts) in pairs.items():
            batch.metrics[f"check/{name}"] = gap(model, prompts, rollouts.responses)
        # Responses this short are all cut off and wrong, and equal rewards would leave the weights as they were.
        batch.advantages = torch.tensor([-1.0, 0.0, 1.0]).expand_as(batch.lengths)

    def _current(self, module):
        """In the engine's precision and back, since rounding can hide much of a small step."""
        weights = {name: weight.float().clone() for name, weight in module.models.weights.merged()}
        return module.models.source.with_weights(weights, torch.float32).eval()


def train_smol_through_the_switch(run, *args):
    method = toys.callbacks(*toys.crt(at_latest=1), toys.entry("engines.CheckSwaps"))
    # The rate is high so that one step moves the weights far more than bfloat16 rounds them, whatever was sampled.
    settings = ["--config=demo", method, "--trainer.max_steps=2", "--model.optimizer.lr=1e-3", "--data.val_size=0"]
    settings += ["--data.batch_size=2", "--model.group_size=3", "--model.reference_samples=2"]
    settings += ["--model.sampling.max_tokens=24", "--trainer.accelerator=cpu", f"--trainer.default_root_dir={run}"]
    status, output = toys.finish(toys.start("fit", *settings, *args, env=ENVIRONMENT), deadline=1200)
    assert status == 0, output
    rows = toys.metrics(run)
    print(*({name: row[name] for name in row if "check" in name or "gap" in name} for row in rows), sep="\n")
    assert [row["crt/stage"] for row in rows] == [1, 2]
    assert max(row[name] for row in rows for name in ("check/policy", "check/reference", "train/sampler_gap")) < 0.08
    assert rows[1]["check/reference_from_first"] > 0.2


def start_lora_run(folder, run, scratch, method, *flags):
    rows = scratch / "rows.jsonl"
    rows.write_text("".join(json.dumps({"question": f"{n} + 1", "answer": "1"}) + "\n" for n in range(32)))
    settings = [f"--model.name={folder}", f"--data.train_files={rows}", "--data.val_size=0", "--data.batch_size=4"]
    settings += ["--data.system_prompt=null", "--data.user_prompt={question}", "--model.compute_dtype=float32"]
    settings += ["--model.lora.rank=4", "--model.optimizer.lr=0.02", "--model.group_size=3", "--trainer.max_steps=6"]
    settings += ["--model.sampling.max_tokens=16", "--model.reference_samples=2", "--trainer.accelerator=cpu"]
    settings += ["--model.sampling.temperature=0.6"]  # at which `gap` scores
    return toys.start("fit", method, *settings, f"--trainer.default_root_dir={run}", *flags, env=ENVIRONMENT)


def assert_lora_run_was_in_one_pass(run):
    """Of a run with CheckSwaps, which switches after step 4."""
    rows = toys.read_rows(run / "metrics.jsonl")
    assert [row["crt/stage"] for row in rows] == [1, 1, 1, 1, 2, 2]
    assert ["time/reference_early" in row for row in rows] == [False, True, True, True, False, False]
    assert max(row[name] for row in rows for name in ("check/policy", "check/reference", "train/sampler_gap")) < 1e-3
    assert rows[-1]["check/reference_from_first"] > 0.1
    return rows
