"""A study's table and its accuracy-length frontier."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from statistics import fmean

from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.reporting.figures import as_png, new_figure, styled
from crt_lightning.reporting.page import Page, Picture, Section, Table
from crt_lightning.reporting.race import race_section, standing
from crt_lightning.reporting.records import Record
from crt_lightning.reporting.tables import mean_and_spread

_BAND = "accuracy_change["
_CLOSE_UP_POINTS = 10

Runs = Mapping[str, Sequence[Record]]


def study_page(runs: Runs, tuning: Sequence[Sequence[str]], decoding: str) -> Page:
    """`runs` has each method's record for each seed."""
    runs = dict(sorted(runs.items(), key=lambda entry: -fmean(record["aes2"] or 0 for record in entry[1])))
    first = next(iter(runs.values()))
    measure = Measure(first[0].get("measure", ACCURACY))
    opening = (
        f"Each method ran for {first[0]['steps']} steps on {len(first)} seeds, and was scored on "
        f"{first[0]['questions']:,} held-out questions{' that tuning never saw' if tuning else ''}. The base model "
        f"gets {first[0]['base_accuracy']:.1%} {measure.passing} in "
        f"{first[0]['base_length']:.1f} tokens. "
        f"Every {measure} is at {decoding}."
    )
    sections = [Section("Methods", [opening], _tables(runs, measure), [_frontier(runs, measure)])]
    if "excess_tokens" in first[0]:
        accuracy, length = first[0]["expected_accuracy"] - first[0]["expected_change"], first[0]["base_length"]
        sections.append(race_section(standing(accuracy, accuracy, length), runs))
    if tuning:
        sections.append(
            Section("Tuning", tables=[Table("Trials", ["Method", "Settings", "AES₂", ""], [*map(list, tuning)])])
        )
    return Page("Study", sections, [{"method": name} | measure.keyed(record) for name in runs for record in runs[name]])


def _tables(runs: Runs, measure: Measure) -> list[Table]:
    columns = {
        f"{measure.heading}, %": ("accuracy", ".1f", 100),
        "Len": ("length", ".1f", 1),
        "AES₁": ("aes1", "z.3f", 1),
        "AES₂": ("aes2", "z.3f", 1),
    }
    rows = [
        [
            name,
            *(mean_and_spread(records, *column) for column in columns.values()),
            f"{fmean(record['sampled_tokens'] for record in records) / 1e6:,.2f}",
            f"{fmean(record['responses_over_grpo'] for record in records):.2f}",
        ]
        for name, records in runs.items()
    ]
    note = (
        "Means ± standard deviations over seeds. The last two columns count the policy and the reference, "
        "as if nothing were cached."
    )
    tables = [Table("Best AES₂ first", ["Method", *columns, "Tokens sampled, M", "Responses / GRPO's"], rows, note)]
    if bands := [key for key in next(iter(runs.values()))[0] if key.startswith(_BAND)]:
        rows = [
            [name, *(mean_and_spread(records, band, "+z.1f", 100) for band in bands)] for name, records in runs.items()
        ]
        header = ["Method", *(band[len(_BAND) : -1] for band in bands)]
        tables.append(Table(f"Change in {measure}, points", header, rows))
    return tables


@styled
def _frontier(runs: Runs, measure: Measure) -> Picture:
    base = next(iter(runs.values()))[0]
    seeds = {name: [(record["length"], 100 * record["accuracy"]) for record in runs[name]] for name in runs}
    means = {name: (fmean(x for x, _ in points), fmean(y for _, y in points)) for name, points in seeds.items()}
    frontier = sorted(
        (x, y) for x, y in means.values() if not any(u <= x and v >= y and (u, v) != (x, y) for u, v in means.values())
    )
    figure = new_figure(5)
    whole, close = figure.subplots(1, 2)
    handles = {"base": whole.plot(base["base_length"], 100 * base["base_accuracy"], "k*", markersize=13)[0]}
    handles["frontier"] = whole.plot(*zip(*frontier, strict=True), color="grey", linewidth=0.8, linestyle="--")[0]
    best = max(y for _, y in means.values())
    for place, (name, marker) in enumerate(zip(runs, cycle("osD^vPX"))):
        # The close-up leaves out what has collapsed, and what has hardly got shorter.
        is_close = means[name][1] >= best - _CLOSE_UP_POINTS and means[name][0] < 0.8 * base["base_length"]
        for axes in (whole, close) if is_close else (whole,):
            axes.plot(*zip(*seeds[name], strict=True), marker, color=f"C{place % 10}", markersize=3, alpha=0.4)
            handles[name] = axes.plot(*means[name], marker, color=f"C{place % 10}", markersize=7)[0]
    whole.set(title="All methods", xlabel="Mean tokens", ylabel=f"{measure.capitalize()}, %")
    close.set(title="Close-up", xlabel="Mean tokens", visible=bool(close.lines))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=6)
    return Picture(f"The {measure}-length frontier", as_png(figure), "Large marks are means, and small ones seeds.")
