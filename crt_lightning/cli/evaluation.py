"""The command `evaluate`. It does its slow imports once its flags have passed."""

import argparse
import json
import shlex
from contextlib import suppress
from dataclasses import MISSING
from functools import reduce
from operator import or_
from types import EllipsisType, UnionType
from typing import Any, Union, get_args, get_origin

import crt_lightning
from crt_lightning.base.arguments import without_defaults
from crt_lightning.base.errors import CRTError
from crt_lightning.cli.flags import value_type
from crt_lightning.cli.help import evaluate_flags, evaluate_help, exit_if_help_is_asked
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.fields import declarations
from crt_lightning.settings.mistakes import explain, refuse_unknown_flags

# Only the classes. As the parser's defaults they would have arguments, which another class would inherit.
_PLUGINS = {"grader": "crt_lightning.grading.MathGrader", "sampler": "crt_lightning.sampling.TorchSampler"}


def evaluate(args: list[str]) -> None:
    exit_if_help_is_asked(args, evaluate_help)
    refuse_unknown_flags(args, known := evaluate_flags())
    from crt_lightning.base.console import quieten_libraries, say

    quieten_libraries()
    parser = evaluate_parser()
    try:
        # Production's own entries go in first, so that a flag such as --grader.timeout changes its grader.
        named = parser.parse_args([f"--config={json.dumps(_PLUGINS)}", *_without_class_arguments(args)])
        given = parser.instantiate(parser.parse_args([f"--config={json.dumps(_entries(named, args))}", *args]))
    except (argparse.ArgumentError, ValueError) as error:
        raise CRTError(explain(str(error), known)) from error
    crt_lightning.evaluate(given.model, **{name: given[name] for name in known if name != "config" and name in given})
    say(f"For tables and figures:\n  crt-lightning report {shlex.quote(given.out)} --out report.html")


def evaluate_parser() -> Any:
    """A setting that is production's by default is left out of what it gives, since null is a value of its own."""
    from jsonargparse import ArgumentParser

    from crt_lightning.grading import Grader
    from crt_lightning.sampling import Sampler

    parser = ArgumentParser(prog="crt-lightning evaluate", exit_on_error=False)
    add = parser.add_argument
    add("--config", action="config")
    add("--grader", type=Grader)
    add("--sampler", type=Sampler)
    for each in (each for each in declarations(EvaluationSettings) if each.name not in _PLUGINS):
        flag = f"--{each.name}"
        if each.rules.positional:
            add(each.name)
        elif each.default is MISSING:
            add(flag, type=str, required=True)
        elif each.kind is bool:
            add(flag, type=bool, nargs="?", const=True, default=False)
        elif each.rules.takes_several:
            add(flag, nargs="+", default=argparse.SUPPRESS, type=int if value_type(each) is int else None)
        else:
            add(flag, type=_without_ellipsis(each.kind), default=argparse.SUPPRESS)
    return parser


def _entries(named: Any, args: list[str]) -> dict[str, Any]:
    """One that the user replaces need not be trusted."""
    from crt_lightning.evaluation.origin import Origin

    origin = Origin.of(named.model, named.get("production"), bool(named.get("url")))
    entries: dict[str, Any] = dict(_PLUGINS)
    for name, entry_of in (("grader", origin.grader_entry), ("sampler", origin.sampler_entry)):
        is_unused = any(arg.partition("=")[0] == f"--{name}" for arg in args) or (
            name == "sampler" and named.get("url")
        )
        with suppress(*[CRTError] * bool(is_unused)):
            if entry := entry_of(named.trust_run):
                entries[name] = without_defaults(entry)
    return entries


def _without_ellipsis(kind: Any) -> Any:
    is_union = get_origin(kind) in (Union, UnionType)
    return reduce(or_, (each for each in get_args(kind) if each is not EllipsisType)) if is_union else kind


def _without_class_arguments(args: list[str]) -> list[str]:
    """They may belong to the run's grader or sampler, whose class is not yet known."""
    kept, remaining = [], iter(args)
    for arg in remaining:
        if not arg.startswith(("--grader.", "--sampler.")) or arg.partition("=")[0].endswith(".help"):
            kept.append(arg)
        elif "=" not in arg:
            next(remaining, None)
    return kept
