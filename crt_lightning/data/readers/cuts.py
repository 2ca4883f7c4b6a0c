"""Finds the marks that a logger leaves where it has shortened or hidden a text."""

import re

from crt_lightning.data.readers.text import Messages, UnusableRow

_SHORTENED = "a text that the logger shortened or hid"
# LiteLLM's and Langfuse's. No model was ever sent these in place of a text.
_LOGGERS_MARK = re.compile(r"\(litellm_truncated\b|redacted-by-litellm|<truncated due to size exceeding limit>")
# Such as [truncated] or (412 more characters). An application that trims its own context writes these too.
_ANY_MARK = re.compile(
    r"(?i)[\[(<][. \N{HORIZONTAL ELLIPSIS}]*(?:(?:\w+ ){0,2}truncated(?:\W+\w+){0,3}?"
    r"|\+?\d[\d,]* (?:more )?(?:char\w*|bytes) (?:omitted|skipped|hidden|removed)"
    r"|\d[\d,]* more (?:char\w*|bytes))[. \N{HORIZONTAL ELLIPSIS}]*[\])>]"
    r"|(?:\.\.\.|\N{HORIZONTAL ELLIPSIS}) ?truncated\s*\Z"
)
_ONLY_A_MARK = re.compile(r"(?i)\s*[\[<*_]+(?:redacted|masked|omitted|filtered|hidden)[\]>*_]+\s*")


def require_whole(text: str, where: str) -> None:
    if _LOGGERS_MARK.search(text):
        raise UnusableRow(f"{where} has {_SHORTENED}", _SHORTENED)


def may_be_cut(text: str) -> bool:
    return bool(_LOGGERS_MARK.search(text) or _ANY_MARK.search(text) or _ONLY_A_MARK.fullmatch(text))


def remark_on(messages: Messages) -> str:
    """A question that stops at a mark is unusable, whoever cut it. Tools cut their own results, so theirs stand."""
    question = next(turn["content"] for turn in reversed(messages) if turn["role"] == "user").rstrip()
    if _ONLY_A_MARK.fullmatch(question) or any(mark.end() == len(question) for mark in _ANY_MARK.finditer(question)):
        raise UnusableRow(_SHORTENED, _SHORTENED)
    is_marked = any(may_be_cut(turn["content"]) for turn in messages if turn["role"] != "tool")
    return "with a mark such as [truncated], which is taken to be part of what was sent" if is_marked else ""
