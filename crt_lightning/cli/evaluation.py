"""The command `evaluate`. It does its slow imports once its flags have passed."""

import argparse
import inspect
import json
import shlex
from typing import Any, Literal

import crt_lightning
from crt_lightning.base.errors import CRTError
from crt_lightning.cli.errors import explain, refuse_unknown_flags
from crt_lightning.cli.help import evaluate_flags, evaluate_help, exit_if_help_is_asked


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
