"""One two-rank run on the testbed meets random faults, and must end with the metrics of an unbroken run.

    make soak ARGS="--seed 1"

The seed sets the faults, their steps and their places. The moment within a step also depends on the machine.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import toys
from crt_lightning.grading.workers.pool import children_of
from crt_lightning.run.folder import RunFolder

VERIFIER = """
import re, time
from pathlib import Path

def score(response, answer):
    try:
        kind = Path(__file__).with_name("outage").read_text()
    except FileNotFoundError:
        return re.findall(r"\\d+", response)[-1:] == [answer]
    if kind == "timeout":
        time.sleep(60)
    return {"nan": float("nan"), "none": None}[kind]
"""
OUTAGES = ["nan", "none", "timeout", "exception"]
DEADLINE = 900


class Soak:
    def __init__(self, home, name, steps, seed):
        self.home, self.run, self.steps = home, RunFolder(home / name), steps
        self.log, self.random, self.process = home / f"{name}.log", random.Random(seed), None
        self.cache = home / f"{name}-cache"

    def start(self):
        if self.run.config.exists():
            flags = ["--config", self.run.config, "--ckpt_path=last"]
        else:
            grader = {"function": f"{self.home}/verifier.py:score", "workers": 1, "timeout": 1}
            flags = ["--config=tiny", f"--trainer.default_root_dir={self.run.path}", "--trainer.devices=2"]
            flags += [f"--trainer.max_steps={self.steps}", "--checkpoints.every_n_steps=3", "--checkpoints.keep=3"]
            flags += ["--data.batch_size=4", "--data.val_size=32", f"--model.reference_cache={self.cache}"]
            flags += [f"--model.grader={json.dumps({'class_path': 'Verifier', 'init_args': grader})}"]
            flags += ["--model.grader_patience=15", f"--trainer.callbacks.StageSwitch.at_latest={self.steps // 2}"]
        with self.log.open("a") as log:
            self.log_start = log.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-m", "crt_lightning", "fit", *map(str, flags)],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def output(self):
        return self.log.read_bytes()[self.log_start :].decode()

    def until(self, condition):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, f"it ended or hung; see {self.log}"
            time.sleep(0.02)

    def reach(self, step):
        def steps_shown():
            lines = (line.split() for line in self.output().splitlines() if line.startswith("step "))
            return [int(words[1].split("/")[0]) for words in lines if "/" in "".join(words[1:2])]

        if self.process is None:
            self.start()
        self.until(lambda: max(steps_shown(), default=0) >= step)
        time.sleep(self.random.uniform(0, 0.3))

    def ended(self, *statuses):
        status = self.process.wait(DEADLINE)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        assert status in statuses and "Traceback" not in self.output(), f"status {status}; see {self.log}"
        self.process = None

    def second_rank(self):
        children = children_of(self.process.pid)
        return next(pid for pid in children if b"\0fit\0" in Path(f"/proc/{pid}/cmdline").read_bytes())

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.ended(-signal.SIGKILL)

    def kill_second_rank(self):
        os.kill(self.second_rank(), signal.SIGKILL)
        self.ended(1, -signal.SIGKILL)

    def terminate(self):
        self.process.terminate()
        self.ended(143)

    def freeze_and_terminate(self):
        os.kill(self.second_rank(), signal.SIGSTOP)
        self.terminate()

    def begin_outage(self):
        (self.home / "next").write_text(self.random.choice(OUTAGES))
        return (self.home / "next").rename(self.home / "outage")

    def passing_outage(self):
        seen, outage = self.output().count("Trying again"), self.begin_outage()
        self.until(lambda: self.output().count("Trying again") > seen)
        outage.unlink()

    def lasting_outage(self):
        outage = self.begin_outage()
        self.ended(1)
        outage.unlink()

    def damage(self, files):
        file = self.random.choice(sorted(file for file in files if file.is_file()))
        data = file.read_bytes()
        place = self.random.randrange(len(data))
        file.write_bytes(self.random.choice([data[:place], data[:place] + bytes(512) + data[place + 512 :]]))

    def damage_checkpoint(self):
        self.terminate()
        if len(self.run.saved("checkpoints")) < 2:
            return "skipped, with no checkpoint to go back to"
        self.damage(self.run.last_checkpoint().iterdir())

    def damage_cache_and_log(self):
        self.kill()
        self.damage(self.cache.rglob("*.npz"))
        with self.run.metrics.open("a") as file:
            file.write('{"step": 9')

    def move_folder(self):
        self.kill()
        self.run = RunFolder(self.run.path.rename(f"{self.run.path}-moved"))


FAULTS = [
    Soak.kill, Soak.kill_second_rank, Soak.terminate, Soak.freeze_and_terminate, Soak.passing_outage,
    Soak.lasting_outage, Soak.damage_checkpoint, Soak.damage_cache_and_log, Soak.move_folder,
]  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=20)
    given = parser.parse_args()
    home, steps = Path(mkdtemp(prefix="crt-soak-")), 3 * given.faults + 20
    (home / "verifier.py").write_text(VERIFIER)
    print(f"Working in {home}", flush=True)
    whole, broken = (Soak(home, name, steps, given.seed) for name in ("whole", "broken"))
    # Every kind comes up, and the rest are drawn.
    faults = [*FAULTS, *broken.random.choices(FAULTS, k=given.faults)][: given.faults]
    broken.random.shuffle(faults)
    moments = sorted(broken.random.sample(range(1, steps - 20), len(faults)))
    try:
        for fault, step in zip(faults, moments, strict=True):
            broken.reach(step)
            print(f"From step {step}: {fault.__name__} {fault(broken) or ''}", flush=True)
        for soak in (broken, whole):
            soak.reach(1)
            soak.ended(0)
    finally:
        for soak in (soak for soak in (broken, whole) if soak.process):
            with suppress(ProcessLookupError):
                os.killpg(soak.process.pid, signal.SIGKILL)
    assert toys.metrics(broken.run.path) == toys.metrics(whole.run.path), "the metrics differ"
    assert broken.run.summary.read_text() == whole.run.summary.read_text(), "the summaries differ"
    exports = [(soak.run.export(steps) / "model.safetensors").read_bytes() for soak in (broken, whole)]
    assert exports[0] == exports[1], "the weights differ"
    counts = ", ".join(f"{count} {name}" for name, count in Counter(fault.__name__ for fault in faults).items())
    print(f"After {counts}: all {steps} steps' metrics, the summary and the weights equal the unbroken run's.")


if __name__ == "__main__":
    main()
