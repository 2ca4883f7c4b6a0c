"""Times all that a CRT step does besides running the model, at 128 x 16 responses of 4,096 tokens from each model.

Arguments go to `fit`, such as --data.root DIR.
"""

import json
import random
import sys
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
from lightning import Callback
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from crt_lightning.cli import main
from crt_lightning.sampling import Completion, Sampler
from workloads import WORKLOADS

TOKENS, STEPS, SHARE_RIGHT, WRONG_ANSWERS = 4096, 5, 0.7, 4


class Script(Sampler):
    """Gives worked solutions as reasoning. The wrong answers to a problem are the golds of a few others."""

    seconds = 0.0

    def check(self, *_):
        pass

    start = load_weights = sleep = close = check

    def fingerprint(self):
        return "script"

    def prepare(self, problems, tokenizer):
        self.golds, self.tokenizer = {tuple(each.prompt_ids): each.gold for each in problems}, tokenizer
        solutions = " ".join(each.columns.get("solution") or each.columns["answer"] for each in problems)
        self.reasoning = torch.tensor(tokenizer.encode(solutions, verbose=False))

    def sample(self, requests, settings, progress):
        began, groups = time.perf_counter(), []
        for request in requests:
            draw, gold = random.Random(request.seed), self.golds[tuple(request.prompt_ids)]
            wrong = draw.sample(list(self.golds.values()), WRONG_ANSWERS)
            answers = [gold if draw.random() < SHARE_RIGHT else draw.choice(wrong) for _ in range(request.count)]
            groups.append([self.response(answer, draw) for answer in answers])
        self.seconds += time.perf_counter() - began
        return groups

    def response(self, answer, draw):
        ending = [*self.tokenizer.encode(f"</think>So it is $\\boxed{{{answer}}}$."), self.tokenizer.eos_token_id]
        start = draw.randrange(len(self.reasoning) - TOKENS)
        ids = torch.cat([self.reasoning[start : start + TOKENS - len(ending)], torch.tensor(ending)])
        return Completion(ids, torch.zeros(TOKENS), truncated=False)


class Clock(Callback):
    def on_train_start(self, trainer, pl_module):
        problems = [problem for step in range(STEPS) for problem in trainer.datamodule.train_dataloader().batch(step)]
        pl_module.models.sampler.prepare(problems, pl_module.models.source.tokenizer)
        self.marks = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        batch.advantages = torch.zeros_like(batch.advantages)  # so that the update has no work
        self.marks.append(time.perf_counter() - pl_module.models.sampler.seconds)

    def on_train_end(self, trainer, pl_module):
        seconds = [round(later - earlier, 2) for earlier, later in zip(self.marks, self.marks[1:], strict=False)]
        print(json.dumps({"seconds_a_step": fmean(seconds), "steps": seconds}))
        sys.exit()


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        name, model = WORKLOADS["a"].model, Path(scratch) / "model"
        config = AutoConfig.from_pretrained(name, num_hidden_layers=1, hidden_size=72, intermediate_size=8)
        AutoModelForCausalLM.from_config(config).save_pretrained(model)
        AutoTokenizer.from_pretrained(name).save_pretrained(model)
        flags = [f"--model.name={model}", "--model.sampler=overhead.Script", "--model.reference_cache=false"]
        flags += ["--data.val_size=0", f"--trainer.max_steps={STEPS}", f"--trainer.default_root_dir={scratch}/run"]
        flags += ["--data.batch_size=128", "--model.group_size=16"]
        flags += ["--samples.every_n_steps=1", "--trainer.callbacks+=overhead.Clock"]
        sys.exit(main(["fit", "--config=methods/crt", *flags, *sys.argv[1:]]))
