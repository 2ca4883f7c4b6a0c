"""Writes settings.md from the declarations of the settings and the docstrings of the plug-ins. `make docs` runs it."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from crt_lightning import callbacks, grading, sampling
from crt_lightning.callbacks import baselines
from crt_lightning.settings.comparing import JudgeSettings, ReportSettings, SelectSettings
from crt_lightning.settings.evaluation import GROUPS
from crt_lightning.settings.exporting import ExportRequest
from crt_lightning.settings.fields import Declaration, declarations
from crt_lightning.settings.run import FitOptions, RunSettings
from crt_lightning.settings.shortening import ShortenSettings

PAGE = Path(__file__).with_name("settings.md")
_PLUGINS = {"Graders": grading, "Samplers": sampling, "Methods": callbacks, "Baselines": baselines}
_OPENING = """\
# Settings

<!-- `make docs` writes this page from the source. Change the help there, and not here. -->

Each setting is a flag of its command and an argument in [Python](python.md). Those of `fit` and `evaluate` are also
keys of a [config file](runs.md#configs). For `study` and `grade`, see their `--help`."""
_ON_TRAINING = """\
A [resume](runs.md#stopping-and-resuming) may change only the settings that are marked "may change". One that is marked
"inherited" takes the checkpoint's value if you leave it null, and so does any that you leave at `auto`.
[The planner](shorten.md#the-planner) chooses those in a new run. The first table's flags are not stored."""
_ON_CLASSES = """\
A class's arguments follow its flag, as in `--model.grader Verifier --model.grader.function FILE.py:NAME`. In a config
they go under `init_args`. A callback's go by its class, as in `--trainer.callbacks.StageSwitch.window 10`."""


def page() -> str:
    return "\n\n".join([_OPENING, *_shorten(), *_training(), *_other_commands(), *_plugins()]) + "\n"


def _shorten() -> Iterator[str]:
    yield from ("## `shorten`", _flags(declarations(ShortenSettings)), "It also takes the flags of `fit`.")


def _training() -> Iterator[str]:
    yield from ("## `fit`, `check` and `validate`", _ON_TRAINING, _flags(declarations(FitOptions)))
    for key, settings in groupby(declarations(RunSettings), lambda each: each.name.partition(".")[0]):
        rows = ([*_cells(each), _on_resuming(each)] for each in settings)
        yield from (f"### `{key}`", _table(["Flag", "Default", "Meaning", "On a resume"], rows))


def _other_commands() -> Iterator[str]:
    yield "## `evaluate`"
    for group in GROUPS:
        title, _, remark = str(group.__doc__).partition(". ")
        yield from (f"### {title}", *[f"{remark}."] * bool(remark), _flags(declarations(group)))
    shared = list(declarations(SelectSettings))
    yield from ("## `select` and `report`", _flags(shared), "`report` also has these:")
    yield _flags(each for each in declarations(ReportSettings) if each not in shared)
    yield from ("## `export`", _flags(declarations(ExportRequest)), "## `judge`", _flags(declarations(JudgeSettings)))


def _plugins() -> Iterator[str]:
    yield from ("## Classes", _ON_CLASSES)
    for title, module in _PLUGINS.items():
        yield f"### {title}"
        for name in getattr(module, "__all__", sorted(vars(module))):
            kind = getattr(module, name)
            if inspect.isclass(kind) and kind.__module__.startswith(module.__name__) and "\nArgs:" in _docstring(kind):
                yield from (f"#### `{name}`", *_class(kind))


def _class(kind: type) -> Iterator[str]:
    summary, _, arguments = _docstring(kind).partition("\nArgs:")
    helps = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", arguments, re.MULTILINE))
    rows = (
        [f"`{name}`", _default(MISSING if each.default is each.empty else each.default), _prose(helps[name])]
        for name, each in inspect.signature(kind).parameters.items()
    )
    yield from (_prose(summary.partition("\n\n")[0]), _table(["Argument", "Default", "Meaning"], rows))


def _docstring(kind: type) -> str:
    return inspect.cleandoc(kind.__doc__ or "")


def _flags(settings: Iterable[Declaration]) -> str:
    return _table(["Flag", "Default", "Meaning"], map(_cells, settings))


def _cells(setting: Declaration) -> list[str]:
    meaning = _prose(setting.rules.help)
    if get_origin(setting.kind) is Literal:
        meaning += f" One of {', '.join(get_args(setting.kind))}."
    name = setting.name.upper() if setting.rules.positional else f"--{setting.name}"
    return [f"`{name}`", _default(setting.default), meaning]


def _on_resuming(setting: Declaration) -> str:
    return "may change" if setting.rules.changeable else "inherited" if setting.rules.inherited else ""


def _default(value: Any) -> str:
    if value is MISSING:
        return "required"
    if value is ... or value == ():
        return ""
    is_a_word = isinstance(value, str) and re.fullmatch(r"[\w.]+", value)
    return f"`{value if is_a_word else json.dumps(value, default=vars)}`"


def _prose(text: str) -> str:
    """On one line, with what Markdown would take for a tag or for emphasis escaped, and with pages as links."""
    plain = re.sub(r"[<*]", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", plain)


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = (heads, ["---"] * len(heads), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
