"""Declares a setting once, with its default, its help and its rules, and reads those declarations back."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Concatenate, Literal, ParamSpec, TypeVar, cast, get_args, get_origin

from crt_lightning.base.errors import CRTError, nearest

_Value = TypeVar("_Value")
_Group = TypeVar("_Group")
_Owner = TypeVar("_Owner")
_Arguments = ParamSpec("_Arguments")

# An object such as a grader, or the config entry that builds one: {"class_path": ..., "init_args": ...}.
Plugin = Any

# The default of a setting that training/planner.py chooses.
AUTO: Any = "auto"

# Python takes more than a command line can give, and the parser reads the annotations at run time.
if TYPE_CHECKING:
    Planned = Annotated[_Value, AUTO]  # by the time that it is used, it has a value
    Location = str | os.PathLike[str]
    Sources = str | os.PathLike[str] | Iterable[Any]  # names of files, or the rows themselves
else:
    Planned = _Value | Literal["auto"]
    Location = str
    Sources = list[str] | str


@dataclass(frozen=True)
class Rules:
    """What holds of one setting.

    One that is `changeable` may differ when a run is resumed. One that is `inherited` takes the checkpoint's value
    where it is left unset. A run stores one that `is_path` as an absolute path. The flag of one that `takes_several`
    is followed by one value or more, and one that is `positional` has no flag.
    """

    help: str
    changeable: bool = False
    inherited: bool = False
    is_path: bool = False
    takes_several: bool = False
    positional: bool = False


def setting(default: _Value, help: str, **rules: bool) -> _Value:
    metadata = {"rules": Rules(help, **rules)}
    if isinstance(default, list):
        return cast(_Value, field(default_factory=default.copy, metadata=metadata))
    return field(default=default, metadata=metadata)


def planned(help: str, **rules: bool) -> Any:
    return setting(AUTO, help, inherited=True, **rules)


def required(help: str, **rules: bool) -> Any:
    return field(metadata={"rules": Rules(help, **rules)})


@dataclass(frozen=True)
class Declaration:
    """`name` is the flag's, such as model.optimizer.lr. `default` is MISSING for a setting that is required."""

    name: str
    kind: Any
    default: Any
    rules: Rules


def declarations(group: type, prefix: str = "") -> Iterator[Declaration]:
    """Those of a dataclass of settings, and of the groups inside it."""
    for each in fields(group):
        if is_group(each.type):
            yield from declarations(cast(type, each.type), f"{prefix}{each.name}.")
        else:
            default = each.default if each.default_factory is MISSING else each.default_factory()
            yield Declaration(prefix + each.name, each.type, default, each.metadata["rules"])


def is_group(kind: Any) -> bool:
    return isinstance(kind, type) and is_dataclass(kind)


def as_list(value: Any) -> list[Any]:
    """For a setting that takes one value, several, or a switch."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple | range) else [value]


def from_plain(group: type[_Group], values: Mapping[str, Any]) -> _Group:
    """From what a config file holds. A key that is no setting is ignored, and one that is absent has its default."""

    def read(kind: Any, value: Any) -> Any:
        if is_group(kind):
            return from_plain(kind, value)
        is_tuple = any(get_origin(each) is tuple for each in (kind, *get_args(kind)))
        return tuple(value) if is_tuple and isinstance(value, list) else value

    known = (each for each in fields(cast(Any, group)) if each.name in values)
    return group(**{each.name: read(each.type, values[each.name]) for each in known})


def updated(settings: _Group, changes: Mapping[str, Any]) -> _Group:
    """A dict in the place of a group changes only the settings that it names."""
    current = vars(settings)
    _require_known(changes, current, type(settings).__name__)
    nested = {
        name: updated(current[name], change)
        for name, change in changes.items()
        if is_group(type(current[name])) and isinstance(change, Mapping)
    }
    return replace(cast(Any, settings), **{**changes, **nested})


def filled(settings: _Group, values: Mapping[str, Any]) -> _Group:
    """As `updated`, but only of the settings that are still auto."""
    own = vars(settings)
    changes = {
        name: filled(own[name], value) if is_group(type(own[name])) else value
        for name, value in values.items()
        if is_group(type(own[name])) or own[name] == AUTO
    }
    return replace(cast(Any, settings), **changes)


def inheriting(settings: _Group, saved: _Group) -> _Group:
    """Each `inherited` setting that is at its default, null or auto, takes its value from `saved`."""
    found: dict[str, Any] = {}
    for each in fields(cast(Any, settings)):
        own, earlier = getattr(settings, each.name), getattr(saved, each.name)
        if is_group(each.type):
            found[each.name] = inheriting(own, earlier)
        elif each.metadata["rules"].inherited and own == each.default:
            found[each.name] = earlier
    return replace(cast(Any, settings), **found)


def taking(
    group: Callable[_Arguments, _Group],
) -> Callable[[Callable[[_Group], _Value]], Callable[_Arguments, _Value]]:
    """For a function of one settings object. Its callers give the settings themselves as arguments."""

    def decorate(function: Callable[[_Group], _Value]) -> Callable[_Arguments, _Value]:
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
            return function(_built(group, function.__name__, args, kwargs))

        return _described(call, function, group, leading=0)

    return decorate


def built_from(
    group: Callable[_Arguments, _Group],
) -> Callable[[Callable[[_Owner, _Group], None]], Callable[Concatenate[_Owner, _Arguments], None]]:
    """As `taking`, for a constructor."""

    def decorate(constructor: Callable[[_Owner, _Group], None]) -> Callable[Concatenate[_Owner, _Arguments], None]:
        def call(self: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
            constructor(self, _built(group, type(self).__name__, args, kwargs))

        return _described(call, constructor, group, leading=1)

    return decorate


def _built(group: Any, caller: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    _require_known(kwargs, [each.name for each in fields(group)], caller, getattr(group, "ELSEWHERE", {}))
    return group(*args, **kwargs)


def _require_known(given: Iterable[str], known: Iterable[str], owner: str, elsewhere: Mapping[str, str] = {}) -> None:
    for name in (name for name in given if name not in known):
        hint = f"Did you mean {near}?" if (near := nearest(name, known, ".")) else "docs/settings.md lists them"
        raise CRTError(f"{owner} takes no {name}. {f'Here that is {elsewhere[name]}' if name in elsewhere else hint}")


def _described(call: Any, original: Callable[..., Any], group: Any, leading: int) -> Any:
    """So that `help` and editors show the settings as the arguments."""
    own = inspect.signature(original)
    parameters = [*list(own.parameters.values())[:leading], *inspect.signature(group).parameters.values()]
    helps = (f"    {each.name}: {each.rules.help}" for each in declarations(group))
    doc = "\n".join([inspect.cleandoc(original.__doc__ or ""), "", "Args:", *helps]).lstrip()
    vars(functools.update_wrapper(call, original)).update(__signature__=own.replace(parameters=parameters))
    call.__doc__ = doc
    return call
