"""Writes the data of the studies in docs/results.md, with no gold answer in it.

python benchmarks/no_gold_data.py FOLDER race|logs
"""

import sys
from itertools import islice
from pathlib import Path

from crt_lightning import evaluate
from crt_lightning.base.files import as_lines, read_log, write_text
from crt_lightning.grading import MathGrader
from crt_lightning.testbed import word_problems
from crt_lightning.testbed.race import RACE

MODEL, SYSTEM = "HuggingFaceTB/SmolLM2-135M-Instruct", "You solve maths problems."


def race(folder):
    write_text(folder / "race.jsonl", as_lines({"question": row["question"]} for row in RACE.rows("train")))


def logs(folder):
    """Each row has the model's own reply, as a server would have logged it."""
    rows, grader = list(islice(word_problems.rows("train"), 240)), MathGrader("last_number")
    asked = {"system_prompt": SYSTEM, "user_prompt": "{question}", "samples": 1, "max_tokens": 144}
    asked |= {"temperature": 0.6, "top_p": 1.0}
    results = evaluate(MODEL, folder / "traffic", benchmarks=rows, grader=grader, seed=1, **asked).path / "benchmarks"
    exchanges = [
        {
            "request": {
                "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}]
            },
            "response": {
                "choices": [
                    {
                        "message": {"role": "assistant", "content": reply["response"]},
                        "finish_reason": "length" if reply["truncated"] else "stop",
                    }
                ]
            },
        }
        for row, reply in zip(read_log(results / "questions.jsonl"), read_log(results / "responses.jsonl"), strict=True)
    ]
    write_text(folder / "logs.jsonl", as_lines(exchanges))


if __name__ == "__main__":
    {"race": race, "logs": logs}[sys.argv[2]](Path(sys.argv[1]))
