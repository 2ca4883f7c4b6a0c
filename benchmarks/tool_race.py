"""`make study-tools`: does `shorten --tools` make an agent cheaper and no worse? It resumes, and prints its table.

python benchmarks/tool_race.py FOLDER [--jobs 2] [--first_seed 401] [--seeds 5]

Each seed has a file of its own. The last export is then scored on the tool race's test problems, which are in no file,
whatever the verdict was. So is the base, as it is and under each cap on turns.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from crt_lightning.base.files import as_lines, write_text
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.results.store import BenchmarkFolder
from crt_lightning.settings.episodes import EpisodeSettings
from crt_lightning.testbed.tool_race import MOVES, TOOL_RACE, least_cost
from shorten_race import AS_WRITTEN, command

MODEL, TOOLS, ROWS = "testbed:tool_race", "--tools=crt_lightning.testbed.tool_race.Race", 3000
COST = EpisodeSettings().cost


def scores(model, folder, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    how = ["--benchmarks=tool_race", "--grader=MathGrader", "--max_tokens=96", TOOLS, *AS_WRITTEN]
    command(folder / "log", "evaluate", model, f"--out={folder / 'truth'}", *how, "--samples=1", *flags)
    found = Outcomes.load(BenchmarkFolder(folder / "truth/tool_race"))
    return {"accuracy": found.correct.mean(), "calls": found.calls.mean(), "cost": COST(found.usage).mean()}


def trial(root, seed):
    if not (done := (folder := root / f"seed-{seed}") / "trial.json").exists():
        generator, began = random.Random(f"tools {seed}"), time.monotonic()
        folder.mkdir(parents=True, exist_ok=True)
        write_text(rows := folder / "rows.jsonl", as_lines(TOOL_RACE.draw(generator, "train") for _ in range(ROWS)))
        command(folder / "log", "shorten", MODEL, rows, f"--out={folder / 'job'}", f"--seed_everything={seed}", TOOLS)
        found = {"seconds": time.monotonic() - began}
        found["decision"] = json.loads((folder / "job/report.verdict.json").read_text())["decision"]
        (export,) = folder.glob("job/run/exports/step-*")
        write_text(done, json.dumps(found | scores(export, folder)))
    return json.loads(done.read_text())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for name, default in {"jobs": 2, "first_seed": 401, "seeds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        trials = {f"seed {seed}": pool.submit(trial, args.folder, seed) for seed in seeds}
        others = {"base": pool.submit(scores, MODEL, args.folder / "base", "--samples=2")}
        for cap in range(3, MOVES + 1):
            others[f"base, at most {cap} turns"] = pool.submit(
                scores, MODEL, args.folder / f"cap-{cap}", f"--turn_cap={cap}"
            )
    rows, base = {name: each.result() for name, each in (others | trials).items()}, others["base"].result()
    print(
        "| Model | Accuracy, % | Change | Calls | Cost | Cheaper, % | Least cost | Verdict |\n|---|"
        + "--:|" * 6
        + "---|"
    )
    for name, row in rows.items():
        accuracy, saving = 100 * row["accuracy"], 100 * (1 - row["cost"] / base["cost"])
        figures = f"{accuracy:.1f} | {accuracy - 100 * base['accuracy']:+.1f} | {row['calls']:.2f} | {row['cost']:.1f}"
        least = least_cost(row["accuracy"], COST)
        print(f"| {name} | {figures} | {saving:.0f} | {least:.1f} | {row.get('decision', '')} |")
    print(f"`shorten` took {fmean(rows[name]['seconds'] for name in trials):.0f} seconds a seed")


if __name__ == "__main__":
    main()
