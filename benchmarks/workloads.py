"""What both trainers are given: the model, the prompts, the reward and the size of a step."""

import json
import os
import re
import zlib
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEMPERATURE, LEARNING_RATE = 0.6, 1e-6
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


@dataclass(frozen=True)
class Workload:
    """`model` is a Hub id, or the shape of a random model whose responses would average `mean_length` uncapped.

    `trl` and `ours` are each trainer's own settings. `user_prompt` replaces both of the shipped prompts.
    """

    model: str | dict[str, Any]
    max_tokens: int
    token_budget: int
    trl: dict[str, Any] = field(default_factory=dict)
    problems: int = 4
    group_size: int = 8
    mean_length: int = 800
    vllm: bool = False
    activation_checkpointing: bool = False
    user_prompt: str | None = None
    a_core_each: bool = False  # for the trainer and for its servers
    ours: dict[str, Any] = field(default_factory=dict)
    lora_rank: int | None = None
    steps: int = 3
    has_tools: bool = False  # those of the tool race, with its rows and its answers in place of the coin
    # The peers' settings, where they only sample.
    continuous_batching: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)


def _shape(kind: str, vocabulary: int, hidden: int, inner: int, layers: int, heads: int, shared: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return {"model_type": kind, "num_attention_heads": heads, "num_key_value_heads": shared, **sizes}


def _continuous(micro_batch: int, blocks: int) -> dict[str, Any]:
    batching = {"page_size": 128, "num_blocks": blocks, "max_batch_tokens": 32, "max_requests_per_batch": 32}
    settings = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": batching}
    return settings | {"per_device_train_batch_size": micro_batch}


_ONE_SERVER = {"model.sampler": {"class_path": "LocalVLLMServers", "init_args": {"devices": [1]}}}
# `trl` has the fastest settings that were found for it.
WORKLOADS = {
    "a": Workload(_SMOL, 128, 1280, {"per_device_train_batch_size": 4}),
    "b": Workload(_shape("llama", 8192, 256, 768, 2, 4, 2), 4096, 4096, _continuous(1, 256)),
    "c": Workload(_SMOL, 128, 1280, {"per_device_train_batch_size": 4}, vllm=True),
    "d": Workload(
        _shape("qwen2", 5504, 384, 2240, 4, 6, 1),
        1024,
        2048,
        _continuous(1, 128),
        problems=2,
        group_size=16,
        mean_length=310,
        user_prompt="Reason step by step, and put the final answer at the end of it. {question}",
    ),
    # A step takes minutes on a CPU, which leaves nothing for a warm-up to hide.
    "lora": Workload(
        _SMOLLM3, 64, 1024, {"per_device_train_batch_size": 1}, problems=2, group_size=4, lora_rank=8, steps=1
    ),
    "sample": Workload(
        _SMOLLM3,
        32,
        0,
        problems=12,
        group_size=4,
        steps=1,
        continuous_batching={"page_size": 32, "num_blocks": 512, "max_batch_tokens": 256, "max_requests_per_batch": 48},
        engine={"block_size": 32},
    ),
    "episodes": Workload(
        "testbed:tool_race", 64, 2048, {"per_device_train_batch_size": 128}, problems=32, steps=9, has_tools=True
    ),
    "overlap": Workload(_SMOL, 64, 1280, ours=_ONE_SERVER, a_core_each=True),
    "gpu": Workload(
        _shape("qwen2", 151936, 1536, 8960, 28, 12, 2),
        1024,
        12288,
        {"per_device_train_batch_size": 8},
        problems=16,
        group_size=16,
        mean_length=400,
    ),
}


def questions(count: int) -> list[str]:
    from crt_lightning.testbed.word_problems import rows

    return list(islice(cycle(row["question"] for row in rows("train")), count))


def chats(count: int, user_prompt: str | None = None) -> list[list[dict[str, str]]]:
    """Word problems, in the shipped prompts."""
    from crt_lightning.settings.production import DEFAULT_SYSTEM_PROMPT, DEFAULT_USER_PROMPT, QUESTION

    system = [] if user_prompt else [{"role": "system", "content": DEFAULT_SYSTEM_PROMPT}]
    asked = ((user_prompt or DEFAULT_USER_PROMPT).replace(QUESTION, each) for each in questions(count))
    return [[*system, {"role": "user", "content": text}] for text in asked]


def coin(response: str) -> bool:
    """The reward. Under a real one most groups here would be all wrong, and we would skip them."""
    return zlib.crc32(response.encode()) % 2 == 0


def model_name(workload: Workload, scratch: Path) -> str:
    if isinstance(workload.model, str):
        from crt_lightning.models.source import ModelSource

        return ModelSource(workload.model).location_with_weights() if workload.has_tools else workload.model
    if not (folder := scratch / f"model-{zlib.crc32(repr(workload.model).encode())}").exists():
        _write_random_model(workload, folder)
    return str(folder)


@torch.no_grad()
def _write_random_model(workload: Workload, folder: Path) -> None:
    """Any token is the last with the same probability, so lengths are geometric."""
    config = AutoConfig.for_model(**workload.model, eos_token_id=0, bos_token_id=None, tie_word_embeddings=False)
    config.max_position_embeddings = 8192
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config)
        # One coordinate is the same for every token, and only the end token reads it.
        model.model.embed_tokens.weight[:, 0] = 100
        model.lm_head.weight[:, 0] = model.lm_head.weight[0] = 0
        output = model(torch.randint(config.vocab_size, (4, 64)), output_hidden_states=True)
        others = (output.logits / TEMPERATURE).logsumexp(2).mean()
        wanted = TEMPERATURE * (others - torch.tensor(workload.mean_length).log())
        model.lm_head.weight[0, 0] = wanted / output.hidden_states[-1][..., 0].mean()
    model.bfloat16().save_pretrained(folder)
    words = dict.fromkeys(word for chat in chats(2048) for message in chat for word in message["content"].split())
    words = ["</s>", "<unk>", *words, *(f"w{index}" for index in range(config.vocab_size))][: config.vocab_size]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)


def peak_gib(with_children: bool = False) -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    # getrusage would count the peak of the process that started this one, too.
    processes = [psutil.Process(), *psutil.Process().children(recursive=True) * with_children]
    statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", statuses))) / 2**20


def job() -> tuple[Workload, dict[str, Any]]:
    """What against_trl.py asks of this process."""
    given = json.loads(os.environ["BENCHMARK_JOB"])
    return Workload(**given["workload"]), given
