"""Makes a command's flags and their help from the declarations of its settings."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import MISSING
from typing import Any, Literal, get_args, get_origin

from crt_lightning.cli.errors import Parser
from crt_lightning.settings.fields import Declaration, declarations

_FLAG_COLUMN = 34


def described(setting: Declaration) -> str:
    """A default of null is left to the setting's own help, and so is one that is too long to show."""
    text, default = setting.rules.help, setting.default
    if get_origin(setting.kind) is Literal:
        text += f" One of {', '.join(get_args(setting.kind))}."
    if (
        default in (None, ..., MISSING, ())
        or len(shown := default if isinstance(default, str) else json.dumps(default)) > 40
    ):
        return text
    return f"{text} Default: {shown}."


def value_type(setting: Declaration) -> type:
    """Of one value on the command line. Text serves wherever it is allowed."""

    def within(kind: Any) -> list[Any]:
        return [kind, *(each for inner in get_args(kind) for each in within(inner))]

    return next((kind for kind in (str, float, int) if kind in within(setting.kind)), str)


def parsed(group: type, command: str, summary: str, args: Sequence[str]) -> dict[str, Any]:
    """The settings that were given, for a command that has no config file and names no class."""
    parser = Parser(f"crt-lightning {command}", description=summary, argument_default=argparse.SUPPRESS)
    for setting in declarations(group):
        how: dict[str, Any] = {"help": described(setting).replace("%", "%%")}
        if setting.kind is bool:
            how["action"] = "store_true"
        else:
            how |= {"type": value_type(setting), "nargs": "+" if setting.rules.takes_several else None}
        if setting.rules.positional:
            parser.add_argument(setting.name, **how)
        else:
            parser.add_argument(f"--{setting.name}", required=setting.default is MISSING, **how)
    return vars(parser.parse_args(args))


def flag_rows(settings: Iterable[Declaration]) -> list[tuple[str, str]]:
    return [(each.name.upper() if each.rules.positional else f"--{each.name}", described(each)) for each in settings]


def help_table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    width, lines = min(max(shutil.get_terminal_size((120, 0)).columns, 80), 140), [f"{title}:"]
    for name, text in rows:
        first = f"  {name}  ".ljust(_FLAG_COLUMN)
        lines += textwrap.wrap(
            text, width, initial_indent=first, subsequent_indent=" " * _FLAG_COLUMN, break_on_hyphens=False
        )
    return "\n".join(lines)
