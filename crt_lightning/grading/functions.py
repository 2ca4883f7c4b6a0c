"""Finds a user's function by its name, and calls it with the arguments that it asks for."""

import asyncio
import hashlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from pickle import PicklingError
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import cloudpickle

from crt_lightning.base.arguments import importable_name, with_strings
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import scratch_file
from crt_lightning.base.seeds import digest
from crt_lightning.grading.interface import Attempt

_GOLD_NAMES = ("answer", "gold", "ground_truth", "solution")
# These stand for the gold answer only where the row has no such column and the argument has no default.
_OTHER_GOLD_NAMES = (
    "target",
    "label",
    "reference",
    "expected",
    "truth",
    "gt",
    "gt_answer",
    "true_answer",
    "y_true",
    "ref",
    "gold_answer",
    "reference_answer",
    "correct_answer",
    "expected_answer",
    "test_cases",
)
_RESPONSE_NAMES = ("response", "completion", "solution_str")
_VERL_RESPONSE_NAMES = ("solution_str", "predict_str", "model_output")
_CONTEXT_NAMES = ("question", "prompt", "source", "data_source", "extra_info", "columns")
# What verl passes, in its order. Its batch manager passes lists, under these names with an "s".
_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_NAMES = ("prompts", "completions", "completion_ids", "environments")
_LISTS_OF_COLUMNS = ("prompts", "extra_infos")
_PICKLED = ".pkl"
# Pickled bytecode runs only on the version of Python that wrote it.
_PICKLE_HEADER = f"crt-lightning function, format 1, Python {sys.version_info.major}.{sys.version_info.minor}".encode()

# A function, or its name. A config can give only the name, and the command line reads the annotations.
if TYPE_CHECKING:
    Function = str | Callable[..., Any]
else:
    Function = str


def name_for_workers(function: Function) -> str:
    """A name that `resolve` understands in another process. A function that cannot be imported there is pickled."""
    if isinstance(function, str):
        return function
    if name := importable_name(function):
        return name
    try:
        contents = cloudpickle.dumps(function)
    except (PicklingError, TypeError) as error:
        raise CRTError(
            f"{_label(function)} cannot be sent to the grading processes: {error}. Put it in a file of its own"
        ) from error
    name = re.sub(r"\W", "", _label(function))
    file = scratch_file(f"{name}-{hashlib.sha256(contents).hexdigest()[:8]}{_PICKLED}")
    file.write_bytes(_PICKLE_HEADER + b"\n" + contents)
    return f"{file}:{name}"


def without_pickle_files(value: Any) -> Any:
    """Settings in which a pickled function goes by its own name, since its file differs between processes."""
    return with_strings(value, lambda text: re.sub(rf"^.*{re.escape(_PICKLED)}:(?=\w+$)", "", text))


def _label(function: Function) -> str:
    name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    return without_pickle_files(name)


@cache
def resolve(name: str) -> Any:
    """`name` is FILE.py:FUNCTION, a dotted path, or what `name_for_workers` gave."""
    file, _, attribute = name.rpartition(":")
    if file.endswith(_PICKLED):
        header, _, contents = Path(file).read_bytes().partition(b"\n")
        require(
            header == _PICKLE_HEADER,
            f"it was saved as {header.decode(errors='replace')!r:.80}, and this needs {_PICKLE_HEADER.decode()!r}. "
            "Give the function itself again, from Python",
        )
        return cloudpickle.loads(contents)
    if not file.endswith(".py"):
        return pkgutil.resolve_name(name)
    path = Path(file).expanduser().resolve()
    if (key := f"crt_user_{digest(str(path))}") not in sys.modules:
        sys.path.append(str(path.parent))  # for the modules beside it
        spec: Any = importlib.util.spec_from_file_location(key, path)
        sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[key])
        except BaseException:
            del sys.modules[key]
            raise
    return getattr(sys.modules[key], attribute)


class UserFunction:
    """One that takes TRL's or verl's lists gets lists. Any other gets one response at a time.

    `chat` says whether TRL's completions are messages. By default they are, unless the row's `prompt` is text.
    `environments` are those of the attempts that it will be given.
    """

    def __init__(self, function: Function, chat: bool | None = None, environments: Sequence[Any] = ()) -> None:
        self.name, self._chat, self._environments = _label(function), chat, list(environments)
        try:
            self.function: Callable[..., Any] = resolve(function) if isinstance(function, str) else function
            parameters = inspect.signature(self.function).parameters.values()
        except Exception as error:
            raise CRTError(f"cannot load the function {self.name}: {type(error).__name__}: {error}") from error
        self._named = {
            each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        self._required = [name for name, each in self._named.items() if each.default is each.empty]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

    @property
    def needs_gold(self) -> bool:
        return any(name in _GOLD_NAMES or name == "ground_truths" for name in self._required)

    @property
    def needs_environments(self) -> bool:
        return "environments" in self._named

    @property
    def columns_read(self) -> set[str] | None:
        """The names of those that it may read. None is any."""
        is_given_all = self._takes_any and self._takes_lists() and "solution_strs" not in self._named
        if "columns" in self._named or is_given_all:
            return None
        names = {*self._named, *(name.removesuffix("s") for name in self._named if name in _LISTS_OF_COLUMNS)}
        return names | {"reward_model", "ground_truth", *["extra_info"] * self._takes_any}

    def scores(self, attempts: Sequence[Attempt]) -> list[float | None]:
        """None and NaN are passed on."""
        if not self._takes_lists():
            return [self._score(finished(self._call_on_one(attempt))) for attempt in attempts]
        return self._scores(finished(self._call_on_lists(attempts)) if attempts else [], len(attempts))

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    async def awaited_score(self, attempt: Attempt) -> float | None:
        if self._takes_lists():
            return self._scores(await self._call_on_lists([attempt]), 1)[0]
        return self._score(await self._call_on_one(attempt))

    def _scores(self, results: Any, count: int) -> list[float | None]:
        require(
            hasattr(results, "__len__") and len(results) == count,
            f"{self.name} takes lists of responses, so it must return a list with a score for each",
        )
        return [self._score(result) for result in results]

    def _takes_lists(self) -> bool:
        if "completions" in self._named or "solution_strs" in self._named:
            return True
        return self._named.keys().isdisjoint(_RESPONSE_NAMES) and not self._named.keys().isdisjoint(_TRL_NAMES)

    def _call_on_lists(self, attempts: Sequence[Attempt]) -> Any:
        if "solution_strs" in self._named:
            rows = [{f"{name}s": row[name] for name in _VERL_NAMES} for row in map(_single_arguments, attempts)]
        else:
            rows = [_trl_arguments(attempt, self._chat) for attempt in attempts]
        lists = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
        offered = lists if "solution_strs" in self._named else lists | _trl_trainer()
        offered |= {"environments": self._environments} if self._environments else {}
        aliases = (name for name in self._required if name in _OTHER_GOLD_NAMES)
        offered = {name: [attempt.gold for attempt in attempts] for name in aliases} | offered
        return self._call(offered, offered)

    def _call_on_one(self, attempt: Attempt) -> Any:
        offered = _single_arguments(attempt)
        if not self._named.keys().isdisjoint(_VERL_RESPONSE_NAMES):
            # verl passes no columns, so one called `score` or `method` must not replace a setting of that name.
            settings = {name for name, each in self._named.items() if each.default not in (None, each.empty)}
            settings -= {*_CONTEXT_NAMES, *_GOLD_NAMES, *_RESPONSE_NAMES}
            offered = {name: value for name, value in offered.items() if name not in settings}
        roles = self._roles(offered)
        return self._call(offered | {name: offered[role] for name, role in roles.items()}, _VERL_NAMES)

    def _roles(self, offered: Mapping[str, Any]) -> dict[str, str]:
        """What arguments under other names stand for. verl passes them by position, the response before the gold."""
        roles = {name: "ground_truth" for name in self._required if name in _OTHER_GOLD_NAMES and name not in offered}
        if not self._named.keys().isdisjoint(_RESPONSE_NAMES):
            return roles
        free = [name for name in self._required if name not in (*_CONTEXT_NAMES, *_GOLD_NAMES, *_OTHER_GOLD_NAMES)]
        golds = [name for name in self._required if name in (*_GOLD_NAMES, *_OTHER_GOLD_NAMES)]
        unknown = [name for name in free if name not in offered or name in _VERL_RESPONSE_NAMES]
        if len(self._named) >= len(_VERL_NAMES) and unknown[:3] == list(self._named)[:3]:
            return dict(zip(unknown, _VERL_NAMES, strict=False))
        if not unknown and len(golds) > 1 and golds[0] in ("solution", "answer"):  # as in (solution, ground_truth)
            return roles | {golds[0]: "response"}
        return roles | dict(zip(unknown, ("response",) if golds else ("response", "ground_truth"), strict=False))

    def _call(self, offered: dict[str, Any], for_kwargs: Iterable[str]) -> Any:
        missing = ", ".join(sorted(set(self._required) - offered.keys()))
        require(not missing, f"{self.name} asks for {missing}. It can have any of {', '.join(sorted(offered))}")
        wanted = {*self._named, *for_kwargs} if self._takes_any else self._named
        keywords = {name: value for name, value in offered.items() if name in wanted}
        positional = [
            keywords.pop(name, each.default) for name, each in self._named.items() if each.kind is each.POSITIONAL_ONLY
        ]
        return self.function(*positional, **keywords)

    def _score(self, result: Any) -> float | None:
        require(
            not callable(result),
            f"{self.name} makes a reward function. Call it in a file of your own, and name the result as FILE.py:NAME",
        )
        score = result[0] if isinstance(result, tuple) and result else result  # verl's may add their reasons
        score = score.get("score", score) if isinstance(score, Mapping) else score
        if score is None:
            return None
        require(
            hasattr(score, "__float__"), f"{self.name} returned {result!r:.80}, which is no number and has no score"
        )
        return float(score)


# One loop serves every call, since a client that the function keeps is bound to the loop in which it was first used.
_event_loop = cache(asyncio.new_event_loop)


def finished(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    task = _event_loop().create_task(result)
    try:
        return _event_loop().run_until_complete(task)
    finally:
        task.cancel()  # one that a signal has interrupted must not go on during the next call


def _trl_trainer() -> dict[str, Any]:
    """The state stays at the first step, since the policy's scores are compared with the reference's cached ones."""
    state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)
    return {"trainer_state": state, "log_metric": _log_nothing, "log_extra": _log_nothing}


def _log_nothing(*args: object, **kwargs: object) -> None:
    """TRL's logs have no counterpart here."""


def _single_arguments(attempt: Attempt) -> dict[str, Any]:
    columns = attempt.columns
    own = dict.fromkeys(_RESPONSE_NAMES, attempt.response) | dict.fromkeys(("answer", "gold"), attempt.gold)
    own |= {"question": attempt.question, "source": attempt.source, "data_source": attempt.source}
    fallbacks: dict[str, Any] = dict.fromkeys(_GOLD_NAMES, attempt.gold) | {"prompt": attempt.prompt, "extra_info": {}}
    if isinstance(verl := columns.get("reward_model"), dict) and "ground_truth" in verl:
        fallbacks["ground_truth"] = verl["ground_truth"]
    return fallbacks | columns | own | {"columns": columns}


def _trl_arguments(attempt: Attempt, chat: bool | None) -> dict[str, Any]:
    prompt = attempt.columns.get("prompt")
    if chat is None:
        chat = not isinstance(prompt, str)
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": attempt.question}]
    turns = attempt.transcript.messages if attempt.transcript else [{"role": "assistant", "content": attempt.response}]
    own = {
        "prompts": messages if chat else attempt.question,
        "completions": turns if chat else attempt.response,
        "completion_ids": list(map(int, attempt.token_ids)),
    }
    return dict.fromkeys(_GOLD_NAMES, attempt.gold) | attempt.columns | own
