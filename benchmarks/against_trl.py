"""Runs crt-lightning and TRL's GRPOTrainer in turn on the same work. Its last line is JSON."""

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

from crt_lightning.base.devices import named_dtype
from crt_lightning.models.source import ModelSource
from workloads import WORKLOADS, model_name

_QUIET_ENGINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "HF_HUB_DISABLE_TELEMETRY": "1"}
_COLUMNS = {
    "tokens_per_second": ("tokens/s", ".0f"),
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


def measure(side, job, scratch):
    folder = Path(mkdtemp(dir=scratch))
    job = job | {"method": side, "folder": str(folder / "run"), "result": str(folder / "result.json")}
    script = Path(__file__).with_name("run_trl.py" if side == "trl" else "run_crt.py")
    environment = _QUIET_ENGINE | os.environ | {"BENCHMARK_JOB": json.dumps(job)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-2000:]}{done.stderr[-4000:]}\n{side} failed with status {done.returncode}")
    every = json.loads((folder / "result.json").read_text())
    steps = every[1:] or every  # the first one warms up
    means = {name: fmean(step.get(name, 0) for step in steps) for name in ("tokens", *_COLUMNS)}
    peaks = {"peak_gib": every[-1]["peak_gib"], "peak_gib_at_a_tenth": every[len(every) // 10]["peak_gib"]}
    return means | peaks | {"tokens_per_second": means["tokens"] / means["seconds"]}


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["a", "b", "c"])
    add("--sides", nargs="+", choices=["trl", "grpo", "steady"], help="By default trl and grpo, and crt on a and gpu.")
    add("--precision", choices=["auto", "bfloat16", "float32"], default="auto")
    add("--steps", type=int, default=3, help="The first is not counted, unless it is the only one.")
    add("--change", type=json.loads, default={}, help='Fields of the workloads, as {"problems": 40}.')
    return parser.parse_args()


def main():
    given, device = parse(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = named_dtype(given.precision, device)
    precision, rate = str(dtype).removeprefix("torch."), matmul_rate(dtype, device)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, {precision}: matrix products run at {rate / 1e9:,.0f} GFLOP/s")
    print(" " * 9 + "".join(f"{title:>11}" for title, _ in _COLUMNS.values()), flush=True)
    results = {}
    with TemporaryDirectory() as scratch:
        for name in given.workloads:
            workload = replace(WORKLOADS[name], **given.change)
            model = model_name(workload, Path(scratch))
            job = {"workload": asdict(workload), "model": model, "precision": precision, "steps": given.steps}
            sides = results[name] = {}
            for side in sorted(
                given.sides or ["trl", "grpo", *(["crt"] if name in ("a", "gpu") else [])], reverse=True
            ):
                figures = sides[side] = measure(side, job, scratch)
                # For each weight and response token: 2 FLOP to sample it, 6 to train on it, 2 for the reference's.
                useful = (10 if side == "crt" else 8) * multiplied_weights(model) * figures["tokens_per_second"]
                figures["share_of_matmul"] = useful / rate
                cells = "".join(f"{figures[key]:>11{form}}" for key, (_, form) in _COLUMNS.items())
                if side != "trl" and "trl" in sides:
                    figures["speedup"] = figures["tokens_per_second"] / sides["trl"]["tokens_per_second"]
                    cells += f"   {figures['speedup']:.2f}x"
                print(f"{name:4}{side:5}{cells}", flush=True)
    speedup = results.get("a", {}).get("grpo", {}).get("speedup")
    print(json.dumps({"speedup_vs_trl": speedup, "hardware": hardware, "precision": precision, "workloads": results}))


if __name__ == "__main__":
    main()
