"""The user's tools and environments, as TRL defines them: their names, their schemas and their code."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers.utils import get_json_schema

from crt_lightning.base.arguments import arguments_of
from crt_lightning.base.errors import CRTError, require
from crt_lightning.grading import EnvironmentGrader, Grader, MathGrader
from crt_lightning.grading.by_source import graders_within
from crt_lightning.grading.fingerprint import Part
from crt_lightning.grading.functions import name_for_workers, resolve
from crt_lightning.settings.episodes import Factories, Tools
from crt_lightning.settings.fields import as_list

ONLY = ""  # the name of an environment that every row has, or of none
ENVIRONMENT_COLUMN = "environment"
_NOT_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class ToolSet:
    """Each of `functions`, and each value of `factories`, is a name that any process can resolve."""

    functions: list[str] = field(default_factory=list)
    factories: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, tools: Tools | None, environment_factory: Factories | None) -> "ToolSet":
        """Among `tools`, a file stands for its public functions, and a class for the environment."""
        names = [name for each in as_list(tools) for name in _names_of(each)]
        classes = [name for name in names if inspect.isclass(_loaded(name))]
        require(
            len(classes) + bool(environment_factory) <= 1,
            "tools: give one environment, or several as a mapping in environment_factory",
        )
        given = environment_factory or next(iter(classes), {})
        factories = given if isinstance(given, Mapping) else {ONLY: given}
        return cls(
            [name for name in names if name not in classes],
            {key: name_for_workers(factory) for key, factory in factories.items()},
        )

    def __bool__(self) -> bool:
        return bool(self.functions or self.factories)

    @property
    def as_settings(self) -> dict[str, Any]:
        return {
            "tools": self.functions or None,
            "environment_factory": self.factories.get(ONLY, self.factories or None),
        }

    def environment_of(self, columns: Mapping[str, Any]) -> str:
        if ONLY in self.factories or not self.factories:
            return ONLY
        name = columns.get(ENVIRONMENT_COLUMN)
        require(
            isinstance(name, str) and name in self.factories,
            f"each row's `{ENVIRONMENT_COLUMN}` must be one of {', '.join(self.factories)}, and one has {name!r:.60}",
        )
        return str(name)

    @property
    def offered(self) -> Callable[[Mapping[str, Any]], list[dict[str, Any]]] | None:
        """For a `PromptFormat`."""
        return (lambda columns: self._schemas[self.environment_of(columns)]) if self else None

    @property
    def has_rewards(self) -> bool:
        return bool(self.factories) and all(hasattr(each, "get_reward") for each in self._instances.values())

    def grader_in_place_of(self, given: Grader) -> Grader:
        """An environment's own reward takes the place of the grader that is used where none is named."""
        is_default = type(given) is MathGrader and arguments_of(given) == arguments_of(MathGrader())
        return EnvironmentGrader() if is_default and self.has_rewards else given

    def code_with(self, grader: Grader) -> list[Part]:
        """All of the user's that decides how an episode goes. An environment is given every column of its row."""
        rewards = (each.function for each in graders_within(grader) if isinstance(each, EnvironmentGrader))
        names = [*self.functions, *self.factories.values(), *filter(None, rewards)]
        return [Part(name, _loaded(name), None if self.factories else set()) for name in names]

    @cached_property
    def _instances(self) -> dict[str, Any]:
        """One of each, since a factory need not be a class. Episodes have their own, in the workers."""
        found = {}
        for key, name in self.factories.items():
            try:
                found[key] = _loaded(name)()
            except Exception as error:
                raise CRTError(f"environment_factory: cannot make {name}: {type(error).__name__}: {error}") from error
            require(callable(getattr(found[key], "reset", None)), f"environment_factory: {name} needs a method reset")
        return found

    @cached_property
    def _schemas(self) -> dict[str, list[dict[str, Any]]]:
        functions, found = [*map(_loaded, self.functions)], {}
        for key, instance in (self._instances or {ONLY: None}).items():
            found[key] = [_schema(each) for each in (*functions, *_methods_of(instance))]
            names = [each["function"]["name"] for each in found[key]]
            require(len(set(names)) == len(names), f"tools: two have the same name, among {', '.join(names)}")
        return found


def _methods_of(environment: Any) -> list[Callable[..., Any]]:
    """Those that TRL takes for tools."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, name) for name in names if not name.startswith("_") and name not in _NOT_TOOLS]


def _names_of(given: Any) -> Iterator[str]:
    if not (isinstance(given, str) and given.endswith(".py")):
        require(isinstance(given, str) or callable(given), f"tools: {given!r:.80} is no function")
        yield name_for_workers(given)
        return
    members = _loaded(f"{given}:__dict__")
    own = {name: each for name, each in members.items() if getattr(each, "__module__", None) == members["__name__"]}
    names = [
        name for name, each in own.items() if inspect.isfunction(inspect.unwrap(each)) and not name.startswith("_")
    ]
    require(names, f"tools: {given} defines no public function. Name an environment as {given}:CLASS")
    yield from (f"{given}:{name}" for name in names)


def _loaded(name: str) -> Any:
    try:
        return resolve(name)
    except Exception as error:
        raise CRTError(f"cannot load {name.removesuffix(':__dict__')}: {type(error).__name__}: {error}") from error


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Without what it returns. OpenAI's API has no field for that, so a served model would never be shown it."""
    try:
        schema = get_json_schema(function)
    except Exception as error:
        name = getattr(function, "__qualname__", function)
        raise CRTError(f"tools: {name} needs type hints, and a docstring that has its Args. {error}") from error
    return schema | {"function": {name: each for name, each in schema["function"].items() if name != "return"}}
