"""Takes out of an export the local paths and keys that the model's files or its adapter's config would hold."""

import json
import re
from pathlib import Path
from typing import Any

from crt_lightning.base.files import checksum
from crt_lightning.base.places import full_name, short_name
from crt_lightning.base.redaction import is_key, is_local_path
from crt_lightning.models.lora import ADAPTER_CONFIG
from crt_lightning.settings.production import PRODUCTION_FILE

_ADAPTER_WEIGHTS = "adapter_model.safetensors"
# Their strings are tokens, which may look like anything.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json", "added_tokens.json", "special_tokens_map.json")
_TOKENS = re.compile(r"added_tokens_decoder|chat_template|.*special_tokens")
_BASE_IN_CARD = re.compile(rb"base_model:(?:adapter:)?\s*(?:- )?(/\S+/\S+)")


def remove_local_details(folder: Path) -> None:
    """A file that has none stays as it is, byte for byte. Production's file is written without any."""
    for file in (each for each in folder.glob("*.json") if each.name not in (*_VOCABULARIES, PRODUCTION_FILE)):
        try:
            contents = json.loads(file.read_bytes())
        except ValueError:  # nothing of Transformers reads it
            continue
        if json.dumps(cleaned := _cleaned(contents, "")) != json.dumps(contents):
            file.write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")
    if (card := folder / "README.md").is_file():
        text = card.read_bytes()
        for path in sorted(_BASE_IN_CARD.findall(text), key=len, reverse=True):
            text = text.replace(path, path.rstrip(b"/").rpartition(b"/")[2])
        card.write_bytes(text)


def _cleaned(value: Any, name: str) -> Any:
    if _TOKENS.fullmatch(name):
        return value
    if isinstance(value, dict):
        return {key: _cleaned(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [_cleaned(inner, name) for inner in value]
    if not isinstance(value, str) or not (is_key(value) or is_local_path(value)):
        return value
    # Given null for a file, Transformers takes the one in the model's own folder.
    return None if is_key(value) or name.endswith("_file") else Path(value).name


def name_base(adapter: Path, location: str) -> None:
    """Put into an adapter's config the Hub id of the model that it adapts, or the last part of that model's path."""
    is_local = Path(location).is_dir()
    name = short_name(Path(location), checksum(adapter / _ADAPTER_WEIGHTS)) if is_local else location
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": name}
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def base_named(name: str, adapter: Path) -> str:
    """Where that model is, if this user exported the adapter."""
    weights = adapter / _ADAPTER_WEIGHTS
    return full_name(name, checksum(weights)) if weights.is_file() else name
