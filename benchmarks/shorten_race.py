"""`make study-shorten`: does the promise hold on a few rows? It resumes, and prints the table of docs/results.md.

python benchmarks/shorten_race.py FOLDER [--jobs 2] [--arms 600 3000 exits ...] [--first_seed 301] [--seeds N]

For `shorten`, each seed has a file of its own, drawn anew. The other arms are `fit` on the generated rows. The last
export is then scored on the race's test problems, which are in no file, whatever the verdict was.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path
from statistics import fmean

from crt_lightning.base.files import as_lines, read_log, write_text
from crt_lightning.rollouts import sampled
from crt_lightning.testbed.race import RACE

MODEL, TIME = "testbed:race", "30m"
ROWS = {"600": 600, "3000": 3000, "logs": 3000, "200": 200}
SEEDS = {"600": 5, "3000": 5, "logs": 5, "200": 1, "epsilon": 10, "steady": 5, "exits": 5}
ON_THE_RACE = ["--config=tiny", "--config=race", "--data.val_size=0", "--export.every_n_steps=null"]
METHODS = {
    "steady": ["--config=methods/crt_steady"],
    "epsilon": ["--config=methods/crt_steady", "--trainer.callbacks.AccuracyGuard.epsilon=0.03"],
    "exits": ["--config=methods/crt_exits"],
}
SCORING = ["--benchmarks=race", "--grader=MathGrader", "--max_tokens=64", "--temperature=1", "--top_p=1"]
AS_WRITTEN = ["--system_prompt=null", "--user_prompt={question}", "--dtype=float32"]


def command(log, *args):
    with log.open("a") as output:
        how = {"stdout": output, "stderr": output, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        status = subprocess.run([sys.executable, "-m", "crt_lightning", *map(str, args)], **how).returncode
    if status not in (0, 3):
        sys.exit(f"{args[0]} failed; see {log}")


def write_rows(path, arm, seed):
    generator = random.Random(f"{arm} {seed}")
    rows = islice((RACE.draw(generator, "train") for _ in count()), ROWS[arm])
    if arm == "logs":
        rows = ({"request": {"messages": [{"role": "user", "content": row["question"]}]}} for row in rows)
    write_text(path, as_lines(rows))


def scores(model, folder, samples):
    command(
        folder / "log", "evaluate", model, f"--out={folder / 'truth'}", f"--samples={samples}", *SCORING, *AS_WRITTEN
    )
    rows = list(read_log(folder / "truth/race/responses.jsonl"))
    return {
        "accuracy": fmean(row["correct"] for row in rows),
        "tokens": fmean(row["length"] for row in rows),
    }


def trial(root, arm, seed):
    folder = root / f"{arm}-{seed}"
    if not (done := folder / "trial.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        began, job, seeded = time.monotonic(), folder / "job", f"--seed_everything={seed}"
        if arm in METHODS:
            resume = ["--ckpt_path=last"] * (job / "run/config.yaml").exists()
            flags = [*ON_THE_RACE, *METHODS[arm], seeded, f"--trainer.default_root_dir={job / 'run'}"]
            command(folder / "log", "fit", *flags, *resume)
        else:
            write_rows(rows := folder / "rows.jsonl", arm, seed)
            command(folder / "log", "shorten", MODEL, rows, f"--out={job}", f"--time={TIME}", seeded)
        found = {"seconds": time.monotonic() - began, "decision": "" if arm in METHODS else "declined"}
        if (verdict := job / "report.verdict.json").exists():
            found["decision"] = json.loads(verdict.read_text())["decision"]
        for export in job.glob("run/exports/step-*"):
            found |= scores(export, folder, samples=1)
            found["sampled"] = sum(sampled(step, "tokens") for step in read_log(job / "run/metrics.jsonl"))
        write_text(done, json.dumps(found))
    return json.loads(done.read_text())


def row_of(arm, trials, base):
    decisions = [each["decision"] for each in trials if each["decision"]]
    verdicts = ", ".join(f"{decisions.count(each)} {each}" for each in sorted(set(decisions)))
    trained = [each for each in trials if "accuracy" in each]
    changes = ", ".join(f"{100 * (each['accuracy'] - base['accuracy']):+.1f}" for each in trained)
    savings = [1 - each["tokens"] / base["tokens"] for each in trained]
    saved = f"{fmean(savings):.1%} ({min(savings):.0%} to {max(savings):.0%})" if trained else ""
    drawn = f"{fmean(each['sampled'] for each in trained):,.0f}" if trained else ""
    return f"| {arm} | {changes} | {saved} | {drawn} | {verdicts} | {fmean(each['seconds'] for each in trials):.0f} |"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--arms", nargs="+", default=list(SEEDS), choices=list(SEEDS))
    parser.add_argument("--first_seed", type=int, default=301)
    parser.add_argument("--seeds", type=int, help="for every arm, in place of its own number")
    args = parser.parse_args()
    (folder := args.folder / "base").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        base = pool.submit(scores, MODEL, folder, samples=4)
        trials = {
            arm: [
                pool.submit(trial, args.folder, arm, args.first_seed + each) for each in range(args.seeds or SEEDS[arm])
            ]
            for arm in args.arms
        }
    print(f"base: {base.result()['accuracy']:.1%} in {base.result()['tokens']:.1f} tokens")
    print("| Arm | Change by seed, points | Shorter | Sampled | Verdicts | Seconds |\n|---|---|---|--:|---|--:|")
    for arm, own in trials.items():
        print(row_of(arm, [each.result() for each in own], base.result()))


if __name__ == "__main__":
    main()
