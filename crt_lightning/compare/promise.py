"""Decides whether a trained model has kept the original's accuracy, and says so in words."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from crt_lightning.compare.gate import (
    LEAST_MARGIN,
    Changes,
    Sample,
    in_points,
    is_clearly_under,
    lower_bound,
    margin_for,
)
from crt_lightning.compare.slices import how_to_guard, slice_in_words, unasked_slices
from crt_lightning.core.effort import Level
from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.results.loading import Evaluated
from crt_lightning.results.statistics import Scores, mean_of

KEPT, BROKEN, CANNOT_TELL = "kept", "broken", "cannot tell"
# No sample can show that a loss is exactly nothing, so "kept" rules out one that is this far past the allowance.
RESOLUTION = LEAST_MARGIN
_LENGTH_RESOLUTION = 0.03  # likewise, as a share of the allowed length
_ERROR_RATE = 0.05


def judge_promise(
    changes: np.ndarray,
    epsilon: float,
    slices: Sequence[str] = (),
    guarded: Sequence[str] = (),
    solved: np.ndarray | None = None,
    units: Sequence[int] | None = None,
) -> dict[str, Any]:
    """`changes` has each problem's change in accuracy, and `slices` each one's slice if every slice has a promise.

    `guarded` names the slices of training, which have a promise even if none of these problems is theirs. All the
    claims must be shown for "kept". Any one shows "broken", so for that they share the error rate.

    `solved` says whether either model was ever right on each problem. Where neither was on any, nothing is shown.
    """
    names = sorted({*slices, *guarded})
    claims = 1 + len(names)
    solved = np.ones(len(changes), bool) if solved is None else solved
    own_units = np.arange(len(changes)) if units is None else np.array(units)
    whole = _claim([Sample(changes, own_units)], bool(solved.any()), epsilon, claims)
    members = {name: np.array(slices, dtype=str) == name for name in names}
    parts = {
        name: _claim([Sample(changes[own], own_units[own])], solved[own].any(), epsilon, claims)
        for name, own in members.items()
    }
    verdicts = {claim["verdict"] for claim in (whole, *parts.values())}
    verdict = worst_of(verdicts)
    return whole | {"verdict": verdict, "epsilon": epsilon, "resolution": RESOLUTION, "slices": parts}


def allowing_for_the_cap(judge: Callable[[Scores], dict[str, Any]], before: Scores) -> dict[str, Any]:
    """A promise is kept only if it would be had the original's cut-off responses all been right."""
    claim, at_most = judge(before), before.copy()
    at_most["accuracy"] = np.add(before["accuracy"], before["truncated"]).clip(max=1).tolist()
    if claim["verdict"] != KEPT or judge(at_most)["verdict"] == KEPT:
        return claim
    return claim | {"verdict": CANNOT_TELL, "cut_off": mean_of([before], "truncated")}


def harmed_slices(
    before: Scores, after: Scores, labels: Sequence[Mapping[str, str]], epsilon: float
) -> list[dict[str, Any]]:
    """Those that have clearly lost more than `epsilon`, the worst first. They share the error rate."""
    old, new, units = (np.array(each) for each in (before["accuracy"], after["accuracy"], after["units"]))
    parts = unasked_slices(labels)
    harmed = [
        {
            "column": column,
            "value": value,
            "problems": int(own.sum()),
            "before": old[own].mean(),
            "after": new[own].mean(),
        }
        for (column, value), own in parts.items()
        if is_clearly_under(-epsilon, [Sample((new - old)[own], units[own])], _ERROR_RATE / len(parts))
    ]
    return sorted(harmed, key=lambda each: each["after"] - each["before"])


def harm_in_words(harmed: Sequence[Mapping[str, Any]], epsilon: float, measure: Measure = ACCURACY) -> str:
    loss = f"more than {100 * epsilon:g} points of {measure}" if epsilon else measure
    lines = [f"  {slice_in_words(**each)}" for each in harmed]
    return "\n".join([f"The model has clearly lost {loss} on:", *lines, how_to_guard(harmed[0]["column"])])


def worst_of(verdicts: Collection[str]) -> str:
    return next(each for each in (BROKEN, CANNOT_TELL, KEPT) if each in verdicts)


def judge_level(level: Level, before: Sequence[Scores], after: Sequence[Scores]) -> dict[str, Any]:
    """The scores are those of each benchmark. A change in length is given as a share of the allowed length."""
    pairs = list(zip(before, after, strict=True))
    if level.max_loss is not None:
        changes = [Sample(np.subtract(new["accuracy"], old["accuracy"]), new.get("units")) for old, new in pairs]
        is_solved = any(any(each["accuracy"]) for each in (*before, *after))
        return _claim(changes, is_solved, level.max_loss, 1)
    allowed = level.allowed_length(mean_of(before, "length"))
    spare = [
        Sample((level.allowed_length(np.array(old["length"])) - new["length"]) / allowed, new.get("units"))
        for old, new in pairs
    ]
    return _claim(spare, True, 0, 1, _LENGTH_RESOLUTION) | {"allowed_length": allowed}


def on_unjudged_promises(base: Evaluated) -> list[str]:
    """A level's promise is about the original model, so another level cannot serve as its base."""
    advice = "To judge the promises, give the original model's results first."
    return [f"The base here is {base.label}. {advice}"] if base.condition.effort else []


def _claim(
    changes: Changes, is_solved: bool, epsilon: float, claims: int, resolution: float = RESOLUTION
) -> dict[str, Any]:
    if not (problems := sum(len(each.values) for each in changes)):
        return {"verdict": CANNOT_TELL, "problems": 0, "change": None, "at_worst": None, "at_best": None}
    lower, upper = lower_bound(changes, _ERROR_RATE), lower_bound([-each for each in changes], _ERROR_RATE / claims)
    worst, best = max(lower.worst, min(lower.change, -1.0)), min(-upper.worst, 1.0)
    verdict = BROKEN if best < -epsilon else KEPT if worst >= -epsilon - resolution else CANNOT_TELL
    claim = {"verdict": verdict, "problems": problems, "change": lower.change, "at_worst": worst, "at_best": best}
    return claim if is_solved else claim | {"verdict": CANNOT_TELL, "never_right": True}


def promise_in_words(promise: dict[str, Any], decoding: str, measure: Measure, limit: str) -> str:
    """`limit` is the setting that would hold out more problems."""
    allowed = f"at most {100 * promise['epsilon']:g} points" if promise["epsilon"] else "nothing"
    scope = " in any slice" if promise["slices"] else ""
    lines = [f"The promise, to lose {allowed} of the original model's {measure}{scope}: {verdict_in_words(promise)}."]
    if not promise["problems"]:
        return f"{lines[0]} The run scored no held-out problems, so that is left to `report`."
    lines.append(f"  At {decoding}, {measure} {_evidence(promise)}.")
    lines += [
        f"  {name!r}: {verdict_in_words(part)}. It {_evidence(part)}." for name, part in promise["slices"].items()
    ]
    if promise["verdict"] == CANNOT_TELL and not promise.keys() & {"never_right", "cut_off"}:
        lines.append(
            f"  More problems would narrow that. Raise {limit} for the next run, or give more to\n"
            "  `evaluate` and then run `report`, which tests the promise at a margin of "
            f"{in_points(margin_for(promise['epsilon']))}."
        )
    return "\n".join(lines)


def verdict_in_words(claim: dict[str, Any]) -> str:
    within = f"{_LENGTH_RESOLUTION:.0%}" if "allowed_length" in claim else f"{100 * RESOLUTION:g} point"
    return f"{KEPT}, to within {within}" if claim["verdict"] == KEPT else claim["verdict"]


def level_evidence(claim: dict[str, Any], measure: Measure = ACCURACY) -> str:
    if (allowed := claim.get("allowed_length")) is None:
        return f"{measure} {_evidence(claim)}"
    length, most = (allowed * (1 - claim[name]) for name in ("change", "at_worst"))
    return f"{length:,.1f} tokens of the {allowed:,.1f} that are allowed, and at worst {most:,.1f}"


def _evidence(claim: dict[str, Any]) -> str:
    if not claim["problems"]:
        return "has no held-out problem"
    if "never_right" in claim:
        return f"was 0 for both models on all {claim['problems']:,} problems, which shows nothing. Check the grader"
    change, worst, best = (f"{100 * claim[name]:+.2f}" for name in ("change", "at_worst", "at_best"))
    found = f"changed by {change} points on {claim['problems']:,} problems: at worst {worst}, and at best {best}"
    if "cut_off" not in claim:
        return found
    return (
        f"{found}. But the cap cut off {claim['cut_off']:.1%} of the original's responses, which might have been "
        "right. `evaluate` has a higher cap"
    )
