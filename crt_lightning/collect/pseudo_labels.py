"""Gives problems that have no gold answer the original model's in its place, for training and evaluation alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from crt_lightning.base.ranks import on_every_rank, on_first_rank
from crt_lightning.core.problem import Problem
from crt_lightning.grading import Grader
from crt_lightning.grading.by_source import comparing_graders
from crt_lightning.grading.comparing import Comparing
from crt_lightning.grading.interface import attempt_at

# Gives each problem at least so many of the original model's responses, with "" for one that was cut off.
Answers = Callable[[Comparing, list[Problem], list[int]], list[list[str]]]


def with_pseudo_labels(problems: Sequence[Problem], grader: Grader, draw: Answers) -> list[Problem]:
    """Every rank must call it. Problems whose grader has gold answers come back as they are."""
    settled = list(problems)
    for own in comparing_graders(grader):
        members = {
            place: replace(each, gold="")
            for place, each in enumerate(problems)
            if grader.for_source(each.source) is own
        }
        # A log has the final answer alone, so the prompt's end must not count as opening the reasoning.
        panels = {
            place: [attempt_at(replace(each, prompt=""), text) for text in own.logged_replies(each.columns)]
            for place, each in members.items()
        }
        wanted = {place: count for place, panel in panels.items() if (count := own.panel_size - len(panel))}
        drawn = draw(own, [problems[place] for place in wanted], list(wanted.values())) if wanted else []
        for (place, count), texts in zip(wanted.items(), drawn, strict=True):
            panels[place] += [attempt_at(members[place], text) for text in texts[:count]]
        for place, label in zip(members, on_first_rank(partial(own.pseudo_labels, [*panels.values()])), strict=True):
            settled[place] = replace(members[place], gold=label.answer, has_no_majority=label.has_no_majority)
    return settled


def for_a_vote(problem: Problem, grader: Comparing) -> Problem:
    """The row's own temperature gives way to the grader's. So does a greedy one, under which all votes are the same."""
    if grader.temperature or problem.request.get("temperature") == 0:
        return replace(problem, request={name: each for name, each in problem.request.items() if name != "temperature"})
    return problem


def check_graders(grader: Grader) -> None:
    for own in comparing_graders(grader):
        on_first_rank(own.check)


def paid_calls(grader: Grader) -> dict[str, int]:
    """Those of all ranks, since this was last asked."""
    totals: dict[str, int] = {}
    for counts in (counts for own in comparing_graders(grader) for counts in on_every_rank(own.take_counts)):
        totals |= {name: totals.get(name, 0) + count for name, count in counts.items()}
    return totals
