"""Stores how a model is called beside its weights, and finds that again for a run or an export.

production.json, in format version 1, has the fields of `Production`. An export may be shared, so the file holds no key
and no local path. Where the grader or a template argument had one, the user's cache keeps it under the file's hash.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.places import full_name, remember
from crt_lightning.base.seeds import digest
from crt_lightning.grading.fingerprint import shareable
from crt_lightning.run.checkpoint import MODEL_FOLDER, settings_in
from crt_lightning.run.config import read_settings
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.fields import from_plain
from crt_lightning.settings.production import PRODUCTION_FILE, Production

_FORMAT_VERSION = 1
_PRIVATE = ("grader", "chat_template_kwargs")


def as_file(production: Production, is_own: bool) -> bytes:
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
    return _completed(read_settings(run).production, reversed(run.saved("exports").values()), run)


def of_checkpoint(folder: Path) -> Production:
    return _completed(
        settings_in(folder).production, [folder / MODEL_FOLDER], RunFolder(folder.absolute().parent.parent)
    )


def _completed(stated: Production, models: Iterable[Path], run: RunFolder) -> Production:
    """The settings say all but the model's own conventions and the method's promise, which a saved model has."""
    if not (found := next(filter(None, map(in_folder, models)), None)):
        return replace(stated, max_loss=_promise_in_summary(run))
    names = ("own_decoding", "reasoning_tags", "max_loss")
    return replace(stated, **{name: getattr(found[0], name) for name in names})


def _promise_in_summary(run: RunFolder) -> float | None:
    """Exports of the first two releases do not say."""
    try:
        return float(json.loads(run.summary.read_bytes())["promise"]["epsilon"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
