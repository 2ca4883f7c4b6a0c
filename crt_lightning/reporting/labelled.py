"""The report's part in labelling: it writes the sheet, and lets the labels have the last word on the verdict."""

from dataclasses import replace

from crt_lightning.compare.cautions import why_void
from crt_lightning.compare.decision import PASSES
from crt_lightning.compare.gate import CANNOT_TELL_YET, DO_NOT_SHIP, SHIP, Rule
from crt_lightning.compare.labels import Disagreements, true_change
from crt_lightning.compare.selection import Selection
from crt_lightning.results.loading import Results
from crt_lightning.results.statistics import in_brackets
from crt_lightning.settings.comparing import ReportSettings


def with_labels(results: Results, selection: Selection, rule: Rule, settings: ReportSettings) -> Selection:
    """It writes the sheet for `disagreements`, and reads it for `labels`."""
    if (sheet := settings.sheet) is None:
        advice = " `report --disagreements` finds the few answers whose labels would give the true change."
        return selection if results.measure.has_gold else replace(selection, explanation=selection.explanation + advice)
    found = Disagreements.between(results.base, selection.subject.model)
    differ = (
        f"{len(found.rows):,} of the {found.questions:,} answers of {selection.subject.model.label} differ from the "
        "base's"
    )
    if settings.disagreements:
        found.write(sheet)
        return replace(selection, explanation=f"{selection.explanation} {differ}, and are written out to be labelled.")
    changes = found.changes(sheet)
    change, (low, high) = true_change(found.questions, len(found.rows), changes, rule.confidence)
    measured = (
        f"{differ}. By your labels on {len(changes) - changes.count(None):,} of those, true accuracy changes by "
        f"{100 * change:+z.1f} {in_brackets((low, high), '+z.1f', 100)} points, with a {rule.confidence:.0%} interval."
    )
    if skipped := changes.count(None):
        measured += f" The interval allows for any label on the {skipped:,} earlier rows that were left blank."
    decision, reason = selection.decision, ""
    if high < -rule.margin:
        decision, reason = DO_NOT_SHIP, "the labels show a loss of more than the margin."
    elif low < -rule.margin and decision == SHIP:
        more = "labels" if len(changes) - skipped < len(found.rows) else "questions"
        decision, reason = (
            CANNOT_TELL_YET,
            f"the labels leave room for a loss of more than the margin. It takes more {more}.",
        )
    elif low >= -rule.margin and selection.subject.status == PASSES and not why_void(results):
        saving = selection.subject.saving
        decision, reason = SHIP, f"{selection.subject.model.label} is {saving:.0%} shorter, and within the margin."
    if decision == selection.decision:
        return replace(selection, explanation=f"{selection.explanation} {measured}")
    earlier = selection.explanation.partition(": ")[2]
    explanation = f"{decision.capitalize()}: {reason} {measured} Without the labels: {earlier}"
    return replace(selection, decision=decision, explanation=explanation)
