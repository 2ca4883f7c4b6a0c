"""Notices when the user's own grading code, or a column that it reads, is edited under the same name."""

import ast
import inspect
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from crt_lightning.base.arguments import with_strings
from crt_lightning.base.redaction import redacted
from crt_lightning.base.seeds import digest
from crt_lightning.grading.by_source import graders_within
from crt_lightning.grading.functions import UserFunction, without_pickle_files
from crt_lightning.grading.verifier import Verifier

Fingerprints = dict[str, str]  # by the words that name each part to the user


class Part(NamedTuple):
    """A piece of the user's code, and the columns that it reads, or None for any."""

    name: str
    code: Any
    columns: set[str] | None


def grading_fingerprints(
    judges: Iterable[Any], rows: Iterable[Mapping[str, Any]], further_columns: Iterable[str] = ()
) -> Fingerprints:
    """`judges` are graders, `UserFunction`s and `Part`s, and `rows` the problems' columns. Our graders give none."""
    found: Fingerprints = {}
    columns: set[str] = set(further_columns)
    reads_any = False
    for name, code, read in (part for judge in judges for part in _parts(judge)):
        key = f"the code of {without_folders(name)}"
        found[key] = digest(found.get(key, ""), _code_fingerprint(code, name))
        columns, reads_any = columns | (read or set()), reads_any or read is None
    contents: defaultdict[str, Any] = defaultdict(sha256)
    for place, row in enumerate(rows if columns or reads_any else ()):
        for name in row if reads_any else row.keys() & columns:
            contents[name].update(json.dumps([place, row[name]], sort_keys=True).encode())
    return found | {f"the column {name!r}": each.hexdigest()[:16] for name, each in sorted(contents.items())}


def edited(old: Fingerprints, new: Fingerprints) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def without_folders(settings: Any) -> Any:
    """Settings in which a function goes by its file's name alone, so that the file may move."""
    return with_strings(without_pickle_files(settings), lambda text: re.sub(r"^.*/(?=[^/]+\.py:\w+$)", "", text))


def shareable(settings: Any) -> Any:
    """Settings with no key, header or local path, as results and cards hold them."""
    return redacted(without_folders(settings))


def _parts(judge: Any) -> Iterator[Part]:
    if isinstance(judge, Part | UserFunction):
        yield judge if isinstance(judge, Part) else Part(judge.name, judge.function, judge.columns_read)
        return
    for grader in graders_within(judge):
        if not type(grader).__module__.startswith("crt_lightning."):
            yield Part(type(grader).__name__, type(grader), None)
        if isinstance(grader, Verifier):
            yield from _parts(UserFunction(grader.function))


def _code_fingerprint(code: Any, name: str) -> str:
    """A script or a notebook holds the run's settings too, so there only the function itself counts."""
    if (named := name.rpartition(":")[0]).endswith(".py"):
        return digest(*_sources(Path(named).expanduser().resolve(), set()))
    module = sys.modules.get(getattr(code, "__module__", None) or "")
    file = Path(getattr(module, "__file__", None) or "")
    if module is None or module.__name__ == "__main__" or file.suffix != ".py" or not file.is_file():
        return digest(*_described(code, set()))
    is_importable = getattr(module, getattr(code, "__qualname__", ""), None) is code
    return digest(*(_sources(file, set()) if is_importable else _described(code, set())))


def _sources(file: Path, seen: set[Path]) -> Iterator[str]:
    """The file and the modules beside it that it imports, without their comments and layout."""
    seen.add(file)
    with warnings.catch_warnings(action="ignore"):
        try:
            tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):  # a module that it never really imports
            return
    yield ast.unparse(tree)
    for other in _neighbours(tree, file.parent):
        if other.is_file() and other not in seen:
            yield from _sources(other, seen)


def _neighbours(tree: ast.Module, folder: Path) -> Iterator[Path]:
    """Where each module that it imports would lie, if that were in this folder."""
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)):
        package = getattr(node, "module", None) or ""
        for name in (package, *(f"{package}.{each.name}" for each in node.names)):
            # In a package, a module may name its neighbour by the whole dotted path.
            if path := name.rpartition(f"{folder.name}.")[2].strip(".").replace(".", "/"):
                yield from (folder / f"{path}.py", folder / path / "__init__.py")


def _described(value: Any, seen: set[int]) -> Iterator[str]:
    """Bytecode, and the constants and functions that it refers to. Other objects go by their class's name."""
    if value is None or isinstance(value, str | bytes | int | float | re.Pattern):
        yield repr(value)
    elif isinstance(value, tuple):
        yield from (text for item in value for text in _described(item, seen))
    elif isinstance(value, list | dict | set | frozenset) and id(value) not in seen:
        items = value.items() if isinstance(value, dict) else value
        texts = ["".join(_described(item, seen | {id(value)})) for item in items]
        yield from sorted(texts) if isinstance(value, set | frozenset) else texts
    elif isinstance(value, MethodType):
        yield from _described((value.__func__, _contents(value.__self__, is_first=False)), seen)
    elif isinstance(value, CodeType):
        yield from _described((value.co_code, value.co_consts, value.co_names), seen)
    elif isinstance(value, partial):
        yield from _described((value.func, value.args, tuple(sorted(value.keywords.items()))), seen)
    elif not callable(value) or id(value) in seen:
        yield type(value).__name__
    else:
        is_first = not seen
        seen.add(id(value))
        yield from _described(_contents(value, is_first), seen)


def _contents(value: Any, is_first: bool) -> Any:
    """What a callable is made of. Of those that it uses, a library's go by their names."""
    if not isinstance(value, FunctionType | type):
        return type(value), tuple(sorted(getattr(value, "__dict__", {}).items()))
    if not (is_first or value.__module__ == "__main__" or "<locals>" in value.__qualname__):
        return value.__qualname__
    if isinstance(value, type):
        return tuple(each for name, each in sorted(vars(value).items()) if callable(each) or not name.startswith("_"))
    used = tuple(value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__)
    enclosed = tuple(inspect.getclosurevars(value).nonlocals.values())
    return value.__code__, value.__defaults__, tuple((value.__kwdefaults__ or {}).items()), used, enclosed


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
