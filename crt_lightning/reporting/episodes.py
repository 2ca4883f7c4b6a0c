"""The section on episodes with tools: their turns, their calls and their whole bill."""

from crt_lightning.compare.gate import Rule
from crt_lightning.core.usage import Usage
from crt_lightning.reporting.cost import mean
from crt_lightning.reporting.page import Section, Table
from crt_lightning.reporting.records import Record
from crt_lightning.reporting.tables import number
from crt_lightning.results.loading import Evaluated, Results, Subset

_COLUMNS = {
    "turns": ("Turns", ".2f"),
    "calls": ("Calls", ".2f"),
    "failed_calls": ("Failed calls", ".2f"),
    "input_tokens": ("Input", ",.1f"),
    "length": ("Output", ",.1f"),
    "cost": ("Cost", ",.1f"),
    "cost_of_a_solved_task": ("Cost of a solved task", ",.1f"),
}


def episode_record(model: Evaluated, subset: Subset, rule: Rule) -> Record:
    """Means of an episode, as they were measured. It is empty for responses of one turn."""
    if mean(model, subset, "turns") is None:
        return {}
    names = ("turns", "calls", "failed_calls", "prompt_lengths", "later_inputs", "lengths", "correct")
    turns, calls, failed, prompt, later, output, solved = (mean(model, subset, name) or 0 for name in names)
    cost = rule.cost(Usage(output, prompt + later, calls))
    figures = turns, calls, failed, prompt + later, output, cost, cost / solved if solved else None
    return dict(zip(_COLUMNS, figures, strict=True))


def episodes_section(results: Results, rule: Rule) -> Section:
    records = {model.label: episode_record(model, results.every_question, rule) for model in results.models}
    rows = [
        [label, *(number(record[name], form) for name, (_, form) in _COLUMNS.items())]
        for label, record in records.items()
        if record
    ]
    reading = (
        "These are means of an episode. Each turn reads all that came before it, and Input counts every reading. Cost "
        f"is in output tokens, with an input token at {rule.cost.input_token:g} of one and a call at "
        f"{rule.cost.call:g}. A solved task also pays for the episodes that failed."
    )
    table = Table("Turns, calls and cost", ["Model", *(title for title, _ in _COLUMNS.values())], rows)
    return Section("Episodes", [reading], [table]) if rows else Section("Episodes")
