"""Stores how a model is called beside its weights, and finds that again for a run or an export.

production.json, in format version 1, has the fields of `Production`. An export may be shared, so the file holds no key
and no local path, and only the class of a grader that runs code or asks a server. The user's cache keeps what was left
out, under the file's hash.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.places import full_name, remember
from crt_lightning.base.seeds import digest
from crt_lightning.grading.fingerprint import shareable
from crt_lightning.run.checkpoint import MODEL_FOLDER, settings_in
from crt_lightning.run.config import read_settings
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.trust import needing_trust
from crt_lightning.settings.decoding import ServingSettings
from crt_lightning.settings.fields import Plugin, as_list, from_plain
from crt_lightning.settings.production import PRODUCTION_FILE, Production
from crt_lightning.settings.run import RunSettings

_FORMAT_VERSION = 1
NAMING_CODE = ("grader", "tools", "environment_factory")
_PRIVATE = (*NAMING_CODE, "chat_template_kwargs")


def as_file(production: Production, is_own: bool) -> bytes:
    """If the description `is_own`, this user can read it again in full. Anyone else must give such a grader again."""
    fields = asdict(production)
    private = {name: fields[name] for name in _PRIVATE}
    shared = shareable(private)
    if needs_trust(production.grader):
        shared["grader"] = {"class_path": production.grader["class_path"]}
    # Two graders may differ only in what is left out.
    mark = {"left_out": digest(json.dumps(private))} if shared != private else {}
    text = json.dumps({"format_version": _FORMAT_VERSION} | fields | shared | mark, indent=2) + "\n"
    if is_own:
        remember(PRODUCTION_FILE, digest(text), json.dumps(private))
    return text.encode()


def needs_trust(grader: Plugin) -> bool:
    return bool(needing_trust(None, {"model": {"grader": grader}}))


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
    in_checkpoints = (folder / MODEL_FOLDER for folder in run.saved("checkpoints").values())
    return _completed(read_settings(run), [*in_checkpoints, *run.saved("exports").values()])


def of_checkpoint(folder: Path) -> Production:
    return _completed(settings_in(folder), [folder / MODEL_FOLDER])


def _completed(settings: RunSettings, models: Sequence[Path]) -> Production:
    """The settings say all but the model's own conventions and the method's promise. The last of `models` has those."""
    if found := next(filter(None, map(in_folder, reversed(models))), None):
        names = ("own_decoding", "reasoning_tags", "max_loss")
        return replace(settings.production, **{name: getattr(found[0], name) for name in names})
    # The first two releases saved no description.
    ours = (each for each in as_list(settings.trainer.callbacks) if each["class_path"].startswith("crt_lightning."))
    promises = (each["init_args"]["epsilon"] for each in ours if "epsilon" in each.get("init_args", {}))
    return replace(settings.production, max_loss=next(promises, None), own_decoding=_own_decoding(models))


def _own_decoding(models: Sequence[Path]) -> ServingSettings:
    for folder in reversed(models):
        with suppress(OSError, ValueError):
            return ServingSettings.of_generation_config(json.loads((folder / "generation_config.json").read_bytes()))
    return ServingSettings()
