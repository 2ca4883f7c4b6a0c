"""How the model is really called. A run stores it, its exports carry it, and every command reads it from there."""

from dataclasses import dataclass
from typing import Any

from crt_lightning.settings.decoding import ServingSettings
from crt_lightning.settings.episodes import EpisodeSettings, Factories, Tools
from crt_lightning.settings.fields import Plugin

PRODUCTION_FILE = "production.json"
QUESTION = "{question}"
ASKING_FOR_TAGS = (
    "Work the problem out before you answer it. Write your reasoning between {} and {}, "
    "and then your answer between <answer> and </answer>."
)
DEFAULT_SYSTEM_PROMPT = ASKING_FOR_TAGS.format("<think>", "</think>")
DEFAULT_USER_PROMPT = QUESTION + "\n\nGo one step at a time, and put the final answer in \\boxed{}."


@dataclass(frozen=True)
class Production:
    """The defaults are those of a model of which nothing is known. `DataSettings` describes the prompts.

    `grader` is None for MathGrader. `own_decoding` is what a server uses unless it is told otherwise, and
    `reasoning_tags` are the model's own, which a server does not tell. `max_loss` is the accuracy that a run promised
    not to lose, and `training_cap` the cap at which it judged that promise.
    """

    system_prompt: str | None = DEFAULT_SYSTEM_PROMPT
    user_prompt: str = DEFAULT_USER_PROMPT
    chat_template_kwargs: dict[str, Any] | None = None
    date: str | None = None
    adapt_prompts: bool = True
    decoding: ServingSettings = ServingSettings()
    own_decoding: ServingSettings = ServingSettings()
    reasoning_tags: tuple[str, str] | None = None
    grader: Plugin = None
    question_column: str | None = None
    answer_column: str | None = None
    max_loss: float | None = None
    training_cap: int | None = None
    tools: Tools | None = None
    environment_factory: Factories | None = None
    episodes: EpisodeSettings = EpisodeSettings()
