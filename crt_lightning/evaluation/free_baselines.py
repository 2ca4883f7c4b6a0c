"""Ways to shorten a model's responses without training it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from crt_lightning.base.console import say
from crt_lightning.core.condition import RECHECK, Condition
from crt_lightning.evaluation.source import ReplySource, Subject
from crt_lightning.evaluation.tasks import Task
from crt_lightning.results.store import FORMAT_VERSION, FREE_BASELINES, ModelFolder, read_json, write_json

# The budgets keep about these shares of the base model's reasoning tokens, and the caps of its episodes whole.
_SHARES_KEPT = (0.25, 0.5, 0.75, 0.9)


def free_baselines_of(
    base: Subject,
    source: ReplySource,
    tasks: Sequence[Task],
    out: Path,
    instruction: str,
    budgets: Sequence[int],
    thinking_end: str | None,
    turn_caps: Sequence[int] = (),
) -> list[Subject]:
    """The base under each condition that could change its responses, which must be saved already."""
    lengths, rechecks = _reasoning_of(base, tasks)
    conditions = [Condition(instruction)]
    if any(lengths):
        budgets = budgets or _typical_budgets(lengths, out / FREE_BASELINES / "budgets.json")
        conditions += _limits_on_thinking(source, tasks[0], budgets, rechecks, thinking_end)
    else:
        say(f"No response has reasoning between {' and '.join(tasks[0].tags_of(0))}, so none can be cut short.")
    if tasks[0].has_episodes:
        turn_caps = turn_caps or _typical_turn_caps(base, tasks, out / FREE_BASELINES / "turn_caps.json")
        conditions += [Condition(max_turns=cap) for cap in sorted(set(turn_caps))]
    return [free_baseline(base, each, out) for each in conditions]


def free_baseline(base: Subject, condition: Condition, out: Path) -> Subject:
    return replace(
        base, folder=ModelFolder(out / FREE_BASELINES / condition.name.replace(" ", "-")), condition=condition
    )


def _reasoning_of(base: Subject, tasks: Sequence[Task]) -> tuple[list[int], bool]:
    """The tokens in each saved response's reasoning, and whether any of them re-checks its work."""
    lengths, rechecks = [], False
    for task in tasks:
        for row in base.folder.benchmark(task.name).responses():
            reply = row.reply
            thought, closed, _ = reply.text.rpartition(task.tags_of(row.question)[1])
            # Where the reasoning was not counted, a response that closes it is taken to be all reasoning.
            length = reply.length * bool(closed) if reply.reasoning_tokens is None else reply.reasoning_tokens
            lengths.append(length)
            rechecks = rechecks or bool(length and RECHECK.search(thought if closed else reply.text))
    return lengths, rechecks


def _limits_on_thinking(
    source: ReplySource, task: Task, budgets: Sequence[int], rechecks: bool, end: str | None
) -> Iterator[Condition]:
    conventions = task.model and task.prompts.conventions(task.model.tokenizer)
    switch = Condition.no_thinking(conventions.thinking_switch if conventions else None)
    if has_switch := not source.obstacle_to(switch, task):
        yield switch
    if obstacle := source.obstacle_to(Condition(thinking_budget=0), task):
        say(f"No thinking budget is tried: {obstacle}")
    else:
        sizes = sorted({*budgets} - {0} if has_switch else {0, *budgets})
        yield from (Condition(thinking_budget=size, thinking_end=end) for size in sizes)
    stop = Condition(stops_at_recheck=True, thinking_end=end)
    if obstacle := source.obstacle_to(stop, task) if rechecks else "the model makes none":
        say(f"Stopping at the first re-check is not tried: {obstacle}")
    else:
        yield stop


def _typical_budgets(reasoning_lengths: Iterable[int], record: Path) -> list[int]:
    """The first choice is kept in `record`, so that a benchmark that is added later gets the same budgets."""
    if not record.exists():
        lengths = np.sort([length for length in reasoning_lengths if length])
        kept = (lengths.cumsum() + lengths * np.arange(len(lengths))[::-1]) / lengths.sum()
        # A length that the model chose itself is likelier to fall between two steps of its reasoning.
        nearest = (int(lengths[np.abs(kept - share).argmin()]) for share in _SHARES_KEPT)
        budgets = set(nearest) - {lengths[-1]} or {max(int(lengths[-1] * share), 1) for share in _SHARES_KEPT}
        write_json(record, {"format_version": FORMAT_VERSION, "budgets": sorted(budgets)})
    return read_json(record)["budgets"]


def _typical_turn_caps(base: Subject, tasks: Sequence[Task], record: Path) -> list[int]:
    """They are kept as the budgets are."""
    if not record.exists():
        replies = (row.reply for task in tasks for row in base.folder.benchmark(task.name).responses())
        turns = [len(reply.transcript.turns) for reply in replies if reply.transcript] or [1]
        usual = np.quantile(turns, _SHARES_KEPT, method="inverted_cdf").clip(2, max(turns) - 1)
        write_json(record, {"format_version": FORMAT_VERSION, "caps": sorted({int(cap) for cap in usual if cap >= 2})})
    return read_json(record)["caps"]
