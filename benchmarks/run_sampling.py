"""Times one sampler on a batch of responses, for against_trl.py. Loading and one warm-up token are off the clock.

The warm-up has the same system prompt, so the peers find it in their prefix caches. Ours is computed again.
"""

import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from workloads import TEMPERATURE, job, peak_gib, questions

TOP_P = 0.95
workload, given = job()
dtype, device = getattr(torch, given["precision"]), torch.device("cuda" if torch.cuda.is_available() else "cpu")
# When each sampler had drawn how many tokens, if it tells.
progress: list[tuple[float, int]] = []


def torch_sampler():
    from crt_lightning.models.source import ModelSource
    from crt_lightning.sampling import Decoding, Request, TorchSampler

    sampler = TorchSampler(cache_gib=2)
    sampler.start(ModelSource(given["model"]), dtype, device)

    def draw(prompts, count, max_tokens):
        requests = [Request(tuple(prompt), count, seed) for seed, prompt in enumerate(prompts)]
        settings = Decoding(max_tokens=max_tokens, temperature=TEMPERATURE, top_p=TOP_P)
        groups = sampler.sample(requests, settings, lambda _, tokens: progress.append((time.perf_counter(), tokens)))
        return sum(len(each.token_ids) for group in groups for each in group)

    return draw


def released_sampler():
    """It keeps each weight both plain and prepacked, 25 GB in float32. Freeing the plain one costs it no speed."""
    from crt_lightning.sampling.torch.fast_layers import _PrepackedProduct

    multiply = _PrepackedProduct.__call__

    def multiply_and_free(self, inputs):
        is_first, outputs = self.copy is None, multiply(self, inputs)
        if is_first and len(self.weight) < len(tokenizer):  # the head is the embedding too
            self.weight.untyped_storage().resize_(0)
        return outputs

    _PrepackedProduct.__call__ = multiply_and_free
    return torch_sampler()


def continuous_batching():
    model = AutoModelForCausalLM.from_pretrained(given["model"], dtype=dtype).to(device)
    batching = ContinuousBatchingConfig(**workload.continuous_batching)

    def draw(prompts, count, max_tokens):
        decoding = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
        config = GenerationConfig(**decoding, max_new_tokens=max_tokens, num_return_sequences=count)
        config.eos_token_id = tokenizer.eos_token_id
        outputs = model.generate_batch(prompts, config, batching, persistent_manager=True)
        return sum(len(each.generated_tokens) for each in outputs.values())

    return draw


def vllm_engine():
    import vllm

    on_cpu = {"kv_cache_memory_bytes": 2 << 30, "enforce_eager": True} if device.type == "cpu" else {}
    engine = vllm.LLM(given["model"], dtype=given["precision"], max_model_len=1024, **on_cpu | workload.engine)

    def draw(prompts, count, max_tokens):
        settings = vllm.SamplingParams(n=count, temperature=TEMPERATURE, top_p=TOP_P, max_tokens=max_tokens)
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return sum(len(each.token_ids) for result in results for each in result.outputs)

    return draw


SAMPLERS = {"ours": torch_sampler, "before": released_sampler, "hf": continuous_batching, "vllm": vllm_engine}

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(given["model"])
    # With no system message, the template writes the model's own.
    chats = [[{"role": "user", "content": question}] for question in questions(1 + workload.problems)]
    warm_up, *prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    draw = SAMPLERS[given["method"]]()
    draw([warm_up], workload.group_size, 1)
    progress.clear()
    began = time.perf_counter()
    tokens = draw(prompts, workload.group_size, workload.max_tokens)
    seconds = time.perf_counter() - began
    step = {"tokens": tokens, "seconds": seconds, "sampling": seconds, "peak_gib": peak_gib(with_children=True)}
    step["prompt_tokens"] = sum(map(len, prompts)) / len(prompts)
    if progress:
        (first, before), (last, drawn) = progress[0], progress[-1]
        step["decoding_rate"] = (drawn - before) / (last - first)
    Path(given["result"]).write_text(json.dumps([step]))
