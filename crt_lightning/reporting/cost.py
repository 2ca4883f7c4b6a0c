"""Tokens by kind, latency, and what they cost at the user's prices."""

import math

import numpy as np

from crt_lightning.compare.contrast import Contrast
from crt_lightning.compare.decision import NOT_REACHED, PASSES
from crt_lightning.compare.gate import SHIP, Rule
from crt_lightning.compare.selection import Selection
from crt_lightning.core.usage import Cost
from crt_lightning.reporting.page import Section, Table
from crt_lightning.reporting.records import Record
from crt_lightning.reporting.tables import UNDEFINED, number
from crt_lightning.results.loading import Evaluated, Results, Subset
from crt_lightning.settings.comparing import ReportSettings

_DAYS_IN_A_MONTH = 30


def mean(model: Evaluated, subset: Subset, name: str) -> float | None:
    """Of one of the arrays of `Outcomes`. None if it was not recorded."""
    values, weights = _weighted(model, subset, name)
    return float(np.average(values, weights=weights)) if len(values) else None


def quantile(model: Evaluated, subset: Subset, name: str, share: float) -> float | None:
    values, weights = _weighted(model, subset, name)
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf")) if len(values) else None


def _weighted(model: Evaluated, subset: Subset, name: str) -> tuple[np.ndarray, np.ndarray]:
    """As in every mean, benchmarks weigh the same, and a question shares its weight with its repeats."""
    values, weights = [], []
    for benchmark, members in subset.items():
        table = getattr(outcomes := model.outcomes[benchmark], name)[members].astype(float)
        _, groups, sizes = np.unique(outcomes.questions.originals[members], return_inverse=True, return_counts=True)
        own, is_known = np.broadcast_to(1 / sizes[groups, None], table.shape), ~np.isnan(table)
        if not is_known.any():
            return np.zeros(0), np.zeros(0)
        values.append(table[is_known])
        weights.append(own[is_known] / own[is_known].sum())
    return np.concatenate(values), np.concatenate(weights)


def usage_record(model: Evaluated, subset: Subset) -> Record:
    length, reasoning = (mean(model, subset, name) for name in ("lengths", "reasoning_lengths"))
    return {
        "prompt_tokens": mean(model, subset, "prompt_lengths"),
        "reasoning_tokens": reasoning,
        "answer_tokens": None if reasoning is None or length is None else length - reasoning,
        "median_seconds": quantile(model, subset, "seconds", 0.5),
        "p95_seconds": quantile(model, subset, "seconds", 0.95),
    }


def usage_table(results: Results) -> Table | None:
    subset = results.every_question
    records = {model.label: usage_record(model, subset) for model in results.models}
    columns = {"Prompt": "prompt_tokens", "Reasoning": "reasoning_tokens", "Answer": "answer_tokens"}
    columns |= {"Median latency, s": "median_seconds", "95th percentile, s": "p95_seconds"}
    columns = {title: key for title, key in columns.items() if any(row[key] is not None for row in records.values())}
    rows = [
        [label, *(number(record[key], ",.2f" if "seconds" in key else ",.1f") for key in columns.values())]
        for label, record in records.items()
    ]
    notes = ["Means of a response. The answer's tokens include the tags around the reasoning, and the end token."]
    if any(mean(model, subset, "reasoning_is_estimated") for model in results.models):
        notes.append("Where a server did not count the reasoning, its share of the tokens is its share of the text.")
    for model in results.models:
        if (load := quantile(model, subset, "concurrency", 0.5)) is not None:
            notes.append(f"{model.label} was timed with {load:g} requests at once, without those that were retried.")
    return (
        Table("Tokens" + " and latency" * (len(columns) > 3), ["Model", *columns], rows, " ".join(notes))
        if columns
        else None
    )


def money_section(results: Results, selection: Selection, rule: Rule, settings: ReportSettings) -> Section:
    """On the questions of the verdict and on its worst reading, so that both give the same saving."""
    if rule.price_in is None or rule.price_out is None:
        return Section("Money")
    model, subset, price_in, price_out = selection.subject.model, selection.tested, rule.price_in, rule.price_out
    rival = _free_rival(selection)
    models = [results.base, *([rival] if rival else []), model]
    base_usage, own_usage = Contrast(results.base, model, rule).usages(subset)
    rival_usage = [Contrast(results.base, rival, rule).usages(subset)[1]] if rival else []
    in_money = Cost(output_token=price_out / 1e6, input_token=price_in / 1e6, call=rule.price_call or 0)
    costs, daily = [*map(in_money, (base_usage, *rival_usage, own_usage))], settings.requests_per_day
    accuracies = [mean(each, subset, "correct") for each in models]
    rows = {
        "1,000 requests": [_amount(1000 * cost) for cost in costs],
        results.measure.a_passing_answer.capitalize(): [
            _amount(cost / right) if right else UNDEFINED for cost, right in zip(costs, accuracies, strict=True)
        ],
    }
    change = f"{costs[-1] / costs[0] - 1:+z.0%}" if costs[0] else UNDEFINED
    sentences = ["If it were shipped all the same, the" if selection.decision != SHIP else "The"]
    sentences.append(
        f"cost of 1,000 requests goes from {rows['1,000 requests'][0]} to {rows['1,000 requests'][-1]} ({change})."
    )
    if daily is not None:
        rows[f"{_DAYS_IN_A_MONTH} days"] = [_amount(_DAYS_IN_A_MONTH * daily * cost) for cost in costs]
        saving = _DAYS_IN_A_MONTH * daily * (costs[0] - costs[-1])
        effect = f"saves {_amount(saving)}" if saving >= 0 else f"adds {_amount(-saving)}"
        sentences.append(f"At {daily:,.0f} requests a day, that {effect} a month.")
        if settings.price_gpu_hour is not None and not model.is_free:
            sentences.append(
                _payback(model, rival, daily * (costs[-2] - costs[-1]), settings.price_gpu_hour, settings.gpu_hours)
            )
    if all(mean(each, subset, "prompt_lengths") is None for each in models):
        sentences.append("Input is left out, because these results do not record the prompts' tokens.")
    note = f"At {price_in:g} a million input tokens and {price_out:g} a million output tokens, in your currency."
    note += f" A tool call costs {rule.price_call:g}." if rule.price_call else ""
    table = Table("Cost", ["", *(each.label for each in models)], [[name, *row] for name, row in rows.items()], note)
    return Section("Money", [" ".join(sentences)], [table])


def _free_rival(selection: Selection) -> Evaluated | None:
    """Training earns only what it saves beyond the best setting that costs nothing."""
    usable = [each for each in selection.standings if each.model.is_free and each.status in (PASSES, NOT_REACHED)]
    best = max(usable, key=lambda each: each.bill_saving, default=None)
    return best.model if best and not selection.subject.model.is_free else None


def _payback(model: Evaluated, rival: Evaluated | None, daily_saving: float, price: float, given: float | None) -> str:
    if (hours := model.run.get("device_hours") if given is None else given) is None:
        return "These results do not say how long training took. Give --gpu_hours to see when it has paid for itself."
    basis = " in its steps, without start-up, validation or any server" if given is None else ""
    against = f" against {rival.label}," if rival else ""
    days = price * hours / daily_saving if daily_saving > 0 else None
    span = f"in {days:,.1f} days" if days and days >= 1 else "within a day"
    when = "never pays for itself" if days is None else f"pays for itself {span}"
    return (
        f"Training took {_amount(hours, 1)} GPU-hours{basis}. That costs {_amount(price * hours)}, and{against} {when}."
    )


def _amount(value: float, decimals: int = 2) -> str:
    """With more decimals where those would leave under two significant digits."""
    return f"{value:,.{max(decimals, 1 - math.floor(math.log10(value))) if value > 0 else decimals}f}"
