"""The flags and the help of the commands that load torch.

Importing Lightning takes seconds. So the flags are read from the source of the classes that the real parser is built
from, and a test holds the two lists equal.
"""

import ast
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

from crt_lightning.run.config import NOT_IN_CONFIG, shipped_configs

# The file that defines each class or function.
_HOMES = {
    "GRPOModule": "module.py",
    "SamplingSettings": "sampling/interface.py",
    "ServingSettings": "sampling/interface.py",
    "LossSettings": "grpo/loss.py",
    "OptimizerSettings": "grpo/optimizer.py",
    "UpdateSettings": "grpo/update.py",
    "LoraSettings": "models/lora.py",
    "ProblemDataModule": "data/datamodule.py",
    "Trainer": "training/trainer.py",
    "Checkpoints": "callbacks/upkeep/saving.py",
    "Export": "callbacks/upkeep/saving.py",
    "Samples": "callbacks/upkeep/logs.py",
    "Progress": "callbacks/upkeep/progress.py",
    "evaluate": "evaluation/evaluate.py",
}
_TRAINING_KEYS = {
    "model": "GRPOModule",
    "data": "ProblemDataModule",
    "trainer": "Trainer",
    "checkpoints": "Checkpoints",
    "export": "Export",
    "samples": "Samples",
    "progress": "Progress",
}
_MAIN_FLAGS = (
    "config", "model.name", "data.train_files", "data.val_files", "trainer.default_root_dir", "ckpt_path",
    "trainer.max_steps", "trainer.devices", "data.batch_size", "model.group_size", "model.sampling.max_tokens",
    "model.sampling.temperature", "model.optimizer.lr", "model.lora.rank", "model.update.token_budget",
    "model.sampler", "model.grader", "data.system_prompt", "export.every_n_steps", "seed_everything",
)  # fmt: skip
_CLASS_ARGUMENTS = """\
A class's own arguments follow its flag, as in --model.grader Verifier --model.grader.function FILE.py:NAME.
--model.grader.help Verifier lists them. A callback's go by its class, as in --trainer.callbacks.StageSwitch.window 10.
--print_config prints every setting, in the form of a config file."""
_FLAG_COLUMN = 34


@dataclass(frozen=True)
class Flag:
    name: str
    help: str


def training_flags() -> list[Flag]:
    own = [
        Flag("config", "A YAML file of these settings, or a shipped config's name. A later one overrides an earlier."),
        Flag("ckpt_path", "A checkpoint's folder, or last for the newest in the run's folder. fit resumes from it."),
        Flag("regrade", "On resuming, accept an edited grader or column, and score the original model again."),
        Flag("trust_run", "Run the code, and ask the servers, that the config.yaml of someone else's run names."),
        Flag("seed_everything", "Sets every random draw. Default: 0."),
    ]
    flags = (flag for key, name in _TRAINING_KEYS.items() for flag in _flags_of(name, f"{key}."))
    return own + [flag for flag in flags if flag.name.removeprefix("trainer.") not in NOT_IN_CONFIG]


def evaluate_flags() -> list[Flag]:
    return [*_flags_of("evaluate", ""), Flag("config", "A YAML file of these settings.")][1:]


def exit_if_help_is_asked(args: Sequence[str], text: Callable[[], str]) -> None:
    if "--help" in args or "-h" in args:
        print(text())
        sys.exit(0)


def training_help(command: str, summary: str) -> str:
    flags = {flag.name: flag for flag in training_flags()}
    # A config's first line is a comment that says what it is for.
    described = {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in shipped_configs().items()
    }
    methods = ", ".join(name.removeprefix("methods/") for name in described if name.startswith("methods/"))
    configs = [(name, text) for name, text in described.items() if "/" not in name]
    return "\n\n".join(
        [
            f"usage: crt-lightning {command} --config NAME [--config methods/NAME] [--FLAG VALUE ...]",
            summary,
            _table("The main flags", _rows(flags[name] for name in _MAIN_FLAGS)),
            _table(
                "Shipped configs", [*configs, ("methods/NAME", f"A method, to give after one of those: {methods}.")]
            ),
            _table("The other flags", _rows(flag for flag in flags.values() if flag.name not in _MAIN_FLAGS)),
            _CLASS_ARGUMENTS,
        ]
    )


def evaluate_help() -> str:
    model = next(_flags_of("evaluate", ""))
    return "\n\n".join(
        [
            "usage: crt-lightning evaluate MODEL --out DIR [--FLAG VALUE ...]",
            "Sample and grade a model on benchmarks. The same command again resumes.",
            _table("Arguments", [("MODEL", model.help), *_rows(evaluate_flags())]),
            "A class's own arguments follow its flag, as in --grader Verifier --grader.function FILE.py:NAME.",
        ]
    )


def _flags_of(name: str, prefix: str) -> Iterator[Flag]:
    source = files("crt_lightning").joinpath(_HOMES[name]).read_text(encoding="utf-8")
    definition = next(node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    assert isinstance(definition, ast.ClassDef | ast.FunctionDef)
    helps = dict(re.findall(r"(?m)^    (\w+): (.*(?:\n {8}.*)*)", ast.get_docstring(definition) or ""))
    for argument, annotation, default in _arguments(definition):
        if (kind := ast.unparse(annotation)) in _HOMES:
            yield from _flags_of(kind, f"{prefix}{argument}.")
            continue
        text = re.sub(r" From Python,.*", "", " ".join(helps.get(argument, "").split()))
        if kind.startswith("Literal["):
            text += f" One of {', '.join(ast.literal_eval(kind.removeprefix('Literal')))}."
        yield Flag(prefix + argument, text + _default_text(default))


def _arguments(definition: ast.ClassDef | ast.FunctionDef) -> list[tuple[str, ast.expr, ast.expr | None]]:
    """Each one's name, annotation and default. A dataclass has fields in place of a constructor."""
    candidates = [definition, *(node for node in definition.body if getattr(node, "name", None) == "__init__")]
    if not isinstance(function := candidates[-1], ast.FunctionDef):
        fields = (node for node in definition.body if isinstance(node, ast.AnnAssign))
        return [(ast.unparse(field.target), field.annotation, field.value) for field in fields]
    signature = function.args
    defaults = [*[None] * (len(signature.args) - len(signature.defaults)), *signature.defaults, *signature.kw_defaults]
    pairs = zip([*signature.args, *signature.kwonlyargs], defaults, strict=True)
    return [(argument.arg, argument.annotation, default) for argument, default in pairs if argument.annotation]


def _default_text(default: ast.expr | None) -> str:
    """Empty for null, which the help itself explains, and for a default that is not written out in place."""
    is_literal = isinstance(default, ast.Constant | ast.List | ast.Tuple | ast.UnaryOp)
    value = ast.literal_eval(default) if default and is_literal else None
    return "" if value in (None, ...) else f" Default: {value if isinstance(value, str) else json.dumps(value)}."


def _rows(flags: Iterable[Flag]) -> list[tuple[str, str]]:
    return [(f"--{flag.name}", flag.help) for flag in flags]


def _table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    width, lines = min(max(shutil.get_terminal_size((120, 0)).columns, 80), 140), [f"{title}:"]
    for name, text in rows:
        first = f"  {name}  ".ljust(_FLAG_COLUMN)
        lines += textwrap.wrap(
            text, width, initial_indent=first, subsequent_indent=" " * _FLAG_COLUMN, break_on_hyphens=False
        )
    return "\n".join(lines)
