"""Finds a user's function by its name, and calls it with the arguments that it asks for."""

import asyncio
import importlib.util
import inspect
import math
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from crt_lightning._errors import CRTError, require
from crt_lightning._seeds import digest
from crt_lightning.grading._protocol import Attempt

GOLD_NAMES = ("answer", "gold", "ground_truth", "solution")
_RESPONSE_NAMES = ("response", "completion", "solution_str")
# What verl passes to a function that takes **kwargs.
_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")


@cache
def resolve(name: str) -> Any:
    """`name` is FILE.py:FUNCTION, or a dotted path."""
    file, _, attribute = name.rpartition(":")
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
    """One that takes `completions` gets lists, as from TRL. Any other gets one response at a time, as from verl.

    `chat` says whether TRL's completions are messages. By default they are, unless the row's `prompt` is text.
    """

    def __init__(self, name: str, chat: bool | None = None) -> None:
        try:
            self._function: Callable[..., Any] = resolve(name)
            parameters = inspect.signature(self._function).parameters.values()
        except Exception as error:
            raise CRTError(f"cannot load the function {name}: {type(error).__name__}: {error}") from error
        self.name, self._chat = name, chat
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._names = {each.name for each in named}
        self.required = {each.name for each in named if each.default is each.empty}
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def scores(self, attempts: Sequence[Attempt]) -> list[float | None]:
        """None stands where the function gives no score."""
        if "completions" not in self._names:
            return [self._score(self._call(_single_arguments(attempt), _VERL_NAMES)) for attempt in attempts]
        rows = [_trl_arguments(attempt, self._chat) for attempt in attempts]
        lists = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
        results = self._call(lists | {"trainer_state": None}, list(lists)) if rows else []
        require(
            hasattr(results, "__len__") and len(results) == len(rows),
            f"{self.name} takes `completions`, so it must return a list with a score for each",
        )
        return [self._score(result) for result in results]

    def _call(self, offered: dict[str, Any], for_kwargs: Sequence[str]) -> Any:
        missing = ", ".join(sorted(self.required - offered.keys()))
        require(not missing, f"{self.name} asks for {missing}. It can have any of {', '.join(sorted(offered))}")
        wanted = self._names.union(for_kwargs) if self._takes_any else self._names
        result = self._function(**{name: value for name, value in offered.items() if name in wanted})
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _score(self, result: Any) -> float | None:
        score = result.get("score", result) if isinstance(result, Mapping) else result
        if score is None:
            return None
        require(
            hasattr(score, "__float__"), f"{self.name} returned {result!r:.80}, which is no number and has no score"
        )
        return None if math.isnan(score) else float(score)


def _single_arguments(attempt: Attempt) -> dict[str, Any]:
    columns = attempt.columns
    own = dict.fromkeys(_RESPONSE_NAMES, attempt.response) | dict.fromkeys(("answer", "gold"), attempt.gold)
    own |= {"question": attempt.question, "source": attempt.source, "data_source": attempt.source}
    fallbacks: dict[str, Any] = dict.fromkeys(GOLD_NAMES, attempt.gold) | {"prompt": attempt.prompt, "extra_info": {}}
    if isinstance(verl := columns.get("reward_model"), dict) and "ground_truth" in verl:
        fallbacks["ground_truth"] = verl["ground_truth"]
    return fallbacks | columns | own | {"columns": columns}


def _trl_arguments(attempt: Attempt, chat: bool | None) -> dict[str, Any]:
    prompt = attempt.columns.get("prompt")
    if chat is None:
        chat = not isinstance(prompt, str)
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": attempt.question}]
    own = {
        "prompts": messages if chat else attempt.question,
        "completions": [{"role": "assistant", "content": attempt.response}] if chat else attempt.response,
        "completion_ids": list(map(int, attempt.token_ids)),
    }
    return dict.fromkeys(GOLD_NAMES, attempt.gold) | attempt.columns | own
