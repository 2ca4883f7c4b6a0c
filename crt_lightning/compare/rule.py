"""Makes the rule of a comparison from the user's settings, and from what the results record of their runs."""

from crt_lightning.compare.gate import DEFAULT_MAX_TOKENS, LEAST_MARGIN, Rule, in_points, margin_for
from crt_lightning.results.loading import Results
from crt_lightning.settings.comparing import SelectSettings


def rule_for(settings: SelectSettings, results: Results) -> Rule:
    """What the user gives wins. Where the runs differ, the smallest loss and the highest cap are taken."""
    promised = {loss for model in results.others if (loss := model.description.max_loss) is not None}
    caps = [cap for model in results.models if (cap := model.description.production_cap)]
    return Rule(
        margin=margin_for(min(promised, default=None)) if settings.margin is None else settings.margin,
        confidence=settings.confidence,
        reserve=settings.reserve,
        slice_margin=settings.slice_margin,
        production_cap=settings.production_cap or max(caps, default=DEFAULT_MAX_TOKENS),
        price_in=settings.price_in,
        price_out=settings.price_out,
        price_call=settings.price_call,
        margin_origin=_margin_origin(settings.margin, promised),
    )


def _margin_origin(given: float | None, promised: set[float]) -> str:
    if given is not None:
        return f"The margin of {in_points(given)} was set with --margin."
    if not promised:
        return f"The margin of {in_points(margin_for(None))} is the default, as the results record no run's promise."
    loss, run = min(promised), "the run" if len(promised) == 1 else "the strictest of the runs"
    if loss >= LEAST_MARGIN:
        return f"The margin of {in_points(loss)} is the most that {run} promised to lose."
    tested = f"so that is tested at a margin of {in_points(LEAST_MARGIN)}"
    if loss:
        return (
            f"{run.capitalize()} promised to lose at most {in_points(loss)}. Few samples can show so little, {tested}."
        )
    return f"{run.capitalize()} promised to lose nothing. No finite sample can show a loss of exactly 0, {tested}."
