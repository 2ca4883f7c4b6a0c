"""Suggests what a mistyped flag meant, and cuts jsonargparse's errors, which list every type tried, to their cause."""

import re
from collections.abc import Sequence
from itertools import takewhile

from crt_lightning.base.errors import CRTError, nearest
from crt_lightning.settings.run import TrainerSettings

# What other trainers call our settings.
_OTHER_NAMES = TrainerSettings.ELSEWHERE | {
    "learning_rate": "model.optimizer.lr",
    "num_generations": "model.group_size",
    "max_completion_length": "model.sampling.max_tokens",
    "output_dir": "trainer.default_root_dir",
    "resume": "ckpt_path",
}
_UNKNOWN = re.compile(
    r"unrecognized arguments: --([\w.-]+)|(?:Group '([\w.]+)' does not accept option|Option) '([\w.-]+)'"
)
_FLAG = re.compile(r"--([\w.-]+)\+?(?::\w+)?(=.*)?", re.DOTALL)
_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value type:|Given value: (NestedArg|Namespace|\[|\{)"
    r"|Expected a path but|Expected a <class '(NoneType|list|collections.abc.Iterable)'>"
)
_TYPE_NAMES = {"int": "a whole number", "float": "a number", "str": "text", "bool": "true or false"}


def refuse_unknown_flags(args: Sequence[str], known: Sequence[str]) -> None:
    """Before the seconds of imports that the real parser needs. Whatever that might accept is left to it."""
    for found in filter(None, map(_FLAG.fullmatch, takewhile(lambda arg: arg != "--", args))):
        name = found[1]
        is_abbreviation = any(flag.startswith(name) for flag in known) or name.startswith("print_")
        if not (is_abbreviation or name.startswith(tuple(f"{flag}." for flag in known)) or name.endswith(".help")):
            raise CRTError(explain(f"unrecognized arguments: --{name}", known))


def explain(message: str, known: Sequence[str]) -> str:
    # A flag for a callback is tried on the base class too, where it always fails.
    message = re.sub(r".*class_path 'lightning\.Callback':\n.*", "", message)
    message = re.sub(r"(?s)Not a valid subclass of \w+\s+Subclass types expect.*?previously\)", "", message)
    message = re.sub(r"- a dict with parameters accepted by.*", "", message)
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    text = " ".join(dict.fromkeys(_sentence(line) for line in lines if line and not _NOISE.match(line)))
    text = re.sub(r'Parser key "([^"]+)":', r"\1:", text)
    text = re.sub(r"a <class '(\w+)'>", lambda kind: _TYPE_NAMES.get(kind[1], f"a {kind[1]}"), text)
    text = re.sub(r"a typing\.Literal\[(.*?)\]", r"one of \1", text)
    return text + hint_for(text, known)


def _sentence(line: str) -> str:
    return f"{line}." if line.startswith("Expected") and not line.endswith((".", ":")) else line


def hint_for(text: str, known: Sequence[str]) -> str:
    if "required: model.name" in text:
        return ". For a first look, try --config tiny"
    if not re.search("unrecognized arguments|not accept", text):
        return ""
    found = _UNKNOWN.search(text)
    name = ".".join(filter(None, found.groups())).replace("-", "_") if found else ""
    if (moved := _OTHER_NAMES.get(name.rpartition(".")[2])) in known:
        return f". Here that is {moved}"
    # An argument of a class is none of the known flags, so one of those would be a wrong guess.
    if "class_path" not in text and (near := nearest(name, known, ".")):
        return f". Did you mean --{near.replace(' or ', ' or --')}?"
    return ". --help lists the settings"
