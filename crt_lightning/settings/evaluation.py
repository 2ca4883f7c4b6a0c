"""The settings of `evaluate`. They are all flags of one command, and come in groups by the part that reads them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from types import EllipsisType
from typing import Any, ClassVar, Literal

from crt_lightning.base.errors import require
from crt_lightning.core.condition import CONCISE_PROMPT, Condition
from crt_lightning.settings.decoding import ServingSettings
from crt_lightning.settings.episodes import Factories, Tools
from crt_lightning.settings.fields import Location, Plugin, Sources, as_list, required, setting, updated
from crt_lightning.settings.production import QUESTION, Production
from crt_lightning.settings.run import require_rank_timeout

_OF_TOOLS = ("tools", "environment_factory")
_REPLACEABLE = ("system_prompt", "user_prompt", "chat_template_kwargs", "grader", "question_column", "answer_column")


@dataclass(frozen=True)
class Subjects:
    """What to evaluate"""

    model: Location = required(
        "A Hub id, a model's folder, or a run's folder for its base model and exports. With url it is the server's "
        "name for a model, or the run or export that is served.",
        positional=True,
    )
    out: Location = required("The folder for the results.")
    _: KW_ONLY
    benchmarks: Sources = setting(
        "held_out",
        "Any of gsm8k, math500, sat_math, amc23, aime24, olympiadbench, mbpp, mmlu and arc_challenge, a generated "
        "dataset, a file, a folder, a glob, a Hub id, or held_out for a run's held-out problems.",
        takes_several=True,
    )
    steps: str | int | Sequence[str | int] = setting(
        "last", "A run's exports: last, all, or numbers.", takes_several=True
    )
    limit: int | None = setting(None, "Use a fixed random subset of this many questions of each benchmark.")
    samples: int | None = setting(None, "Responses to each question. null is 16, 10 for mbpp, or 1 if greedy.")
    seed: int = setting(0, "Sets every sample.")
    columns: str | Sequence[str] | None = setting(
        None, "Data columns to store, beside those that make small slices and look harmless.", takes_several=True
    )
    data_root: Location | None = setting(None, "Read benchmarks from DIR/NAME/SPLIT.jsonl in place of the Hub.")
    reading_version: int | None = setting(None, "1 to 3. null is that of the results in out, or else the newest.")
    regrade: bool = setting(False, "Accept a grader or a column that has changed, and grade stored responses again.")
    original: Location | None = setting(
        None,
        "With no gold answers, results that hold the original model's. null draws them from a run's base or MODEL.",
    )
    allow_code_execution: bool = setting(False, "Run the code in the responses, which mbpp needs.")
    trust_remote_code: bool = setting(False, "Run the Python that comes with the model.")
    trust_run: bool = setting(False, "Run the code, and ask the servers, that someone else's run names.")
    grader_patience: float = setting(300.0, "Seconds to wait for a grader or a tool that is down.")
    base_model: Location | None = setting(None, "Where a run's original model is, if it has moved.")
    train_files: Sources | None = setting(None, "Likewise its training files.", takes_several=True)
    val_files: Sources | None = setting(None, "Likewise its held-out files.", takes_several=True)

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser()


@dataclass(frozen=True, kw_only=True)
class Departures:
    """Departures from production. Each of these is the run's or the export's own unless you give it"""

    production: Location | None = setting(
        None, "A run or an export whose prompts, decoding and grader to use, for a model that has none."
    )
    system_prompt: str | EllipsisType | None = setting(..., "null sends none. Rows that are chats keep their own.")
    user_prompt: str | EllipsisType = setting(..., "Multiple choice and code have their own.")
    chat_template_kwargs: dict[str, Any] | EllipsisType | None = setting(..., "Passed to the chat template.")
    date: str | None = setting(None, "The day that a chat template prints. null is the run's, or else today.")
    grader: Plugin = setting(..., "For all but multiple choice and code.")
    question_column: str | EllipsisType | None = setting(..., "As data.question_column.")
    answer_column: str | EllipsisType | None = setting(..., "As data.answer_column.")
    tools: Tools | EllipsisType | None = setting(
        ..., "As model.tools. This or the next replaces both of production's.", takes_several=True
    )
    environment_factory: Factories | EllipsisType | None = setting(..., "As model.environment_factory.")
    episodes: dict[str, Any] | None = setting(None, 'Limits of model.episodes, as in {"timeout": 60}.')
    temperature: float | None = setting(None, "As model.serving.temperature, and so are the next six.")
    top_p: float | None = setting(None, "Top-p.")
    top_k: int | None = setting(None, "Top-k.")
    min_p: float | None = setting(None, "Min-p.")
    repetition_penalty: float | None = setting(None, "The repetition penalty.")
    presence_penalty: float | None = setting(None, "The presence penalty.")
    frequency_penalty: float | None = setting(None, "The frequency penalty.")
    max_tokens: int | None = setting(
        None, "The cap. null is production's, or else 32,768, or all that the context leaves, or a server's own."
    )
    as_trained: bool = setting(False, "Use the cap of the run's training, at which its promise was judged.")

    def applied_to(self, production: Production) -> Production:
        """The decoding is left as it is, since a flag may set a cap that production does not have."""
        given = {name: value for name in _REPLACEABLE if (value := getattr(self, name)) is not ...}
        if self.replaces_tools:
            given |= {name: None if (value := getattr(self, name)) is ... else value for name in _OF_TOOLS}
        changed = replace(production, **given, episodes=updated(production.episodes, self.episodes or {}))
        require(QUESTION in changed.user_prompt, f"--user_prompt must hold {QUESTION}, where the question goes")
        return changed

    @property
    def replaces_tools(self) -> bool:
        return any(getattr(self, name) is not ... for name in _OF_TOOLS)

    @property
    def decoding(self) -> ServingSettings:
        return DecodingFlags(**{name: getattr(self, name) for name in vars(ServingSettings())})


class DecodingFlags(ServingSettings):
    PREFIX: ClassVar[str] = "--"


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Other ways of asking"""

    effort: str | Sequence[str] | None = setting(
        None, "These values of reasoning_effort, or all the levels that crt_effort trained.", takes_several=True
    )
    free_baselines: bool = setting(
        False, "Also try the base with brevity asked for, no thinking, thinking budgets, no re-checks, and turn caps."
    )
    concise_prompt: str = setting(CONCISE_PROMPT, "That instruction. It goes at the end of the last user message.")
    thinking_budget: int | Sequence[int] | None = setting(
        None, "End the reasoning after this many tokens. With free_baselines, the budgets to try.", takes_several=True
    )
    thinking_end: str | None = setting(None, "The text that is forced to end it. null is the closing tag alone.")
    turn_cap: int | Sequence[int] | None = setting(
        None,
        "Tell the model to answer in this turn of an episode. With free_baselines, those to try.",
        takes_several=True,
    )

    @property
    def turn_caps(self) -> list[int]:
        return as_list(self.turn_cap)

    @property
    def budgets(self) -> list[int]:
        return as_list(self.thinking_budget)

    @property
    def condition(self) -> Condition:
        """That of the models themselves. With free baselines, the budgets and the caps are theirs."""
        if self.budgets and not self.free_baselines:
            return Condition(thinking_budget=self.budgets[0], thinking_end=self.thinking_end)
        return Condition(max_turns=self.turn_caps[0] if self.turn_caps and not self.free_baselines else None)


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Asking a server"""

    url: str | None = setting(None, "An OpenAI-compatible chat endpoint, such as http://127.0.0.1:8000/v1.")
    served_name: str | None = setting(None, "Its name for the model. null is MODEL, or for a run its only model.")
    key_env: str = setting("OPENAI_API_KEY", "The variable that holds any key for it.")
    extra_body: dict[str, Any] | None = setting(None, "Further fields for each request. One that is null is left out.")
    concurrency: int = setting(16, "Requests at once.")
    timeout: float = setting(1800.0, "Seconds to wait for a reply.")
    retries: int = setting(4, "Further tries after a request fails.")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Sampling here"""

    sampler: Plugin = setting(..., "Draws the responses. By default the run's, or TorchSampler.")
    devices: int = setting(1, "Each samples a share of the questions.")
    accelerator: Literal["auto", "cpu", "cuda"] = setting("auto", "The kind of device.")
    dtype: Literal["auto", "bfloat16", "float32"] = setting("auto", "auto is bfloat16 where the hardware has it.")
    cache: bool | str = setting(True, "Reuse a base model's responses: true, a folder, or false.")
    rank_timeout: float = setting(10800.0, "Seconds that one device's process waits for another's.")


GROUPS = (Subjects, Departures, Conditions, Endpoint, Hardware)


@dataclass(frozen=True)
class EvaluationSettings(Hardware, Endpoint, Conditions, Departures, Subjects):
    def __post_init__(self) -> None:
        for name in ("limit", "samples", "max_tokens", "devices", "concurrency"):
            count = getattr(self, name)
            require(
                count is None or (isinstance(count, int) and count >= 1), f"--{name} must be a whole number above 0"
            )
        require(self.dtype in ("auto", "bfloat16", "float32"), "--dtype must be auto, bfloat16 or float32")
        require_rank_timeout(self.rank_timeout, "--rank_timeout")
        if self.url:
            require(self.devices == 1 and not self.thinking_end, "--devices and --thinking_end are the server's to set")
        else:
            require(not (self.served_name or self.extra_body), "--served_name and --extra_body need --url")
        budgets, is_sweep = self.budgets, self.free_baselines
        require(
            all(isinstance(each, int) and each >= 0 for each in budgets), "--thinking_budget takes whole numbers from 0"
        )
        require(self.concise_prompt.strip(), "--concise_prompt is empty")
        require(is_sweep or len(budgets) < 2, "--thinking_budget takes several only with --free_baselines")
        require(
            is_sweep or budgets or not self.thinking_end, "--thinking_end needs --thinking_budget or --free_baselines"
        )
        require(all(isinstance(each, int) and each >= 2 for each in self.turn_caps), "--turn_cap is 2 or more")
        require(
            is_sweep or not self.turn_caps or len(self.turn_caps + budgets) == 1,
            "--turn_cap takes several, or a --thinking_budget beside it, only with --free_baselines",
        )
        require(not (self.effort and self.condition), "give --effort without --thinking_budget or --turn_cap")
