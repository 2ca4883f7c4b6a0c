"""Takes keys, headers and local paths out of the settings and messages that are stored to be shared."""

import re
from typing import Any

from crt_lightning.base.seeds import digest

_SECRET_WORDS = "key|secret|passw|passphrase|auth|credential|header|cookie|signature|bearer|jwt|session"
# A model's own tokens, as in eos_token, are no secret.
_SECRET_NAME = rf"[\w-]{{0,40}}(?:{_SECRET_WORDS}|(?<!eos_)(?<!bos_)(?<!pad_)(?<!stop_)token(?!s|iz|_id|_budget))"
_KEY = re.compile(r"\b(?:Bearer|Basic) +(?=\S*\d)[\w.~+/=-]{8,}|\b(?:sk-|hf_|gsk_|xai-|AIza|eyJ)[\w.-]{16,}")
_QUOTED_SECRET = re.compile(
    rf"""(?i)(["']{_SECRET_NAME}[\w-]{{0,40}}\\*["']: ?)(?:\\*["'][^"']*(?:["']|$)|\{{[^}}]*(?:\}}|$))"""
)
_URL = re.compile(r"\b(https?://)(?:[^\s/@\"']*@)?([^\s?#\"']*)(?:[?#][^\s\"']*)?")
# An account's id or a key in the path of a URL.
_LONG_SEGMENT = re.compile(r"(?<=/)(?=[\w-]*\d)[\w-]{20,}")
_PATH = re.compile(r"(?:\b(?:unix|file)://|(?<![\w.:/<\\)\]}-])~?)(?:/[\w.@+=-]+)+/(?=[\w.@+=-])")
_WHOLE_PATH = re.compile(r"~?/[^\n]+/(?=[^/\n]+/?$)")
_MARKED = re.compile(r"\[hidden [0-9a-f]{4}\]$")


def redacted_text(text: str) -> str:
    """For an error's text, in which a server may quote the request. A path keeps only its last part."""
    text = _KEY.sub("[key]", _QUOTED_SECRET.sub(r"\1[key]", text))
    text = _URL.sub(lambda url: url[1] + _LONG_SEGMENT.sub("...", url[2]), text)
    return _PATH.sub(".../", text)


def redacted(value: Any, is_secret: bool = False) -> Any:
    """Plain settings. Each changed text ends in a hash, long enough to tell two apart and too short to guess one by.

    Redacting twice changes nothing more, so stored settings can be compared with live ones.
    """
    if isinstance(value, dict):
        return {name: redacted(inner, is_secret or is_secret_name(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [redacted(inner, is_secret) for inner in value]
    if not isinstance(value, str) or _MARKED.search(value):
        return value
    kept = "" if is_secret else redacted_text(_WHOLE_PATH.sub(".../", value) if is_local_path(value) else value)
    return value if kept == value else f"{kept} [hidden {digest(value)[:4]}]".lstrip()


def is_redacted(text: str) -> bool:
    return bool(re.search(r"\[hidden [0-9a-f]{4}\]", text))


def is_secret_name(name: object) -> bool:
    return bool(re.search(_SECRET_NAME, str(name), re.IGNORECASE))


def is_key(text: str) -> bool:
    return bool(_KEY.fullmatch(text))


def is_local_path(text: str) -> bool:
    """It takes two parts, since a prompt may be a switch such as /no_think."""
    return bool(_WHOLE_PATH.match(text))
