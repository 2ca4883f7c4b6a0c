"""`make study-smollm3`: shortens SmolLM3-3B on GSM8K, and judges it beside the free settings on test questions.

python benchmarks/smollm3.py FOLDER [--arms base trained ...] [--questions 300] [--hours 2.5] [--data_root DIR]

Each arm's score on each question goes into a table under --tables as soon as its piece is done. The tables are all that
the report and a later call need, so the arms can be finished on other days and machines. `--arms` alone only reports.
The trained arms also need a model: that of --trained, or else that of the run in FOLDER, which it begins or resumes.
"""

import argparse
import csv
import io
import math
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from crt_lightning import from_config
from crt_lightning.base.files import write_text
from crt_lightning.base.seeds import digest
from crt_lightning.compare.gate import Sample, lower_bound
from crt_lightning.core.condition import CONCISE_PROMPT, Condition
from crt_lightning.evaluation.evaluate import opened
from crt_lightning.grading import MathGrader
from crt_lightning.reporting.figures import as_png, new_figure, styled
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.results.statistics import changes, in_brackets, per_problem
from crt_lightning.results.store import ModelFolder
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.production import DEFAULT_USER_PROMPT

ARMS = ("base", "trained", "no-thinking", "concise", "budget", "trained-concise")
_COLUMNS = ("correct", "tokens", "thinking", "cut_off")
_QUESTIONS_IN_A_PIECE = 60
_MOST_CUT_OFF = 0.05
_TABLES = Path(__file__).with_name("smollm3")
# After the closing tag alone, the model goes on thinking in its answer, and a budget saves almost nothing.
_BUDGET_ENDING, _TOKENS_BEYOND_A_BUDGET = "\n</think>\nThe final answer is \\boxed{", 15
# The free settings often leave out the box, which is no reason to call their answers wrong.
_ANSWER_FORMAT = "last_number"


@dataclass(frozen=True)
class Study:
    """Under plainer system prompts the model often skips its thought. Its template would drop a closing tag in one."""

    model: str = "HuggingFaceTB/SmolLM3-3B"
    data: str = "gsm8k"
    system_prompt: str | None = (
        "You are a helpful assistant. Always reason inside <think> tags first. Then put the final answer in \\boxed{}."
    )
    date: str = "2026-12-31"  # the template prints it
    cap: int = 6144
    configs: tuple[Path, ...] = (_TABLES / "fit.yaml",)

    def prompts(self, arm):
        """With thinking off, a system prompt that asks for a thought would be unfair."""
        if arm == "no-thinking":
            return {"system_prompt": None, "user_prompt": DEFAULT_USER_PROMPT, "date": self.date}
        return {"system_prompt": self.system_prompt, "user_prompt": "{question}", "date": self.date}


class Table:
    """One arm's scores, by the question's id. `setup` is a hash of the weights, the way of asking and the grader."""

    def __init__(self, folder, arm):
        self.path = folder / f"{arm}.csv"
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.rows = {row["question"]: row for row in csv.DictReader(lines)}

    def require_setup(self, setup):
        if any(row["setup"] != setup for row in self.rows.values()):
            sys.exit(f"{self.path} is of other weights or settings. Give the earlier ones, or move it away")

    def add(self, ids, setup, outcomes):
        figures = outcomes.correct, outcomes.lengths, np.nan_to_num(outcomes.reasoning_lengths), outcomes.truncated
        for key, row in zip(ids, np.hstack(figures).astype(int).tolist(), strict=True):
            self.rows[key] = {"question": key, **dict(zip(_COLUMNS, row, strict=True)), "setup": setup}
        writer = csv.DictWriter(text := io.StringIO(), ["question", *_COLUMNS, "setup"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows.values())
        write_text(self.path, text.getvalue())

    def column(self, name, ids):
        return np.array([int(self.rows[key][name]) for key in ids])

    def scores(self, ids):
        return per_problem(*(self.column(name, ids)[:, None] for name in ("correct", "tokens", "cut_off")))

    def shared_with(self, other):
        return [key for key in self.rows if key in other.rows]

    def change_from(self, other):
        ids = self.shared_with(other)
        return changes([(other.scores(ids), self.scores(ids))])


def budget_of_the_same_length(base, trained):
    """The thinking budget that would bring the base to the trained model's mean length."""
    ids = base.shared_with(trained)
    tokens, thinking, wanted = base.column("tokens", ids), base.column("thinking", ids), trained.column("tokens", ids)
    budgets = np.arange(1, max(thinking.max(), 1) + 1)
    lengths = np.where(thinking > budgets[:, None], budgets[:, None] + _TOKENS_BEYOND_A_BUDGET, tokens).mean(1)
    return int(budgets[np.abs(lengths - wanted.mean()).argmin()])


def condition_of(arm, given):
    if arm == "budget":
        base, trained = (Table(given.tables, name) for name in ("base", "trained"))
        if len(base.shared_with(trained)) < given.questions:
            sys.exit("the budget follows from the arms base and trained, so finish those first")
        return Condition(thinking_budget=budget_of_the_same_length(base, trained), thinking_end=_BUDGET_ENDING)
    if arm.endswith("concise"):
        return Condition(CONCISE_PROMPT)
    return Condition.no_thinking(None) if arm == "no-thinking" else Condition()


def trained_model(study, given):
    if given.trained:
        return given.trained
    run = RunFolder(given.folder / "run")
    if not run.saved("exports"):
        changes = {
            "model": {"name": study.model},
            "data": study.prompts("trained") | {"datasets": [study.data], "root": given.data_root},
            "trainer": {"default_root_dir": str(given.folder / "run")},
        }
        trainer, model, data = from_config("methods/crt_exits", *study.configs, **changes)
        trainer.fit(model, data, ckpt_path="last" if run.saved("checkpoints") else None)
    exports = run.saved("exports")
    return exports[max(exports)]


def sample(study, arm, given, deadline):
    """It begins no piece that would end after the `deadline` at the last one's pace."""
    table, condition = Table(given.tables, arm), condition_of(arm, given)
    if len(table.rows) >= given.questions or time.monotonic() > deadline:
        return
    model = trained_model(study, given) if arm.startswith("trained") else study.model
    asked = {"benchmarks": study.data, "max_tokens": study.cap, **study.prompts(arm)}
    how = {"data_root": given.data_root, "samples": 1, "grader": MathGrader(_ANSWER_FORMAT)}
    with TemporaryDirectory() as out, opened(EvaluationSettings(model, out, **asked, **how)) as session:
        (task,), subject = session.tasks, replace(session.base, condition=condition)
        weights = session.evaluator.source.identify(subject, [task]).weights
        table.require_setup(setup := digest(weights, asked, _ANSWER_FORMAT, condition.to_stored())[:8])
        # The ids are hashes, so this is a random order, in which more questions only add to the end.
        chosen = sorted({each.id: each for each in task.problems}.values(), key=lambda each: each.id)[: given.questions]
        waiting, seconds = [each for each in chosen if each.id not in table.rows], 0.0
        while (piece := waiting[: given.piece]) and (began := time.monotonic()) + seconds <= deadline:
            folder = ModelFolder(given.folder / f"{arm}-{setup}" / digest(*(each.id for each in piece)))
            session.evaluator.evaluate(replace(subject, folder=folder), [replace(task, problems=piece)])
            table.add([each.id for each in piece], setup, Outcomes.load(folder.benchmark(task.name)))
            waiting, seconds = waiting[given.piece :], time.monotonic() - began


def report(folder):
    """Each arm is compared with the base on the questions that both have."""
    base = Table(folder, "base")
    tables = {arm: table for arm in ARMS if len((table := Table(folder, arm)).shared_with(base)) > 1}
    if not tables:
        return "There is nothing to report until the base has answered."
    lines = ["| Arm | Questions | Accuracy, % | Change, points (95%) | Tokens | Change, % (95%) | Cut off, % |"]
    lines, points = [*lines, "|---|--:|--:|--:|--:|--:|--:|"], {}
    for arm, table in tables.items():
        ids, change = table.shared_with(base), table.change_from(base)
        correct, tokens, cut = (table.column(name, ids).mean() for name in ("correct", "tokens", "cut_off"))
        gain, growth = with_intervals(change) if arm != "base" else ("", "")
        lines.append(
            f"| {arm} | {len(ids)} | {100 * correct:.1f} | {gain} | {tokens:.0f} | {growth} | {100 * cut:.1f} |"
        )
        points[f"{arm}: {100 * correct:.1f}% in {tokens:.0f} tokens"] = change
    if trained := tables.get("trained"):
        lines += ["", what_is_ruled_out(base, trained)]
    for arm in (each for each in tables if each.startswith("trained") and "concise" in tables):
        gain, growth = with_intervals(tables[arm].change_from(tables["concise"]))
        lines += ["", f"From concise to {arm}, accuracy changes by {gain} points, and tokens by {growth} percent."]
    if base.column("cut_off", base.rows).mean() >= _MOST_CUT_OFF:
        lines += [
            "",
            f"The cap cut off {_MOST_CUT_OFF:.0%} or more of the base's responses, which flatters the others.",
        ]
    (folder / "accuracy.png").write_bytes(picture(points))
    return "\n".join(lines)


def with_intervals(change):
    """That of accuracy, in points, and that of length, in percent."""
    return (
        f"{100 * change[name]:+z.1f} {in_brackets(change[f'{name}_interval'] or (math.nan,) * 2, '+z.1f', 100)}"
        for name in ("accuracy", "length")
    )


def what_is_ruled_out(base, trained):
    """As in a verdict, a response of the base's that was cut off counts as right."""
    ids = trained.shared_with(base)
    before = np.maximum(base.column("correct", ids), base.column("cut_off", ids))
    worst = lower_bound([Sample((trained.column("correct", ids) - before).astype(float))], 0.05).worst
    if worst >= 0:
        return "At 95% confidence, the trained model is no less accurate than the base."
    return f"At 95% confidence, this rules out a loss of over {-100 * worst:.1f} points, and not a smaller one."


@styled
def picture(points):
    """The base comes first. The bars are the 95% intervals of the other arms' changes from it."""
    figure = new_figure(4.2)
    axes = figure.add_subplot(xlabel="Tokens in a whole response, % of the base's", ylabel="Change in accuracy, points")
    axes.axhline(0, color="grey", linewidth=0.7, linestyle=":")
    for place, (label, change) in enumerate(points.items()):
        length, accuracy = 100 + 100 * change["length"], 100 * change["accuracy"]
        (point,) = axes.plot(length, accuracy, "*osD^P"[place], markersize=10, label=label)
        if place and change["accuracy_interval"] and change["length_interval"]:
            axes.vlines(length, *(100 * end for end in change["accuracy_interval"]), point.get_color())
            axes.hlines(accuracy, *(100 + 100 * end for end in change["length_interval"]), point.get_color())
    axes.set_xlim(left=0)
    figure.legend(loc="outside right center")
    return as_png(figure)


def main(study, args=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="For the run and the responses.")
    add("--tables", type=Path, default=_TABLES)
    add("--arms", nargs="*", choices=ARMS, default=ARMS)
    add("--questions", type=int, default=300)
    add("--piece", type=int, default=_QUESTIONS_IN_A_PIECE, help="Questions that are sampled together.")
    add("--hours", type=float, default=math.inf, help="For sampling the test questions.")
    add("--trained", help="A model or an adapter, in place of the run's.")
    add("--data_root", help="Read DIR/gsm8k/SPLIT.jsonl in place of the Hub.")
    given = parser.parse_args(args)
    given.tables.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 3600 * given.hours
    for arm in given.arms:
        sample(study, arm, given, deadline)
    print(report(given.tables))


if __name__ == "__main__":
    main(Study())
