"""The figures of each model on each benchmark, and on the paper's averages of benchmarks."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from crt_lightning.results.loading import IN_DOMAIN, OUT_OF_DOMAIN, Evaluated, Results, Subset
from crt_lightning.results.measures import stability_counts
from crt_lightning.results.outcomes import Outcomes
from crt_lightning.results.statistics import Scores, changes, mean_of, paired_table

Record = dict[str, Any]

_AVERAGES = {
    "in-domain": IN_DOMAIN,
    "out-of-domain": OUT_OF_DOMAIN,
    "maths": IN_DOMAIN + OUT_OF_DOMAIN,
    # The paper's base model scores far less there than others report.
    "maths without olympiadbench": IN_DOMAIN + OUT_OF_DOMAIN[:-1],
}


def averages(benchmarks: Sequence[str]) -> dict[str, list[str]]:
    """Each average's name and members. One that lacks some of the paper's members says so in its name."""
    found: dict[str, list[str]] = {}
    for name, members in (_AVERAGES | {"all": list(benchmarks)}).items():
        present = [benchmark for benchmark in benchmarks if benchmark in members]
        if len(present) > 1 and present not in found.values():
            found[name if len(present) == len(members) else f"{name} ({len(present)} of {len(members)})"] = present
    return found


def build_records(results: Results) -> dict[str, list[Record]]:
    """For each average and then each benchmark, one record for each model. The base comes first."""
    scopes = averages(results.benchmarks) | {name: [name] for name in results.benchmarks}
    return {
        scope: [_record(results.base, model, scope, members) for model in results.models]
        for scope, members in scopes.items()
    }


def comparison_record(pairs: Sequence[tuple[Scores, Scores]], is_base: bool) -> Record:
    scores = [after for _, after in pairs]
    record: Record = {"questions": sum(len(benchmark["accuracy"]) for benchmark in scores)}
    record |= {name: mean_of(scores, name) for name in ("accuracy", "length", "truncated")}
    return record if is_base else record | _flat(changes(pairs))


def subset_records(base: Evaluated, model: Evaluated, subset: Subset) -> tuple[Record, Record]:
    """The base's and the model's, on the average of these questions."""
    pairs = [
        (base.outcomes[name].scores(members), model.outcomes[name].scores(members))
        for name, members in subset.items()
        if members.any()
    ]
    return comparison_record([(old, old) for old, _ in pairs], True), comparison_record(pairs, False)


def _record(base: Evaluated, model: Evaluated, scope: str, members: list[str]) -> Record:
    pairs = [(base.outcomes[name].scores(), model.outcomes[name].scores()) for name in members]
    record = {"model": model.label, "step": model.step, "scope": scope} | comparison_record(pairs, model is base)
    if len(members) == 1:
        record |= _redundancy(model.outcomes[scope]) | _stability(*pairs[0])
    return record


def _flat(found: Mapping[str, Any]) -> Record:
    record: Record = {}
    for name, column in {
        "accuracy": "accuracy_change",
        "length": "length_change",
        "aes1": "aes1",
        "aes2": "aes2",
    }.items():
        low, high = found[f"{name}_interval"] or (None, None)
        record |= {column: found[name], f"{column}_low": low, f"{column}_high": high}
    return record


def _redundancy(outcomes: Outcomes) -> Record:
    has_text = ~np.isnan(outcomes.gzip_ratios)
    groups = {"": has_text, "_correct": has_text & outcomes.correct, "_wrong": has_text & ~outcomes.correct}
    return {
        f"gzip_ratio{name}": fmean(outcomes.gzip_ratios[members]) if members.any() else None
        for name, members in groups.items()
    }


def _stability(before: Scores, after: Scores) -> Record:
    counts = stability_counts(*paired_table(before, after))
    shorter = sum(counts.values())
    return {"shorter": shorter} | {name: count / shorter if shorter else None for name, count in counts.items()}
