"""Stores how a model is called beside its weights, and finds that again for a run or an export.

production.json, in format version 1, has the fields of `Production`. An export may be shared, so the file holds no key
and no local path. Where the grader or a template argument had one, the user's cache keeps it under the file's hash.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.places import full_name, remember
from crt_lightning.base.redaction import is_redacted
from crt_lightning.base.seeds import digest
from crt_lightning.grading.fingerprint import shareable
from crt_lightning.run.config import read_settings
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.trust import needing_trust
from crt_lightning.settings.fields import from_plain
from crt_lightning.settings.production import PRODUCTION_FILE, Production

_FORMAT_VERSION = 1
_PRIVATE = ("grader", "chat_template_kwargs")


def as_file(production: Production, is_own: bool = True) -> bytes:
    """What `is_own` is remembered whole, and needs no trust when this user reads it again."""
    fields = asdict(production)
    private = {name: fields[name] for name in _PRIVATE}
    shared = shareable(private)
    # Two graders may differ only in what is left out.
    mark = {"left_out": digest(json.dumps(private))} if shared != private else {}
    text = json.dumps({"format_version": _FORMAT_VERSION} | fields | shared | mark, indent=2) + "\n"
    if is_own:
        remember(PRODUCTION_FILE, digest(text), json.dumps(private))
    return text.encode()


def in_folder(folder: Path) -> tuple[Production, bool] | None:
    """That of a saved model, and whether this user made it."""
    if not (file := folder / PRODUCTION_FILE).is_file():
        return None
    try:
        fields = json.loads(text := file.read_text(encoding="utf-8"))
        require(fields["format_version"] == _FORMAT_VERSION, "it is in a format that this release does not read")
        private = full_name(PRODUCTION_FILE, digest(text))
        is_own = private != PRODUCTION_FILE
        return from_plain(Production, fields | (json.loads(private) if is_own else {})), is_own
    except (CRTError, ValueError, LookupError, TypeError) as error:
        raise CRTError(f"cannot read {file}: {error}") from error


def of_run(run: RunFolder) -> Production:
    """Its settings say all but the reasoning tags and the promise, which are in its exports."""
    stated = read_settings(run).production
    saved = next(filter(None, map(in_folder, reversed(run.saved("exports").values()))), None)
    if saved:
        return replace(stated, reasoning_tags=saved[0].reasoning_tags, max_loss=saved[0].max_loss)
    return replace(stated, max_loss=_promise_in_summary(run))


def doubts_about(production: Production, name: str) -> list[str]:
    """Why the grader, or the chat_template_kwargs, of someone else's export must not be used unasked."""
    group = "model" if name == "grader" else "data"
    return needing_trust(None, {group: {name: getattr(production, name)}})


def is_whole(value: Any) -> bool:
    return not is_redacted(json.dumps(value))


def _promise_in_summary(run: RunFolder) -> float | None:
    """Exports of the first two releases do not say."""
    try:
        return float(json.loads(run.summary.read_bytes())["promise"]["epsilon"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
