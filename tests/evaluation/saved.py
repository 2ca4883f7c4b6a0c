"""Writes evaluation results without a model."""

import numpy as np

from crt_lightning.core.condition import Condition
from crt_lightning.results.measures import gzip_ratio
from crt_lightning.results.store import ModelFolder


def save(path, benchmarks, name="model", step=None, is_base=False, text="So it is.", shortcut=Condition(), **settings):
    """`benchmarks` maps names to (correct, lengths), each [questions][samples]."""
    folder = ModelFolder(path)
    description = {"name": name, "step": step, "is_base": is_base, "weights": f"{name} {step}", "dtype": "float32"}
    folder.claim(description | {"location": f"exports/step-{step}"} | shortcut.description)
    for benchmark, (correct, lengths) in benchmarks.items():
        count, samples = np.shape(correct)
        sizes = {"questions": count, "questions_hash": str(count), "samples": samples}
        questions = [
            {"id": str(n), "question": f"{text} {n}?", "answer": "1", "columns": {"level": str(n % 2)}}
            for n in range(count)
        ]
        results, ratio = folder.benchmark(benchmark), gzip_ratio(text)
        results.begin(sizes | {"max_tokens": 100, "temperature": 0.6, "top_p": 0.95} | settings, questions)
        for question in range(count):
            results.add(
                {"question": question, "sample": sample, "correct": bool(right), "length": int(length)}
                | {
                    "verdict": "correct" if right else "wrong",
                    "truncated": False,
                    "prompt_tokens": 30,
                    "gzip_ratio": ratio,
                    "response": text,
                }
                for sample, (right, length) in enumerate(zip(correct[question], lengths[question], strict=True))
            )
    return path


def steady(questions, accuracy, length, samples=10):
    """Every question has this accuracy and length."""
    correct = np.arange(samples) < round(accuracy * samples)
    return np.tile(correct, (questions, 1)), np.full((questions, samples), length)


def save_run(path, steps, questions=40, **more):
    """`steps` maps each step to an accuracy and a length. Step 0 is the base."""
    for step, figures in steps.items():
        results = {"gsm8k": steady(questions, *figures)}
        if step:
            save(path / f"step-{step}", results, **{"name": path.name, "step": step} | more)
        else:
            save(path / "base", results, **more | {"name": "start", "is_base": True})
    return path
