"""The testbed's model: a three-layer Llama, taught by imitation once and then cached."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import save_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from crt_lightning.base.console import say, status
from crt_lightning.base.files import atomic_folder, cache_folder
from crt_lightning.testbed.chains import CHAINS
from crt_lightning.testbed.digit_sums import DIGIT_SUMS
from crt_lightning.testbed.race import RACE
from crt_lightning.testbed.task import END, LABELS, Task, Teacher
from crt_lightning.testbed.tool_race import TOOL_RACE

MODELS = {f"testbed:{task.name}": task for task in (DIGIT_SUMS, CHAINS, RACE, TOOL_RACE)}

_BATCH_SIZE = 32
_PEAK_LEARNING_RATE = 3e-3


def model_folder(task: Task) -> Path:
    """The cached folder. It holds the config and the tokenizer at once, and the weights after `teach_once`."""
    folder = cache_folder() / f"{task.name.replace('_', '-')}-v{task.version}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic_folder(folder) as partial:
                tokenizer = build_tokenizer(task.tokens, task.chat_template)
                tokenizer.save_pretrained(partial)
                _config(tokenizer).save_pretrained(partial)
    return folder


def teach_once(task: Task) -> None:
    folder = model_folder(task)
    weights, partial = folder / "model.safetensors", folder / ".model.partial"
    with FileLock(folder.with_suffix(".lock")):
        if not weights.exists():
            say(f"Teaching the testbed model. This happens once; it is kept in {folder}")
            with torch.random.fork_rng(devices=[]), _one_thread():
                torch.default_generator.manual_seed(0)
                model = _teach(task, AutoTokenizer.from_pretrained(folder))
            save_model(model, str(partial), metadata={"format": "pt"})
            partial.replace(weights)


def build_tokenizer(further_tokens: Sequence[str] = (), template: str = Task.chat_template) -> PreTrainedTokenizerBase:
    """One token for each byte, so that any text can be read, and one for each piece of a response."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    labels, totals = [f" {label}" for label in LABELS], [f"={digit}" for digit in range(10)]
    backend.add_tokens(["<think>", "</think>", "\\boxed{", " wait", *labels, *totals, *further_tokens])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)


def _config(tokenizer: PreTrainedTokenizerBase) -> LlamaConfig:
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,  # a size that vLLM's attention kernels have
        max_position_embeddings=512,
        initializer_range=0.06,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )


@contextmanager
def _one_thread() -> Iterator[None]:
    """Products this small gain little from more threads, and crawl when those threads share their cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _teach(task: Task, tokenizer: PreTrainedTokenizerBase) -> LlamaForCausalLM:
    model = LlamaForCausalLM(_config(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    teachers = [teacher for steps, teacher in task.lessons for _ in range(steps)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _PEAK_LEARNING_RATE, total_steps=len(teachers), pct_start=0.1, cycle_momentum=False
    )
    generator = random.Random(0)
    for step, teacher in enumerate(teachers, 1):
        examples = [_example(task, teacher, tokenizer, generator) for _ in range(_BATCH_SIZE)]
        examples.sort(key=lambda pair: len(pair[0]))
        tokens = sum(int((labels >= 0).sum()) for _, labels in examples)
        # The short and the long half go separately, which spares a third of the work on padding.
        for half in (examples[: _BATCH_SIZE // 2], examples[_BATCH_SIZE // 2 :]):
            ids = pad_sequence([ids for ids, _ in half], batch_first=True)
            labels = pad_sequence([labels for _, labels in half], batch_first=True, padding_value=-100)
            model(input_ids=ids, labels=labels, num_items_in_batch=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        status(f"teaching: {step}/{len(teachers)}")
    return model


def _example(
    task: Task, teacher: Teacher, tokenizer: PreTrainedTokenizerBase, generator: random.Random
) -> tuple[torch.Tensor, torch.Tensor]:
    row = task.draw(generator, "train")
    messages = [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.encode(str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)))
    response = tokenizer.encode(teacher(row, generator) + END)
    given = set(tokenizer.convert_tokens_to_ids(list(task.given)))  # type: ignore[arg-type]
    labels = [-100] * len(prompt) + [-100 if token in given else token for token in response]
    return torch.tensor(prompt + response), torch.tensor(labels)
