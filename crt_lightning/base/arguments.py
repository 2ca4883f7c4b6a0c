"""Turns plug-ins back into the config entries that would build them, so that a run from Python has a config too."""

import datetime
import inspect
import os
import pkgutil
import sys
import weakref
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Self

_BUILT_WITH = "_built_with"
_ENTRIES: dict[int, dict[str, Any]] = {}  # by the identity of what each built


class _ConstructorSignature:
    """`inspect.signature` would otherwise report that of `Remembered.__new__` for a class with no `__init__`."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature | None:
        if instance is not None:
            return None
        parameters = () if owner.__init__ is object.__init__ else inspect.signature(owner.__init__).parameters.values()
        return inspect.Signature(list(parameters)[1:])


class Remembered:
    """Keeps the arguments that it was built with, whatever a subclass's constructor does with them."""

    __signature__ = _ConstructorSignature()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        built = super().__new__(cls)
        vars(built)[_BUILT_WITH] = dict(zip(_parameters(cls), args, strict=False)) | kwargs
        return built

    def _remember(self, **arguments: Any) -> None:
        """For a constructor that turns an argument into something that a config can name."""
        vars(self)[_BUILT_WITH].update(arguments)


def note_entry(built: object, entry: dict[str, Any]) -> None:
    """For an object that was built from this config entry, which says more than the object's attributes can."""
    _ENTRIES[id(built)] = entry
    weakref.finalize(built, _ENTRIES.pop, id(built))


def arguments_of(built: object) -> dict[str, Any]:
    """Another library's object gives only the plain values that it keeps under its arguments' names."""
    if isinstance(built, Remembered):
        return _defaults(type(built)) | vars(built)[_BUILT_WITH]
    kept = {name.lstrip("_"): value for name, value in sorted(vars(built).items()) if _is_plain(value)}
    return {name: kept[name] for name in _parameters(type(built)) if name in kept}


def plain_arguments(built: object, at_defaults: bool = False) -> dict[str, Any]:
    """With `at_defaults`, the objects among them keep their classes and all else goes back to its default."""
    arguments = arguments_of(built)
    if at_defaults:
        objects = {name: value for name, value in arguments.items() if _holds_objects(value)}
        arguments = {name: value for name, value in _defaults(type(built)).items() if value is not ...} | objects
    return {name: plain(value, at_defaults) for name, value in arguments.items()}


def plain(value: Any, at_defaults: bool = False) -> Any:
    """The value as a config file would give it. An object becomes its class_path and init_args."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str | os.PathLike | datetime.date):
        return str(value)
    if isinstance(value, datetime.timedelta):
        return {"seconds": round(value.total_seconds())}
    if isinstance(value, Mapping):
        return {plain(key): plain(inner, at_defaults) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner, at_defaults) for inner in value]
    if isinstance(value, Remembered) or id(value) in _ENTRIES:
        return config_entry(value, at_defaults)
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers
        return value.tolist()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if callable(value):
        return importable_name(value) or f"{value.__module__}.{getattr(value, '__qualname__', type(value).__name__)}"
    return config_entry(value, at_defaults) if getattr(value, "__dict__", None) is not None else str(value)


def config_entry(built: object, at_defaults: bool = False) -> dict[str, Any]:
    if id(built) in _ENTRIES and not at_defaults:
        return deepcopy(_ENTRIES[id(built)])
    arguments, named = plain_arguments(built, at_defaults), _parameters(type(built))
    groups = {
        "init_args": {name: value for name, value in arguments.items() if name in named},
        "dict_kwargs": {name: value for name, value in arguments.items() if name not in named},
    }
    return {"class_path": class_path(type(built))} | {key: group for key, group in groups.items() if group}


def without_defaults(entry: dict[str, Any]) -> dict[str, Any]:
    """With only the arguments that the user chose, which are all that a class that replaces it should inherit."""
    try:
        defaults = _defaults(pkgutil.resolve_name(entry["class_path"]))
    except (ImportError, AttributeError, ValueError):  # the parser explains that
        return entry
    given = entry.get("init_args", {}).items()
    chosen = {name: value for name, value in given if name not in defaults or plain(defaults[name]) != value}
    return entry | {"init_args": chosen}


def class_path(kind: type) -> str:
    """The shortest path that imports it, which is the one that jsonargparse writes."""
    parts = kind.__module__.split(".")
    packages = (".".join(parts[:end]) for end in range(1, len(parts)))
    exporting = (name for name in packages if getattr(sys.modules.get(name), kind.__qualname__, None) is kind)
    return f"{next(exporting, kind.__module__)}.{kind.__qualname__}"


def importable_name(function: Callable[..., Any]) -> str | None:
    """FILE.py:NAME or a dotted path. None for a lambda, a closure, or a function of the running script or notebook."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not function:
        return None
    file = getattr(module, "__file__", None) or ""
    is_loose_file = file.endswith(".py") and not module.__package__
    return f"{Path(file).resolve()}:{name}" if is_loose_file else f"{module.__name__}.{name}"


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Plain settings with each string value changed, however deep it lies."""
    if isinstance(value, dict):
        return {key: with_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Those of its constructor, and of each base class's to which it may pass **kwargs on."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in kind.__mro__[:-1] if "__init__" in vars(base)):
        own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        named = [each for each in own if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        found |= {each.name: each for each in named if each.name not in found}
        if not any(each.kind is each.VAR_KEYWORD for each in own):
            break
    return found


def _defaults(kind: type) -> dict[str, Any]:
    """An argument that has no default keeps its place in the order, with an ellipsis."""
    return {name: ... if each.default is each.empty else each.default for name, each in _parameters(kind).items()}


def _inner(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else None


def _is_plain(value: Any) -> bool:
    if (inner := _inner(value)) is not None:
        return all(map(_is_plain, inner))
    return value is None or isinstance(value, Real | str | os.PathLike)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, Remembered) or any(map(_holds_objects, _inner(value) or ()))
