"""Times `crt-lightning fit`, for against_trl.py."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
from lightning import Callback

from crt_lightning.cli import main
from crt_lightning.grading import Grader, Verdict
from workloads import LEARNING_RATE, TEMPERATURE, coin, job, peak_gib

workload, given = job()


class Coin(Grader):
    def grade(self, attempts):
        return [Verdict.CORRECT if coin(attempt.response) else Verdict.WRONG for attempt in attempts]


def give_each_a_core():
    first, second, *_ = sorted(os.sched_getaffinity(0))
    for core, processes in ((first, [psutil.Process()]), (second, psutil.Process().children(recursive=True))):
        for thread in (thread for process in processes for thread in process.threads()):
            os.sched_setaffinity(thread.id, {core})


class Clock(Callback):
    """A step lasts from the end of the one before, so that logging and the data count too.

    Steps whose reference responses are drawn in one batch each pay an equal share of its time.
    """

    def on_train_epoch_start(self, trainer, pl_module):
        if not trainer.global_step:
            if workload.a_core_each:
                give_each_a_core()
            self.steps, self.began = [], time.perf_counter()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        metrics, seconds, self.began = batch.metrics, time.perf_counter() - self.began, time.perf_counter()
        phases = {"sampling": metrics["time/policy"], "update": metrics["time/update"]}
        reference = metrics.get("time/reference", 0) + metrics.get("time/served_reference", 0)
        serves_both = pl_module.models.sampler.holds_adapters and not pl_module.models.sampler.shares_base
        is_beside = serves_both or pl_module.models.reference_has_servers
        sharing = 1 if is_beside else trainer.job.settings.model.reference_steps
        if (trainer.global_step - 1) % sharing == 0:
            self.share, seconds, reference = reference / sharing, seconds - reference, 0
        step = {"seconds": seconds + self.share, "reference": reference + self.share, "peak_gib": peak_gib(), **phases}
        self.steps.append(step | {"tokens": metrics["policy/tokens"], "skipped": metrics["train/no_signal"]})
        if trainer.global_step == given["steps"]:
            Path(given["result"]).write_text(json.dumps(self.steps))
            sys.exit()  # a checkpoint and an export are no part of a step


if __name__ == "__main__":
    flags = {
        "model.name": given["model"],
        "model.group_size": workload.group_size,
        "model.compute_dtype": given["precision"],
        "model.sampling": {"max_tokens": workload.max_tokens, "temperature": TEMPERATURE},
        "model.serving": {"top_p": 1.0, "top_k": 0},  # as TRL samples, whatever the model's own decoding is
        "model.optimizer.lr": LEARNING_RATE,
        "model.update.token_budget": workload.token_budget,
        "model.update.activation_checkpointing": workload.activation_checkpointing,
        "model.lora.rank": workload.lora_rank,
        "model.sampler": "VLLMSampler" if workload.vllm else "TorchSampler",
        "model.grader": "run_crt.Coin",
        "model.reference_cache": False,
        "model.staleness": int(given["method"] == "stale"),
        "data.datasets": ["word_problems"],
        "data.batch_size": workload.problems,
        "data.val_size": 0,
        "data.guard_fraction": 0,  # it ends long before max_steps, and so sees no row twice
        "trainer.max_steps": given["steps"] + 100,  # nothing is drawn ahead for steps past the end
        "trainer.callbacks+": "run_crt.Clock",
        "trainer.default_root_dir": given["folder"],
        "checkpoints.every_n_steps": None,
        "export.every_n_steps": None,
    }
    if workload.user_prompt:
        flags |= {"data.system_prompt": None, "data.user_prompt": workload.user_prompt}
    if workload.has_tools:
        flags |= {"model.tools": "crt_lightning.testbed.tool_race.Race", "model.grader": "MathGrader"}
        flags |= {"data.datasets": ["tool_race"], "data.system_prompt": None, "data.user_prompt": "{question}"}
    if given["method"] == "crt":  # with this margin its controller picks the coin, which varies in nearly every group
        flags["trainer.callbacks.RectificationController.tau"] = -2
    texts = {
        flag: each if isinstance(each, str) else json.dumps(each) for flag, each in (flags | workload.ours).items()
    }
    method = {"steady": "crt_steady", "crt": "crt"}.get(given["method"], "accuracy_only")
    sys.exit(main(["fit", f"--config=methods/{method}", *(f"--{flag}={text}" for flag, text in texts.items())]))
