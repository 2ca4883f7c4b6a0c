"""Times TRL's GRPOTrainer, for against_trl.py."""

import json
import time
from itertools import islice
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from workloads import LEARNING_RATE, TEMPERATURE, chats, coin, job, peak_gib

workload, given = job()
steps = []


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def reward(completions, completion_ids, **_):
    steps[-1] |= {"sampling": now() - steps[-1]["began"], "tokens": sum(map(len, completion_ids))}
    return [float(coin(completion[0]["content"])) for completion in completions]


def reward_of_episodes(completions, completion_ids, answer, **_):
    results = sum(turn["role"] == "tool" for completion in completions for turn in completion)
    tokens = sum(map(len, completion_ids)) - 2 * results  # a result is two tokens, which the model did not write
    steps[-1] |= {"sampling": now() - steps[-1]["began"], "tokens": tokens}
    return [float(f"{{{gold}}}" in turns[-1]["content"]) for turns, gold in zip(completions, answer, strict=True)]


class Clock(TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        steps.append({"began": now()})

    def on_step_end(self, *args, **kwargs):
        seconds = now() - steps[-1].pop("began")
        steps[-1] |= {"seconds": seconds, "update": seconds - steps[-1]["sampling"], "peak_gib": peak_gib()}


settings = {
    "max_steps": given["steps"],
    "num_generations": workload.group_size,
    "max_completion_length": workload.max_tokens,
    "temperature": TEMPERATURE,
    "learning_rate": LEARNING_RATE,
    "gradient_accumulation_steps": workload.problems
    * workload.group_size
    // workload.trl["per_device_train_batch_size"],
    "gradient_checkpointing": workload.activation_checkpointing,
    "bf16": given["precision"] == "bfloat16",
    "model_init_kwargs": {"dtype": given["precision"] if workload.lora_rank else "float32"},
    "optim": "adamw_torch_fused",
    "use_cpu": not torch.cuda.is_available(),
    "use_vllm": workload.vllm,
    "save_strategy": "no",
    "report_to": "none",
}
if workload.vllm:
    import vllm
    from trl.generation import vllm_generation

    # TRL has no setting for these, and gets the same engine as we do.
    engine = {"dtype": given["precision"], "kv_cache_memory_bytes": 2 << 30, "enforce_eager": settings["use_cpu"]}
    vllm_generation.LLM = lambda **arguments: vllm.LLM(**arguments | engine)

    def reload_weights(self):
        weights = iter(self.model.state_dict().items())
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self.llm.reset_prefix_cache()

    if settings["use_cpu"]:  # there vLLM repacks its weights, and TRL's own way of replacing them fails
        vllm_generation.VLLMGeneration.sync_weights = reload_weights
    settings |= {"vllm_mode": "colocate", "vllm_max_model_length": 1024, "vllm_importance_sampling_correction": False}

problems = Dataset.from_dict({"prompt": chats(workload.problems * given["steps"], workload.user_prompt)})
config = GRPOConfig(given["folder"], **settings | workload.trl)
lora = LoraConfig(r=workload.lora_rank, lora_alpha=32, target_modules="all-linear") if workload.lora_rank else None
further = {}
if workload.has_tools:
    from crt_lightning.testbed.tool_race import RESPONSE_TEMPLATE, TOOL_RACE, Race

    rows = islice(TOOL_RACE.rows("train"), len(problems))
    problems = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in rows])
    tokenizer = AutoTokenizer.from_pretrained(given["model"], response_template=RESPONSE_TEMPLATE, padding_side="left")
    further, reward = {"environment_factory": Race, "processing_class": tokenizer}, reward_of_episodes
GRPOTrainer(given["model"], reward, config, problems, callbacks=[Clock()], peft_config=lora, **further).train()
Path(given["result"]).write_text(json.dumps(steps))
