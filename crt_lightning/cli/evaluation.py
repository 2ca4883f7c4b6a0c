"""The commands `evaluate`, `report`, `select` and `judge`. Each does its slow imports once its flags have passed."""

import argparse
import inspect
import json
import shlex
import sys
from pathlib import Path
from typing import Any, Literal

import crt_lightning
from crt_lightning.base.errors import CRTError
from crt_lightning.base.text import printable
from crt_lightning.cli.errors import Parser
from crt_lightning.cli.help import evaluate_flags, evaluate_help, exit_if_help_is_asked
from crt_lightning.settings.mistakes import explain, refuse_unknown_flags

_NONE_QUALIFIES = 3
_REPLIES_BETWEEN_LINES = 50


def evaluate(args: list[str]) -> None:
    exit_if_help_is_asked(args, evaluate_help)
    refuse_unknown_flags(args, known := [flag.name for flag in evaluate_flags()])
    from crt_lightning.base.console import quieten_libraries, say
    from crt_lightning.evaluation.origin import carried_settings

    quieten_libraries()
    parser = evaluate_parser()
    try:
        # The run's own settings go in first, so that a flag such as --grader.timeout changes the run's grader.
        named = parser.parse_args(_without_class_arguments(args))
        replaced = [name for name in ("grader", "sampler") if any(arg.partition("=")[0] == f"--{name}" for arg in args)]
        replaced += ["sampler"] * bool(named.url)
        carried = carried_settings(named.model, named.as_trained, named.trust_run, replaced)
        given = parser.instantiate(parser.parse_args([f"--config={json.dumps(carried)}", *args]))
    except (argparse.ArgumentError, ValueError) as error:
        raise CRTError(explain(str(error), known)) from error
    crt_lightning.evaluate(given.model, **{name: given[name] for name in known if name != "config"})
    say(f"For tables and figures:\n  crt-lightning report {shlex.quote(given.out)} --out report.html")


def _without_class_arguments(args: list[str]) -> list[str]:
    """They may belong to the run's grader or sampler, whose class is not yet known."""
    kept, remaining = [], iter(args)
    for arg in remaining:
        if not arg.startswith(("--grader.", "--sampler.")) or arg.partition("=")[0].endswith(".help"):
            kept.append(arg)
        elif "=" not in arg:
            next(remaining, None)
    return kept


def evaluate_parser() -> Any:
    """The defaults and the help are those of the function."""
    from jsonargparse import ArgumentParser, lazy_instance

    from crt_lightning.grading import Grader, MathGrader
    from crt_lightning.sampling import Sampler, TorchSampler

    kinds: dict[Any, str] = {
        str | None: "data_root question_column answer_column system_prompt date base_model thinking_end url "
        "served_name original",
        int | None: "limit samples max_tokens reading_version top_k",
        str: "user_prompt concise_prompt key_env",
        float: "grader_patience rank_timeout timeout",
        int: "seed devices concurrency retries",
        float | None: "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty",
        dict[str, Any] | None: "chat_template_kwargs extra_body",
        Literal["auto", "cpu", "cuda"]: "accelerator",
        Literal["auto", "bfloat16", "float32"]: "dtype",
        bool | str: "cache",
    }
    parser = ArgumentParser(prog="crt-lightning evaluate", exit_on_error=False)
    add, parameters = parser.add_argument, inspect.signature(crt_lightning.evaluate).parameters
    add("model")
    add("--config", action="config")
    add("--out", type=str, required=True)
    for name in ("benchmarks", "steps"):
        add(f"--{name}", nargs="+", default=[parameters[name].default])
    for name in ("train_files", "val_files", "effort", "columns"):
        add(f"--{name}", nargs="+")
    add("--thinking_budget", type=int, nargs="+")
    for name in ("as_trained", "free_baselines", "allow_code_execution", "trust_remote_code", "trust_run", "regrade"):
        add(f"--{name}", type=bool, nargs="?", const=True, default=False)
    for kind, names in kinds.items():
        for name in names.split():
            add(f"--{name}", type=kind, default=None if (default := parameters[name].default) is ... else default)
    add("--grader", type=Grader, default=lazy_instance(MathGrader))
    add("--sampler", type=Sampler, default=lazy_instance(TorchSampler))
    return parser


def report(args: list[str]) -> None:
    parser = _comparing_parser(
        "report", "Compare evaluated models with a base. Prints tables, and writes them as HTML, Markdown and CSV."
    )
    parser.add_argument("--out", type=Path, help="the page (default: report.html)")
    parser.add_argument("--question", metavar="BENCHMARK:N", help="show each model's response to this one, from 0")
    for name, text in {
        "requests_per_day": "gives the saving in a month",
        "price_gpu_hour": "gives the days until training has paid for itself",
        "gpu_hours": "what training took (default: the time of the run's steps on all its devices)",
    }.items():
        parser.add_argument(f"--{name}", type=float, metavar="N", help=text)
    for name, text in {
        "disagreements": "with no gold answers, write the answers that differ to this CSV file, to be labelled",
        "labels": "that file, filled in from the top: it gives the true change in accuracy",
    }.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=text)
    given = parser.parse_args(args)
    written = crt_lightning.report(**vars(given))
    print(printable(f"{written.text}\n\nWrote {', '.join(map(str, written.files))}"))


def select(args: list[str]) -> None:
    summary = (
        "Name the cheapest checkpoint or free setting that keeps the base's accuracy. Exits with 3 if there is none."
    )
    given = _comparing_parser("select", summary).parse_args(args)
    from crt_lightning.core.measure import Measure
    from crt_lightning.reporting.page import as_text
    from crt_lightning.reporting.tables import candidates

    choice = crt_lightning.select(**vars(given))
    table = candidates(
        f"Against {choice.base}, on {', '.join(choice.benchmarks)}, at {choice.decoding}",
        choice.candidates,
        Measure(choice.measure),
    )
    print(as_text(choice.notes, [table]), as_text([choice.explanation]), sep="\n\n")
    if choice.chosen is None:
        sys.exit(_NONE_QUALIFIES)
    print(printable(choice.chosen.location))


def judge(args: list[str]) -> None:
    summary = "Have a model at an OpenAI-compatible endpoint score evaluated responses. The same command again resumes."
    parser = Parser("crt-lightning judge", description=summary)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="folders that evaluate wrote")
    add("--url", required=True, help="the endpoint's base, such as http://127.0.0.1:8000/v1")
    add("--model", required=True, help="the judge's name there")
    add("--key_env", default="OPENAI_API_KEY", help="the variable that holds any key (default: OPENAI_API_KEY)")
    add("--benchmarks", nargs="+", metavar="NAME", help="score only these")
    add("--limit", type=int, default=200, help="questions of each benchmark, the same for every model (default: 200)")
    add("--samples", type=int, default=1, help="responses to each question (default: 1)")
    add("--concurrency", type=int, default=8, help="requests at once (default: 8)")
    add("--max_reply_tokens", type=int, default=8192, help="the cap on a reply, with its reasoning (default: 8192)")
    add("--timeout", type=float, default=300, help="seconds to wait for a reply (default: 300)")
    add("--retries", type=int, default=4, help="further tries after a request fails (default: 4)")
    given = parser.parse_args(args)
    from crt_lightning.base.http import JsonClient, key_from
    from crt_lightning.evaluation.judge import judge_results

    def show(folder: Path, done: int, wanted: int) -> None:
        if done % _REPLIES_BETWEEN_LINES == 0:
            print(printable(f"{folder}: {done}/{wanted}"), file=sys.stderr)

    client = JsonClient(given.url, key_from(given.key_env), given.timeout, given.retries, given.concurrency)
    sizes = given.limit, given.samples, given.concurrency, given.max_reply_tokens
    for judged in judge_results(client, given.model, given.folders, given.benchmarks, *sizes, show):
        print(printable(f"{judged.path}: {judged.scored:,} responses scored, {judged.unusable:,} unusable replies"))
        if judged.unusable:
            print(printable(f"  The same command asks about those again. One of them: {judged.example:.200}"))
    print("These scores are model-labelled. `crt-lightning report` shows them.")


def _comparing_parser(command: str, summary: str) -> Parser:
    """`report` and `select` share these, so that both choose the same checkpoint. The defaults are the functions'."""
    parser = Parser(f"crt-lightning {command}", description=summary, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("results", nargs="+", type=Path, metavar="DIR", help="folders that evaluate wrote; the first holds the base")
    add("--benchmarks", nargs="+", metavar="NAME", help="use only these")
    add("--margin", type=float, help="the accuracy that may be lost (default: 0.02, two points)")
    add("--confidence", type=float, help="that the choice is within it (default: 0.95)")
    add("--reserve", type=float, help="the share of questions kept for the test (default: 0.75)")
    add("--by", nargs="+", metavar="COLUMN", help="slice by these, beside the small columns and the prompt's length")
    add("--slice_margin", type=float, help="the accuracy that a slice may lose (default: 0.05)")
    add("--production_cap", type=int, help="the most tokens that production allows a response (default: 32768)")
    add(
        "--price_in", type=float, metavar="N", help="of a million input tokens (default: a quarter of the output price)"
    )
    add("--price_out", type=float, metavar="N", help="of a million output tokens")
    add("--allow_different_settings", action="store_true", help="compare results whose caps, prompts or graders differ")
    return parser
