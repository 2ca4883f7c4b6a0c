"""Runs a study: tunes, trains and scores. Tuning sees one part of the held-out problems, and the report the rest."""

import os
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import locked_folder, read_log
from crt_lightning.core.measure import ACCURACY
from crt_lightning.grading.fingerprint import shareable
from crt_lightning.reporting.files import ReportFiles
from crt_lightning.reporting.page import Page
from crt_lightning.reporting.race import is_race, race_record
from crt_lightning.reporting.records import Record, subset_records
from crt_lightning.results.loading import Results, Subset, load_results
from crt_lightning.rollouts import sampled
from crt_lightning.study.plan import Plan
from crt_lightning.study.report import study_page
from crt_lightning.study.trials import Runner, Trial

_TUNING_SHARE = 1 / 3


def run_study(plan: Plan, jobs: int, by: str | None) -> tuple[Page, list[Path]]:
    """The report and its files. Trials that have finished are not run again."""
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // jobs, 1))} if jobs > 1 else {}
    with locked_folder(plan.out, "--out"):
        ReportFiles(html := plan.out / "report.html").claim()
        runner = Runner(jobs, threads | os.environ)
        tuned, tuning = _tune(plan, runner)
        trials = {name: plan.trials(name, tuned.get(name, {})) for name in plan.methods}
        runner.finish(trial for seeds in trials.values() for trial in seeds)
        runs = {
            name: [
                {"seed": seed} | trial_record(trial, bool(tuned), by)
                for seed, trial in zip(plan.seeds, trials[name], strict=True)
            ]
            for name in plan.methods
        }
        steps = {record["steps"] for records in runs.values() for record in records}
        require(len(steps) == 1, f"the runs took different numbers of steps, {sorted(steps)}, and cannot be compared")
        page = study_page(runs, tuning, _one_decoding([trial for seeds in trials.values() for trial in seeds]))
        return page, page.write(html)


def _one_decoding(trials: list[Trial]) -> str:
    """Each run is scored at its own production's, unless the plan gives one."""
    first, *others = {load_results([trial.results]).decoding: trial for trial in trials}.items()
    if others:
        decoding, trial = others[0]
        raise CRTError(
            f"{first[1].folder} was scored at {first[0]}, and {trial.folder} at {decoding}, so they cannot be "
            "compared. Give one decoding as the model.serving of the study's config"
        )
    return first[0]


def _tune(plan: Plan, runner: Runner) -> tuple[dict[str, dict[str, Any]], list[list[str]]]:
    """Each method's best settings, and a row about each trial."""
    trials = {name: plan.tuning_trials(name) for name, variant in plan.methods.items() if variant.tune}
    if trials:
        print("Tuning: ", end="")
        runner.finish(trial for candidates in trials.values() for trial in candidates)
    best, rows = {}, []
    for name, candidates in trials.items():
        scored = list(zip(plan.methods[name].tune, map(tuning_score, candidates), strict=True))
        best[name] = max(scored, key=lambda pair: pair[1])[0]
        for flags, score in scored:
            shown = shareable(flags).items()
            described = ", ".join(f"{flag.removeprefix('trainer.callbacks.')} {value}" for flag, value in shown)
            rows.append([name, described or "as given", f"{score:.3f}", "chosen" if flags is best[name] else ""])
    return best, rows


def tuning_score(trial: Trial) -> float:
    results = load_results([trial.results])
    score = subset_records(results.base, results.others[-1], _tuning_questions(results))[1]["aes2"]
    require(score is not None, "the base model gets no tuning problem right, so AES cannot rank the trials")
    return score


def trial_record(trial: Trial, was_tuned: bool, by: str | None) -> Record:
    results = load_results([trial.results])
    subset = results.every_question
    if was_tuned:
        subset = {name: ~members for name, members in _tuning_questions(results).items()}
    base, model = subset_records(results.base, results.others[-1], subset)
    steps = list(read_log(trial.run.metrics))

    def total(name: str) -> float:
        return sum(sampled(row, name) for row in steps)

    record: dict[str, Any] = {"steps": len(steps), "base_accuracy": base["accuracy"], "base_length": base["length"]}
    record |= {"measure": str(results.measure)} if results.measure != ACCURACY else {}
    record |= model | {"sampled_tokens": total("tokens")}
    record["responses_over_grpo"] = total("responses") / sum(row["policy/responses"] for row in steps)
    if len(subset) == 1 and is_race(results.base.outcomes[name := results.benchmarks[0]]):
        record |= race_record(results.base.outcomes[name], results.others[-1].outcomes[name], subset[name])
    return record | (_changes_by(by, results, subset) if by else {})


def _tuning_questions(results: Results) -> Subset:
    subset = results.hashed_share("tuning", _TUNING_SHARE)
    require(subset, "there are too few held-out problems to keep some for tuning")
    return subset or {}


def _changes_by(column: str, results: Results, subset: Subset) -> Record:
    changes = defaultdict(list)
    for name, members in subset.items():
        base, model = results.base.outcomes[name], results.others[-1].outcomes[name]
        for index in np.flatnonzero(members):
            columns = base.folder.questions[index].columns
            require(column in columns, f"--by: the questions have no column {column!r}. They have {', '.join(columns)}")
            changes[columns[column]].append(model.correct[index].mean() - base.correct[index].mean())
    return {f"accuracy_change[{value}]": fmean(group) for value, group in sorted(changes.items())}
