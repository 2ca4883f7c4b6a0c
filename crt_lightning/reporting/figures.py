"""The paper's Figure 2, and a run's timeline."""

import io
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import Measure
from crt_lightning.reporting.page import Picture
from crt_lightning.reporting.records import Record
from crt_lightning.results.loading import Evaluated

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a model's name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
}
_WIDTH_INCHES, _DOTS_PER_INCH = 10.5, 110
_LENGTH_COLOUR, _ACCURACY_COLOUR = "#0072b2", "#e69f00"
_MOST_LOSS_DRAWN = 0.15
styled = matplotlib.rc_context(_STYLE)


def new_figure(height: float) -> Figure:
    return Figure(figsize=(_WIDTH_INCHES, height), dpi=_DOTS_PER_INCH, layout="constrained")


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        figure.savefig(image, format="png", metadata={"Software": None})
    return image.getvalue()


@styled
def frontier(
    models: Sequence[Evaluated], records: Mapping[str, Sequence[Record]], margin: float, measure: Measure
) -> Picture:
    """`models` and each scope's records begin with the base."""
    columns = min(len(records), 2)
    rows = -(-len(records) // columns)
    figure = new_figure(4.6 * rows)
    for place, (scope, (base, *others)) in enumerate(records.items(), 1):
        axes = figure.add_subplot(
            rows, columns, place, title=scope, xlabel="Mean tokens", ylabel=f"{measure.capitalize()}, %"
        )
        level = 100 * base["accuracy"]
        axes.axhline(level, color="grey", linewidth=0.7, linestyle=":")
        handles: dict[str, Any] = {models[0].label: axes.plot(base["length"], level, "k*", markersize=13, zorder=3)[0]}
        handles["the margin"] = axes.axhspan(level - 100 * margin, level, color="#1a7f37", alpha=0.12, linewidth=0)
        pairs, markers = zip(models[1:], others, strict=True), cycle("sDoPX<>ph")
        # The axis stops short of a model that has collapsed, which would squeeze the others into a line.
        lowest = min(base["accuracy"] - max(_MOST_LOSS_DRAWN, 2 * margin), max(record["accuracy"] for record in others))
        for series, members in groupby(pairs, lambda pair: _series_of(pair[0])):
            found, own = zip(*members, strict=True)
            if (model := found[0]).is_free and not model.condition.point_on_curve:
                point = own[0]["length"], 100 * own[0]["accuracy"]
                handles[model.condition.name] = line = axes.plot(*point, next(markers), markersize=7, mfc="white")[0]
            elif model.condition.point_on_curve:
                points = [(record["length"], 100 * record["accuracy"]) for record in own]
                handles[series] = line = axes.plot(*zip(*points, strict=True), "o--", markersize=6, linewidth=1)[0]
                for each, point in zip(found, points, strict=True):
                    label = str(each.condition.point_on_curve)
                    axes.annotate(label, point, (6, -11), textcoords="offset points", fontsize=8)
            else:
                handles[series] = line = _path(axes, base, list(own))
            for record in own:
                _error_bars(axes, base, record, line.get_color())
                if record["accuracy"] < lowest:
                    axes.plot(record["length"], 100 * lowest, "v", color=line.get_color(), markersize=7)
                    place_of_text = (record["length"], 100 * lowest), (7, -2)
                    axes.annotate(f"{record['accuracy']:.0%}", *place_of_text, textcoords="offset points", fontsize=8)
        top = max(base["accuracy"] + (record["accuracy_change_high"] or record["accuracy_change"]) for record in others)
        axes.set_ylim(max(axes.get_ylim()[0], 100 * lowest - 0.5), max(min(100 * top, 100), level) + 1)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=min(len(handles), 4))
    note = (
        "Up and to the left is better. Numbers are steps, hollow marks need no training, and a triangle at the bottom "
        "lies further down. Bars are 95% intervals of the change from the base, on all the questions."
    )
    return Picture(f"{measure.capitalize()} against length", as_png(figure), note)


def _series_of(model: Evaluated) -> str:
    """A line joins a run's steps, or those conditions of one step that lie on a curve."""
    if model.condition.point_on_curve:
        return Condition().label(model.series, model.step)
    return model.condition.label(model.series, None)


def _error_bars(axes: Axes, base: Record, record: Record, colour: Any) -> None:
    if record["accuracy_change_low"] is not None:
        low, high = (100 * (base["accuracy"] + record[f"accuracy_change_{end}"]) for end in ("low", "high"))
        axes.vlines(record["length"], max(low, 0), min(high, 100), colour, linewidth=0.8, alpha=0.6)
    if record["length_change_low"] is not None:
        low, high = (base["length"] * (1 + record[f"length_change_{end}"]) for end in ("low", "high"))
        axes.hlines(100 * record["accuracy"], low, high, colour, linewidth=0.8, alpha=0.6)


def _path(axes: Axes, base: Record, records: list[Record]) -> Any:
    points = [base, *records] if records[0]["step"] is not None else records
    lengths, accuracies = [point["length"] for point in points], [100 * point["accuracy"] for point in points]
    places = np.array([lengths, accuracies]).T
    labelled: list[np.ndarray] = []
    room = np.array([0.04 * base["length"], 1])  # a label that would cover a later one is left out
    for point, place in zip(points[:0:-1], places[:0:-1], strict=True):
        if all((abs(place - other) > room).any() for other in labelled):
            labelled.append(place)
            axes.annotate(str(point["step"]), tuple(place), (3, 4), textcoords="offset points", ha="left", fontsize=7)
    return axes.plot(lengths, accuracies, marker="o", markersize=4, linewidth=1.2)[0]


@styled
def heat_map(base: Evaluated, checkpoints: Sequence[Evaluated], benchmark: str) -> Picture:
    outcomes = [model.outcomes[benchmark] for model in (base, *checkpoints)]
    lengths = np.stack([outcome.lengths.mean(1) for outcome in outcomes], 1)
    accuracies = np.stack([outcome.correct.mean(1) for outcome in outcomes], 1)
    order = np.lexsort((lengths[:, 0], -accuracies[:, 0]))
    panels = {
        "Length, as a share of the question's longest": (lengths / lengths.max(1, keepdims=True), "Blues"),
        f"Share of responses {outcomes[0].measure.passing}": (accuracies, "viridis"),
    }
    figure = new_figure(4.2)
    for axes, (title, (values, colours)) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        # Repeating the columns keeps their edges sharp while many rows are averaged into one line of pixels.
        extent = (-0.5, len(outcomes) - 0.5, len(order), 0)
        image = axes.imshow(values[order].repeat(32, 1), colours, vmin=0, vmax=1, aspect="auto", extent=extent)
        axes.set(title=title, xlabel="Step")
        axes.set_xticks(range(len(outcomes)), ["base", *(str(model.step) for model in checkpoints)], fontsize=7)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, ax=axes)
    figure.axes[0].set_ylabel("Questions, easiest for the base first")
    return Picture(f"{checkpoints[0].series}: each question of {benchmark} at each checkpoint", as_png(figure))


@styled
def timeline(run: str, metrics: Sequence[Mapping[str, float]]) -> Picture:
    # The run may have had another grader than the evaluation.
    measure = Measure.of_metrics(metrics[0])

    def column(name: str) -> np.ndarray:
        return np.array([row.get(name, np.nan) for row in metrics])

    steps, is_guarded = column("step"), not np.isnan(column("crt/gap")).all()
    is_steered = not np.isnan(column("steady/gap")).all()
    count = 2 + is_guarded + 2 * is_steered
    figure = new_figure(0.2 + 1.8 * count)
    panels = figure.subplots(count, sharex=True)
    for axes, name, label, scale in zip(
        panels, (measure.key("accuracy"), "length"), (f"{measure.capitalize()}, %", "Tokens"), (100, 1), strict=False
    ):
        for role, colour in (("reference", "darkgrey"), ("policy", "black")):
            if not np.isnan(values := column(f"{role}/{name}")).all():
                axes.plot(steps, scale * values, ".-", color=colour, linewidth=1, markersize=3, label=role)
        axes.set_ylabel(label)
    if is_guarded:
        for_length = column("crt/length_reward") > 0.5
        panels[2].axhline(0, color="grey", linewidth=0.7)
        panels[2].set_ylabel("Gap to the constraint")
        for chosen, colour, label in (
            (for_length, _LENGTH_COLOUR, "length"),
            (~for_length, _ACCURACY_COLOUR, measure),
        ):
            panels[2].vlines(steps[chosen], 0, column("crt/gap")[chosen], color=colour, linewidth=1)
            panels[2].plot(
                steps[chosen], column("crt/gap")[chosen], "o", markersize=4, color=colour, label=f"{label} reward"
            )
    if is_steered:
        low, gap, high = (100 * column(f"steady/gap{end}") for end in ("_low", "", "_high"))
        panels[-2].axhline(0, color="grey", linewidth=0.7)
        panels[-2].fill_between(steps, low, high, color=_ACCURACY_COLOUR, alpha=0.25, label="95% interval")
        panels[-2].plot(steps, gap, color=_ACCURACY_COLOUR, linewidth=1)
        panels[-2].set_ylabel("Points under the floor")
        panels[-1].semilogy(steps, column("steady/price"), color=_LENGTH_COLOUR, linewidth=1)
        panels[-1].set_ylabel("Price")
    for step in steps[column("crt/stage") == 2][:1]:
        for axes in panels:
            axes.axvline(step - 0.5, color="crimson", linestyle="--", label="switch" if axes is panels[0] else None)
    panels[-1].set_xlabel("Step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    labelled = {
        label: handle for axes in panels for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(labelled.values(), labelled, loc="outside upper center", ncols=len(labelled))
    note = f"A gap above the margin τ is a violation: of {measure} in Stage I, and of normalised length in Stage II."
    return Picture(f"{run}: training batches", as_png(figure), note if is_guarded else "")
