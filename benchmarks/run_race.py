"""Times one trainer from its start until its model has the race's result, for against_trl.py.

The result is a third fewer tokens than the base model, within half a point of its accuracy. It must hold at three
checks in a row, and the clock stops at the first of them. crt_exits gets no such help: it runs to its own end, and is
checked once. Checking is not timed.
"""

import json
import os
import sys
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import fmean

import psutil

LONGEST, CHECK_EVERY, IN_A_ROW, HELD_OUT = 300, 10, 3, 4096
SHARE_OF_TOKENS, MARGIN = 2 / 3, 0.005
given = json.loads(os.environ["BENCHMARK_JOB"])


class Finish:
    """Accuracy is the exact chance of winning from where each response stopped, at temperature 1."""

    def __init__(self):
        self.untimed, self.streak, self.sampled = 0.0, [], 0
        with self._untimed():
            import torch

            from crt_lightning.sampling import ModelSource, Request, TorchSampler
            from crt_lightning.testbed.race import RACE

            self.source, self.sampler = ModelSource("testbed:race"), TorchSampler()
            self.sampler.start(self.source, torch.float32, torch.device("cpu"))
            self.rows = list(islice(RACE.rows("test"), HELD_OUT))
            chats = [[{"role": "user", "content": row["question"]}] for row in self.rows]
            prompts = self.source.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
            self.requests = [Request(prompt, 1, seed) for seed, prompt in enumerate(prompts)]
            self.base = self._score()

    def begin(self):
        """Imports, reading the rows and loading the model are over."""
        self.startup = self._clock()

    def check(self, step, weights, last=LONGEST):
        """It ends the process at the result, or at the last step."""
        if step != last and (step % CHECK_EVERY or given["method"] == "exits"):
            return
        with self._untimed():
            self.sampler.load_weights(weights())
            accuracy, tokens = self._score()
        print(f"step {step}: {accuracy:.2%} in {tokens:.1f} tokens, from {self.base[0]:.2%} in {self.base[1]:.1f}")
        seconds = self._clock()
        reached = accuracy >= self.base[0] - MARGIN and tokens <= SHARE_OF_TOKENS * self.base[1]
        figures = {"reached": reached, "steps": step, "seconds": seconds, "accuracy": accuracy, "tokens": tokens}
        figures |= {"sampled": self.sampled, "training": seconds - self.startup}
        self.streak = [*self.streak, figures] if reached else []
        if len(self.streak) == IN_A_ROW or step == last:
            Path(given["result"]).write_text(json.dumps([*self.streak, figures][0]))
            sys.exit()

    def _clock(self):
        return time.time() - psutil.Process().create_time() - self.untimed

    def _score(self):
        from crt_lightning.sampling import Decoding
        from crt_lightning.testbed.race import expected_accuracy

        groups = self.sampler.sample(self.requests, Decoding(48, 1.0), lambda *_: None)
        texts = self.source.tokenizer.batch_decode([each.token_ids[:-1].tolist() for (each,) in groups])
        pairs = zip(self.rows, texts, strict=True)
        accuracy = fmean(expected_accuracy(row["question"], text, is_right(text, row["answer"])) for row, text in pairs)
        return accuracy, fmean(len(each.token_ids) for (each,) in groups)

    @contextmanager
    def _untimed(self):
        began = time.time()
        yield
        self.untimed += time.time() - began


def is_right(response, answer):
    return f"</think>\\boxed{{{answer}}}" in response


def ours():
    from lightning import Callback

    from crt_lightning.cli import main
    from crt_lightning.rollouts import sampled

    global Watch  # the command line finds a callback by its module and name

    class Watch(Callback):
        def on_train_start(self, trainer, pl_module):
            self.finish = Finish()
            self.finish.begin()

        def on_train_batch_end(self, trainer, pl_module, _, batch, *__):
            self.finish.sampled += sampled(batch.metrics, "tokens")
            self.finish.check(trainer.global_step, pl_module.models.weights.merged, trainer.max_steps)

    flags = [f"--config={name}" for name in ("tiny", "race", f"methods/crt_{given['method']}")]
    flags += [
        "--trainer.accelerator=cpu",
        "--data.val_size=0",
        "--model.reference_cache=false",
        "--trainer.callbacks+=__main__.Watch",
    ]
    sys.exit(
        main(["fit", *flags, f"--seed_everything={given['seed']}", f"--trainer.default_root_dir={given['folder']}"])
    )


def trl():
    """The batch, the optimiser and the schedule are those of configs/race.yaml."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    finish = Finish()
    from crt_lightning.testbed.race import RACE  # loaded by now, so our imports are not on TRL's time

    def reward(completions, completion_ids, answer, **_):
        texts = finish.source.tokenizer.batch_decode(completion_ids)
        finish.sampled += sum(map(len, completion_ids))
        price = given["price"] / finish.base[1]
        return [is_right(*each) - price * len(ids) for *each, ids in zip(texts, answer, completion_ids, strict=True)]

    class Watch(TrainerCallback):
        def on_train_begin(self, *_, **__):
            finish.begin()

        def on_step_end(self, args, state, control, model, **_):
            finish.check(state.global_step, model.state_dict().items)

    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in RACE.rows("train")
    ]
    settings = {
        "max_steps": LONGEST,
        "seed": given["seed"],
        "num_generations": 8,
        "per_device_train_batch_size": given["micro_batch"],
        "gradient_accumulation_steps": 256 // given["micro_batch"],
        "max_completion_length": 48,
        "scale_rewards": "none",
        "learning_rate": 2e-4,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.01,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    config = GRPOConfig(given["folder"], **settings)
    GRPOTrainer(finish.source.location, reward, config, Dataset.from_list(rows), callbacks=[Watch()]).train()


if __name__ == "__main__":
    (trl if given["method"] == "trl" else ours)()
