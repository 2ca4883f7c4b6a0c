"""Writes evaluation results without a model."""

import numpy as np

from crt_lightning.grading import Verdict
from crt_lightning.results.measures import gzip_ratio
from crt_lightning.results.rows import ModelDescription, QuestionRow, Reply, ResponseRow
from crt_lightning.results.store import ModelFolder


def description(name="model", step=None, is_base=False, **more):
    own = {"weights": f"{name} {step}", "location": f"exports/step-{step}", "dtype": "float32"}
    return ModelDescription(name=name, step=step, is_base=is_base, **own | more)


def question(place, text, **more):
    own = {"prompt": text, "answer": "1", "columns": {}}
    return QuestionRow(id=str(place), question=text, original=place, unit=place, **own | more)


def response(question, sample, verdict, length, text, **more):
    reply = Reply(text=text, length=int(length), truncated=False, prompt_tokens=30)
    own = {"correct": verdict == "correct", "verdict": Verdict(verdict)}
    return ResponseRow(question=question, sample=sample, reply=reply, **own, **more)


def save(path, benchmarks, name="model", step=None, is_base=False, text="So it is.", described=None, **settings):
    """`benchmarks` maps names to (correct, lengths), each [questions][samples]. `described` goes into model.json."""
    folder = ModelFolder(path)
    folder.claim(description(name, step, is_base, **described or {}))
    for benchmark, (correct, lengths) in benchmarks.items():
        count, samples = np.shape(correct)
        sizes = {"questions": count, "questions_hash": str(count), "samples": samples}
        questions = [question(n, f"{text} {n}?", columns={"level": str(n % 2)}) for n in range(count)]
        results, ratio = folder.benchmark(benchmark), gzip_ratio(text)
        results.begin(sizes | {"max_tokens": 100, "temperature": 0.6, "top_p": 0.95} | settings, questions)
        results.add(
            response(n, sample, "correct" if right else "wrong", length, text, gzip_ratio=ratio)
            for n in range(count)
            for sample, (right, length) in enumerate(zip(correct[n], lengths[n], strict=True))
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
