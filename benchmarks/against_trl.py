"""Runs crt-lightning and TRL's GRPOTrainer in turn on the same work, and sets the results beside our targets.

Its last line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory, mkdtemp

import torch

from crt_lightning.base.devices import fastest_dtype, named_dtype
from crt_lightning.models.source import ModelSource
from workloads import WORKLOADS, model_name

_QUIET_ENGINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "HF_HUB_DISABLE_TELEMETRY": "1"}
# "steady" is the method that we recommend, with its reference. "stale" is plain GRPO with model.staleness 1.
# "sample" has TorchSampler, the same at _BEFORE, Transformers' continuous batching and vLLM.
_SIDES = {
    "lora": ["trl", "steady"],
    "sample": ["ours", "before", "hf", "vllm"],
    "overlap": ["grpo", "stale"],
    "race": ["trl", "steady", "exits"],
}
_BEFORE = "80a561a"
_USUAL_SIDES = ["trl", "grpo", "steady"]
_TRL_ON_THE_RACE = {"price": 0.16, "micro_batch": 128}  # tuned on seed 1; 0.2 is slower on the default seeds
_COLUMNS = {
    "tokens_per_second": ("tokens/s", ".1f"),
    "seconds": ("step, s", ".1f"),
    "sampling": ("sampling", ".1f"),
    "reference": ("reference", ".1f"),
    "update": ("update", ".1f"),
    "peak_gib": ("peak GiB", ".2f"),
    "share_of_matmul": ("of matmul", ".1%"),
}


def matmul_rate(dtype, device):
    """The best of several large products, in FLOP/s."""
    size = 8192 if device.type == "cuda" else 2048
    square, times = torch.randn(size, size, device=device).to(dtype), []
    for _ in range(8):
        began = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def multiplied_weights(model):
    layers = ModelSource(model).skeleton(torch.float32).modules()
    return sum(layer.weight.numel() for layer in layers if isinstance(layer, torch.nn.Linear))


def run(script, job, scratch, **variables):
    folder = Path(mkdtemp(dir=scratch))
    job = job | {"folder": str(folder / "run"), "result": str(folder / "result.json")}
    environment = _QUIET_ENGINE | os.environ | variables | {"BENCHMARK_JOB": json.dumps(job)}
    command = [sys.executable, Path(__file__).with_name(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-2000:]}{done.stderr[-4000:]}\n{job['method']} failed with status {done.returncode}")
    return json.loads((folder / "result.json").read_text())


def checked_out(commit, scratch):
    folder = mkdtemp(dir=scratch)
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def time_steps(name, side, given, precision, rate, scratch):
    workload = replace(WORKLOADS[name], **given.change)
    model = model_name(workload, Path(scratch))
    job = {"workload": asdict(workload), "model": model, "precision": precision, "method": side}
    variables = {"OMP_NUM_THREADS": "1"} if workload.a_core_each else {}
    if side == "before":
        variables["PYTHONPATH"] = checked_out(_BEFORE, scratch)
    script = "run_sampling.py" if name == "sample" else "run_trl.py" if side == "trl" else "run_crt.py"
    every = run(script, job | {"steps": given.steps or workload.steps}, scratch, **variables)
    steps = every[1:] or every  # the first one warms up
    figures = {key: fmean(step.get(key, 0) for step in steps) for key in {*_COLUMNS, *steps[0]}}
    figures |= {"peak_gib": every[-1]["peak_gib"], "peak_gib_at_a_tenth": every[len(every) // 10]["peak_gib"]}
    figures["tokens_per_second"] = figures["tokens"] / figures["seconds"]
    # For each weight and response token of the policy: 2 FLOP to sample it, and 6 to train on it, or 4 if it is frozen.
    flop = 2 if name == "sample" else 6 if workload.lora_rank else 8
    figures["share_of_matmul"] = flop * multiplied_weights(model) * figures["tokens_per_second"] / rate
    print(f"{name:9}{side:6}" + "".join(f"{figures[key]:>11{form}}" for key, (_, form) in _COLUMNS.items()), flush=True)
    return figures


def time_the_race(side, seeds, scratch):
    ModelSource("testbed:race").location_with_weights()  # teaching it, the first time, is on neither side's clock
    runs = []
    for seed in seeds:
        runs.append(found := run("run_race.py", _TRL_ON_THE_RACE | {"method": side, "seed": seed}, scratch))
        outcome = (
            f"{found['accuracy']:.1%} in {found['tokens']:.1f} "
            f"tokens{'' if found['reached'] else ', short of the result'}"
        )
        spent = f"{found['seconds']:.0f} s ({found['training']:.0f} training) and {found['sampled']:,} tokens sampled"
        print(f"{'race':8}{side:7}  seed {seed}: {spent} to step {found['steps']}, {outcome}", flush=True)
    return runs


def on_the_race(title, key, theirs, ours):
    """A title and a ratio. The peer's runs that fell short are left out, and ours count as spent in vain."""
    reached, ours_reached = ([each[key] for each in runs if each["reached"]] for runs in (theirs, ours))
    if (len(reached), len(ours_reached)) != (len(theirs), len(ours)):
        title += f" ({len(reached)} and {len(ours_reached)} reached it)"
    return title, fmean(reached) * len(ours_reached) / sum(each[key] for each in ours) if reached else None


def targets(results, precision):
    """Rows of a title, a ratio, its target and whether more is better. A ratio is None if a side was not run."""

    def ratio(name, key, first, second):
        sides = results.get(name, {})
        return sides[first][key] / sides[second][key] if {first, second} <= sides.keys() else None

    def speedup(name):
        return ratio(name, "tokens_per_second", "steady", "trl")

    yield "(a), crt_steady against TRL's plain step", speedup("a"), 3 if precision == "bfloat16" else 2.3, True
    yield "(b), a long tail", speedup("b"), 4, True
    yield "(c), vLLM on both sides", speedup("c"), 2, True
    yield "(d), the paper's proportions", speedup("d"), None, True
    yield "(lora), a step of SmolLM3-3B against TRL's with PEFT", speedup("lora"), 2, True
    yield f"(sample), against {_BEFORE}", ratio("sample", "tokens_per_second", "ours", "before"), 4, True
    yield "  once the prompts have been read", ratio("sample", "decoding_rate", "ours", "before"), 4, True
    for side, peer in (("hf", "Transformers' continuous batching"), ("vllm", "vLLM")):
        yield f"(sample), against {peer}", ratio("sample", "tokens_per_second", "ours", side), 1, True
    yield "(episodes), a step of the tool race", speedup("episodes"), 2, True
    yield "(gpu), the paper's model", speedup("gpu"), None, True
    for name in (each for each in WORKLOADS if each != "overlap"):
        yield f"Peak memory on ({name}), over TRL's", ratio(name, "peak_gib", "steady", "trl"), 1, False
    race = results.get("race", {})
    for title, key, first, second, target in (
        ("Time to the race's result, crt_exits against TRL", "seconds", "trl", "exits", 4),
        ("  without either side's start-up", "training", "trl", "exits", None),
        ("  crt_steady against TRL", "seconds", "trl", "steady", None),
        ("Tokens sampled for it, TRL's over crt_exits'", "sampled", "trl", "exits", None),
        ("  crt_steady's over crt_exits'", "sampled", "steady", "exits", 20),
    ):
        if {first, second} <= race.keys():
            yield *on_the_race(title, key, race[first], race[second]), target, True
    if {"grpo", "stale"} <= (sides := results.get("overlap", {})).keys():
        slower = max(sides["grpo"][phase] for phase in ("sampling", "update")) / sides["grpo"]["tokens"]
        yield (
            "Overlapped step, over the slower phase alone",
            1 / sides["stale"]["tokens_per_second"] / slower,
            1.15,
            False,
        )
    for name in (each for each in WORKLOADS if each != "overlap"):
        yield (
            f"crt_steady's cost on ({name}), over our GRPO's",
            ratio(name, "tokens_per_second", "grpo", "steady"),
            1.15,
            False,
        )


def print_targets(rows):
    print(f"\n{'':72}{'measured':>9}{'target':>9}")
    for title, value, target, more_is_better in rows:
        if value is not None:
            is_met = target and (value >= target if more_is_better else value <= target)
            aim = f"{'≥' if more_is_better else '≤'} {target}x".rjust(9) + ("  met" if is_met else "  missed")
            print(f"{title:72}{value:>8.2f}x{aim if target else ''}")


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    every = [*WORKLOADS, "race"]
    add("--workloads", nargs="+", choices=every, default=[name for name in every if name != "gpu"])
    sides = [*_USUAL_SIDES, "crt", "stale", "exits", *_SIDES["sample"]]
    add("--sides", nargs="+", choices=sides, help="By default those that the targets need.")
    add("--precision", choices=["auto", "bfloat16", "float32"], default="auto")
    add("--steps", type=int, help="The first is not counted, unless it is the only one.")
    add("--seeds", nargs="+", type=int, default=[41, 42, 43, 44, 45], help="For the race.")
    add("--change", type=json.loads, default={}, help='Fields of the workloads, as {"problems": 40}.')
    return parser.parse_args()


def main():
    given, device = parse(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = named_dtype(given.precision, device)
    precision, rate = str(dtype).removeprefix("torch."), matmul_rate(dtype, device)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    hardware += f" {'with' if fastest_dtype(device) == torch.bfloat16 else 'without'} native bfloat16"
    print(f"{hardware}, in {precision}: matrix products run at {rate / 1e9:,.0f} GFLOP/s")
    print(" " * 15 + "".join(f"{title:>11}" for title, _ in _COLUMNS.values()), flush=True)
    results = {name: {} for name in given.workloads}
    with TemporaryDirectory() as scratch:
        for name, sides in results.items():
            for side in given.sides or _SIDES.get(name, _USUAL_SIDES):
                if (name == "sample") != (side in _SIDES["sample"]) or (side == "exits" and name != "race"):
                    continue
                if name != "race":
                    sides[side] = time_steps(name, side, given, precision, rate, scratch)
                elif side in _SIDES["race"]:
                    sides[side] = time_the_race(side, given.seeds, scratch)
    print_targets(rows := list(targets(results, precision)))
    print(
        json.dumps({"speedup_vs_trl": rows[0][1], "hardware": hardware, "precision": precision, "workloads": results})
    )


if __name__ == "__main__":
    main()
