"""Builds a report over 12 checkpoints x 1,319 questions x 16 samples, and prints its time, memory and size."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from crt_lightning.grading import Verdict
from crt_lightning.results.rows import ModelDescription, QuestionRow, Reply, ResponseRow
from crt_lightning.results.store import ModelFolder

QUESTIONS, SAMPLES, CHECKPOINTS = 1319, 16, 12
TOKENS, CHARACTERS_A_TOKEN = 1869, 4  # the 1.5B model's mean on GSM8K


def write_results(root: Path) -> None:
    draw = np.random.default_rng(0)
    skill, size = draw.beta(1.6, 0.3, QUESTIONS), draw.lognormal(np.log(TOKENS) - 0.25, 0.7, QUESTIONS)
    settings = {"questions": QUESTIONS, "samples": SAMPLES, "max_tokens": 32768, "temperature": 0.6, "top_p": 0.95}
    questions = [
        QuestionRow(id=str(n), question="Why? " * 50, prompt="", answer="1", columns={}, original=n, unit=n)
        for n in range(QUESTIONS)
    ]
    for step in range(0, 10 * CHECKPOINTS + 1, 10):
        model = ModelFolder(root / (f"step-{step}" if step else "base"))
        identity = {"weights": str(step), "location": "run", "dtype": "float32"}
        model.claim(ModelDescription(name="run", step=step or None, is_base=not step, **identity))
        (folder := model.benchmark("gsm8k")).begin(settings, questions)
        for question in range(QUESTIONS):
            lengths = 1 + size[question] * (1 - step / 300) * draw.gamma(4, 1 / 4, SAMPLES)
            folder.add(
                response(question, sample, int(length), bool(draw.random() < skill[question]))
                for sample, length in enumerate(lengths)
            )


def response(question: int, sample: int, length: int, correct: bool) -> ResponseRow:
    reply = Reply(text="x" * CHARACTERS_A_TOKEN * length, length=length, truncated=False)
    verdict = Verdict.CORRECT if correct else Verdict.WRONG
    return ResponseRow(question=question, sample=sample, reply=reply, correct=correct, verdict=verdict, gzip_ratio=0.4)


def main() -> None:
    with TemporaryDirectory() as name:
        write_results(root := Path(name))
        stored, began = sum(file.stat().st_size for file in root.rglob("*.jsonl")), time.perf_counter()
        command = [sys.executable, "-m", "crt_lightning", "report", name, f"--out={root / 'report.html'}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        figures = {
            "responses_gb": stored / 1e9,
            "seconds": time.perf_counter() - began,
            "peak_memory_gb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9,
            "page_mb": (root / "report.html").stat().st_size / 1e6,
        }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
