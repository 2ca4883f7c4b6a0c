"""Has jsonargparse read settings by their declarations, and build the plug-ins that they name."""

from argparse import ArgumentError
from collections.abc import Mapping
from dataclasses import field, fields, make_dataclass
from typing import Any

from jsonargparse import ArgumentParser

from crt_lightning.base.arguments import note_entry
from crt_lightning.base.errors import CRTError
from crt_lightning.settings.fields import as_list, is_group


def parsable(group: Any, plugins: Mapping[str, Any]) -> type:
    """A twin of a group of settings for the parser. It checks nothing, and has these types for its plug-ins.

    The settings themselves cannot name those types, since they load no torch.
    """

    def twin(each: Any) -> tuple[str, Any, Any]:
        if is_group(each.type):
            inner = parsable(each.type, {})
            return each.name, inner, field(default_factory=inner)
        return (
            each.name,
            plugins.get(each.name, each.type),
            field(default=each.default, default_factory=each.default_factory),
        )

    return make_dataclass(group.__name__, [*map(twin, fields(group))], kw_only=True)


def from_parsed(group: Any, built: Any, entries: Mapping[str, Any]) -> Any:
    """`built` is the parser's twin, and `entries` are the same settings as plain data."""
    values = {each.name: getattr(built, each.name) for each in fields(group)}
    for each in fields(group):
        if is_group(each.type):
            values[each.name] = from_parsed(each.type, values[each.name], entries[each.name])
        elif each.type is Any:
            for plugin, entry in zip(as_list(values[each.name]), as_list(entries[each.name]), strict=True):
                if isinstance(entry, dict) and "class_path" in entry:
                    note_entry(plugin, entry)
    return group(**values)


def plugin_from(entry: dict[str, Any], kind: Any, name: str) -> Any:
    """The object that a run's config describes under this name."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument(f"--{name}", type=kind)
    try:
        return parser.instantiate(parser.parse_object({name: entry}))[name]
    except (ArgumentError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise CRTError(f"cannot build the run's {name}, {entry['class_path']}; give one. {cause:.300}") from error
