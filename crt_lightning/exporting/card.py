"""The model card of an export."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from crt_lightning.base.markdown import plain, table, verbatim
from crt_lightning.base.text import printable
from crt_lightning.core import effort
from crt_lightning.grading.fingerprint import shareable
from crt_lightning.results.verdict import Verdict
from crt_lightning.settings.fields import as_list
from crt_lightning.settings.production import PRODUCTION_FILE
from crt_lightning.settings.run import RunSettings

CARD, BASE_CARD = "README.md", "BASE_MODEL.md"
_INHERITED = ("license", "license_name", "license_link", "language")


def write_card(
    folder: Path, settings: RunSettings, step: int, form: str, evaluated: tuple[Verdict, Mapping[str, Any]] | None
) -> None:
    """`form` says what the weights are. The base model's own card is kept, since its terms still hold."""
    name, inherited = str(settings.model.name), {}
    if (folder / CARD).exists():
        inherited = _front_matter((folder / CARD).rename(folder / BASE_CARD))
    # A path says nothing to anyone else, and should not be published.
    is_on_hub = not Path(name).is_absolute() and not name.startswith("testbed:")
    base = name if is_on_hub else Path(name).name
    header = {key: inherited[key] for key in _INHERITED if key in inherited} | {"tags": ["crt-lightning"]}
    header |= {"pipeline_tag": "text-generation"} | ({"base_model": base} if is_on_hub else {})
    parts = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---",
        f"# {plain(base)}, trained to answer in fewer tokens",
        f"This is {plain(base)} after {step:,} steps of reinforcement learning with crt-lightning, as {form}."
        + f" The base model's own card is in {BASE_CARD}." * (folder / BASE_CARD).exists(),
        "## Evaluation",
        *(_evaluation(*evaluated) if evaluated else ["No evaluation came with this export."]),
        *_levels(folder),
        "## Method",
        verbatim(_method(settings)),
        "## Prompts and decoding",
        *_prompts(settings, has_own_template=(folder / effort.LEVELS_FILE).exists()),
    ]
    (folder / CARD).write_text(printable("\n\n".join(parts)) + "\n", encoding="utf-8")


def _front_matter(card: Path) -> dict[str, Any]:
    try:
        return ModelCard(card.read_text(encoding="utf-8"), ignore_metadata_errors=True).data.to_dict()
    except (ValueError, yaml.YAMLError):  # the card is kept whole all the same
        return {}


def _evaluation(verdict: Verdict, own: Mapping[str, Any]) -> list[str]:
    parts = [f"These weights were evaluated in {own['dtype']}, under the name {plain(own['label'])}."]
    if own["label"] != verdict.subject:
        parts.append(f"**The verdict is about another candidate.** The result for this one is: {own['status']}.")
    parts += map(plain, verdict.paragraphs)
    for each in verdict.tables:
        parts += [f"### {plain(each['title'])}", table(each["header"], each["rows"]), plain(each["note"])]
    return list(filter(None, parts))


def _levels(folder: Path) -> list[str]:
    if not (folder / effort.LEVELS_FILE).exists():
        return []
    levels = effort.from_file((folder / effort.LEVELS_FILE).read_bytes())
    nearest = effort.nearest_levels(levels)
    rows = [
        [each.name, each.promise, ", ".join(name for name in effort.API_NAMES if nearest[name] is each)]
        for each in levels
    ]
    return [
        "## Levels of effort",
        f"The chat template reads `{effort.VARIABLE}`. The default is {plain(effort.default_level(levels).name)}.",
        *["Start vLLM with `--chat-template` and this folder's `chat_template.jinja`."]
        * (not (folder / "config.json").exists()),
        table(["Level", "Was trained to", f"Values of {effort.VARIABLE}"], rows),
    ]


def _method(settings: RunSettings) -> str:
    """Only callbacks of ours come with their arguments, since another's may hold a path or a key."""
    lines = []
    for entry in as_list(settings.trainer.callbacks):
        is_ours = entry["class_path"].startswith("crt_lightning.")
        given = shareable(entry.get("init_args", {}))
        arguments = ", ".join(f"{name}={value}" for name, value in given.items() if is_ours and name != "levels")
        lines.append(f"{entry['class_path'].rpartition('.')[2]}({arguments})")
    grader = settings.model.grader["class_path"].rpartition(".")[2]
    return "\n".join([*lines, f"with answers graded by {grader}"])


def _prompts(settings: RunSettings, has_own_template: bool) -> list[str]:
    production, decoding = settings.production, settings.model.served_decoding
    parts = [
        f"Training judged it at {decoding}, with at most {decoding.max_tokens:,} tokens. What it found may not hold at "
        f"other settings or prompts. Rows that were chats kept their own messages. `{PRODUCTION_FILE}` has all of "
        "these, and `crt-lightning evaluate` reads them from there."
    ]
    texts = {"System prompt": production.system_prompt, "User prompt": production.user_prompt}
    if (arguments := production.chat_template_kwargs) and not has_own_template:
        texts["Send these as chat_template_kwargs"] = json.dumps(shareable(arguments), ensure_ascii=False)
    for title, text in texts.items():
        parts += [f"{plain(title)}:", verbatim(text)] if text else [f"{title}: none."]
    if settings.model.has_tools:
        names = json.dumps(shareable([*filter(None, [production.tools, production.environment_factory])]))
        parts += [
            f"It was trained with these tools, in episodes of up to {production.episodes.max_turns} turns:",
            verbatim(names),
        ]
    return parts
