"""The settings of a run. Each group is a key of a config file, and the arguments of one class in Python."""

import datetime
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from crt_lightning.base.errors import require
from crt_lightning.settings.decoding import Decoding, SamplingSettings, ServingSettings
from crt_lightning.settings.episodes import EpisodeSettings, Factories, Tools
from crt_lightning.settings.fields import AUTO, Location, Planned, Plugin, Sources, planned, required, setting
from crt_lightning.settings.production import DEFAULT_SYSTEM_PROMPT, DEFAULT_USER_PROMPT, QUESTION, Production
from crt_lightning.settings.update import LoraSettings, LossSettings, OptimizerSettings, UpdateSettings


def require_rank_timeout(seconds: float, setting: str) -> None:
    require(1 <= seconds <= 30 * 86400, f"{setting} is in seconds, from 1 to 30 days")


def _require_counts(group: str, **counts: int | None) -> None:
    for name, count in counts.items():
        require(count is None or count >= 1, f"{group}.{name} must be at least 1, or null")


@dataclass(frozen=True)
class ModelSettings:
    """The key `model`, and the arguments of `GRPOModule`."""

    # Its contents are compared on resuming, and so are the data's.
    name: Location = required(
        "The model: a Hub id or a folder. It is also the reference, and the base of every comparison.",
        changeable=True,
        is_path=True,
    )
    group_size: Planned[int] = planned(
        "Responses that the policy gives to each problem. auto is 8, or 4 if time is short."
    )
    reference_samples: Planned[int | float | None] = planned(
        "Responses that the reference gives to each. Under 1 it is a share of the group size, and null is all. auto "
        "is 1 for a steered price, and else all."
    )
    budget: int | None = setting(None, "Cut off the responses that are trained on at this many tokens.")
    val_samples: int = setting(4, "Responses to each held-out problem.")
    reference_cache: bool | str = setting(
        True, "Keep the original model's responses for later runs: true, a folder, or false.", changeable=True
    )
    compute_dtype: Literal["auto", "bfloat16", "float32"] = setting(
        "auto", "auto is bfloat16 where the hardware has it. What is trained is always float32."
    )
    sampling: SamplingSettings = SamplingSettings()
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    update: UpdateSettings = UpdateSettings()
    lora: LoraSettings = LoraSettings()
    sampler: Plugin = setting(
        None, "TorchSampler, which is the default, VLLMSampler, LocalVLLMServers or VLLMServer.", changeable=True
    )
    reference_sampler: Plugin = setting(
        None, "Draws the reference's responses. With null both models take turns in one sampler.", changeable=True
    )
    grader: Plugin = setting(
        None,
        "MathGrader, which is the default, ChoiceGrader, ExactGrader, JsonGrader, CodeGrader, Verifier, "
        "EnvironmentGrader or BySource; or with no gold answers, ReferenceVote or PairwiseJudge.",
    )
    trust_remote_code: bool = setting(False, "Run the Python that comes with the model.", changeable=True)
    warm_start: Location | None = setting(
        None, "Begin with the weights of this checkpoint, run or export. model.name stays the reference.", is_path=True
    )
    serving: ServingSettings = ServingSettings()
    grader_patience: float = setting(
        300.0, "Seconds to wait for a grader or a tool that is down. The run then saves and stops.", changeable=True
    )
    staleness: int = setting(0, "With 1, each step is sampled during the update of the one before.", changeable=True)
    reference_steps: Planned[int] = planned(
        "Draw the reference's responses for this many steps in one batch, which is faster. auto is 8 for a steered "
        "price, and else 1.",
        changeable=True,
    )
    tools: Tools | None = setting(
        None, "Functions that the model may call, as FILE.py:NAME or dotted paths. FILE.py is all of its public ones."
    )
    environment_factory: Factories | None = setting(
        None, "A class whose methods are tools, as TRL defines it, or one for each value of the column `environment`."
    )
    episodes: EpisodeSettings = EpisodeSettings()

    def __post_init__(self) -> None:
        drawn, corrects = self.reference_samples, self.loss.importance_cap
        require(
            self.group_size == AUTO or self.group_size >= 2,
            "model.group_size must be at least 2: GRPO learns by comparing a problem's responses",
        )
        require(
            drawn is None or drawn == AUTO or 0 < drawn < 1 or (drawn >= 1 and drawn % 1 == 0),
            "model.reference_samples must be at least 1, or a share",
        )
        require(self.budget is None or self.budget >= 1, "model.budget must be at least 1, or null")
        require(self.val_samples >= 1, "model.val_samples must be at least 1")
        require(
            self.sampling.top_p in (None, 1) or not corrects,
            "with model.sampling.top_p under 1 the sampler's and the trainer's probabilities cannot be compared: "
            "give it as model.serving.top_p, or set model.loss.importance_cap to null",
        )
        require(self.grader_patience >= 0, "model.grader_patience must be 0 or more")
        require(self.reference_steps == AUTO or self.reference_steps >= 1, "model.reference_steps must be at least 1")
        require(self.staleness in (0, 1), "model.staleness must be 0 or 1")
        require(corrects or not self.staleness, "model.staleness needs model.loss.importance_cap to correct for it")

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment_factory)

    @property
    def reference_group_size(self) -> int:
        drawn = self.reference_samples or self.group_size
        return max(int(drawn * self.group_size if drawn < 1 else drawn), 1)

    @property
    def served_decoding(self) -> Decoding:
        """Production's, under the run's cap. This and `training_decoding` need a run's settled values."""
        assert self.sampling.max_tokens
        return self.serving.with_cap(self.sampling.max_tokens)

    @property
    def has_productions_cap(self) -> bool:
        """Whether the cap of `served_decoding` is production's own, and not a lower one of the run's."""
        return self.serving.max_tokens == self.served_decoding.max_tokens

    @property
    def cap_setting(self) -> str:
        """The name of the one that sets the cap of `served_decoding`, for advice."""
        return f"model.{'serving' if self.has_productions_cap else 'sampling'}.max_tokens"

    @property
    def is_cut_by_budget(self) -> bool:
        return self.training_decoding.max_tokens < self.served_decoding.max_tokens

    @property
    def training_decoding(self) -> Decoding:
        cap = self.served_decoding.max_tokens
        return Decoding(**vars(self.sampling) | {"max_tokens": min(cap, self.budget or cap)})


@dataclass(frozen=True)
class DataSettings:
    """The key `data`, and the arguments of `ProblemDataModule`."""

    datasets: list[str] = setting(
        ["gsm8k", "math"],
        "Any of gsm8k, math, word_problems, digit_sums, chains, race and tool_race. Test splits are held out.",
    )
    root: str | None = setting(
        None, "Read gsm8k and math from ROOT/NAME/SPLIT.jsonl in place of the Hub.", changeable=True, is_path=True
    )
    train_files: Sources | None = setting(
        None,
        "JSON Lines, JSON, CSV, TSV, Parquet or Excel files, folders or globs of them, or Hub ids as "
        "OWNER/NAME[:CONFIG][@SPLIT]. They take the place of the datasets.",
        changeable=True,
        is_path=True,
    )
    val_files: Sources | None = setting(None, "Held-out problems, in the same forms.", changeable=True, is_path=True)
    question_column: str | None = setting(None, "If not question, problem or prompt. A dot reaches inside a column.")
    answer_column: str | None = setting(None, "If not answer, final_answer, solution or ground_truth.")
    val_fraction: float | None = setting(
        None, "Hold out this share of the training rows. With train_files and no val_files, null is 0.05."
    )
    val_size: int = setting(256, "The most held-out problems to score before and after training. 0 scores none.")
    max_rows: Planned[int | None] = planned(
        "Take only this many of the training rows, at random, which spares checking the others. auto is 4,000 or more "
        "for a run of crt_exits alone, and else null, which is all."
    )
    guard_fraction: Planned[float | None] = planned(
        "Keep this share of the training rows for the guard, which then measures only on them. auto is half, up to "
        "2,000 rows, if questions will be seen twice, and else null, which is none. 0 lets it measure on trained rows.",
        changeable=True,
    )
    batch_size: Planned[int] = planned("Problems in each step. auto is up to 32 for each GPU, and fewer on few rows.")
    max_prompt_tokens: int = setting(2048, "A row with a longer prompt is skipped and reported.")
    system_prompt: str | None = setting(
        DEFAULT_SYSTEM_PROMPT, "The system message. The default asks for reasoning and <answer> tags. null sends none."
    )
    budget_prompt: str | None = setting(None, "Added to it in training alone. {budget} stands for the training cap.")
    user_prompt: str = setting(DEFAULT_USER_PROMPT, "The user's message, in which {question} stands for the question.")
    chat_template_kwargs: dict[str, Any] | None = setting(None, "Passed to the chat template, such as enable_thinking.")
    date: str | None = setting(
        None, "The day that a chat template prints, as 2025-01-31. null is the day the run began.", inherited=True
    )
    reading_version: int | None = setting(None, "How rows become problems, 1 to 3. null is the newest.", inherited=True)
    adapt_prompts: bool | None = setting(
        None, "Suit the default system prompt and logged tool calls to the chat template. null is true.", inherited=True
    )

    def __post_init__(self) -> None:
        require(
            isinstance(self.datasets, list | tuple) and all(isinstance(name, str) for name in self.datasets),
            "data.datasets is a list of names. Give your own rows as train_files",
        )
        require(self.batch_size == AUTO or self.batch_size >= 1, "data.batch_size must be at least 1")
        require(self.max_rows in (None, AUTO) or self.max_rows >= 1, "data.max_rows must be at least 1, or null")
        share = self.guard_fraction
        require(share is None or share == AUTO or 0 <= share < 1, "data.guard_fraction must be from 0 to below 1")
        require(self.val_size >= 0, "data.val_size must be 0 or more")
        require(self.val_fraction is None or 0 < self.val_fraction < 1, "data.val_fraction must be above 0 and below 1")
        require(QUESTION in self.user_prompt, f"data.user_prompt must hold {QUESTION}, where the question goes")


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The key `trainer`. Lightning's other arguments are fixed by this way of training."""

    # Lightning's arguments that have another name here.
    ELSEWHERE: ClassVar[dict[str, str]] = {
        "precision": "model.compute_dtype",
        "gradient_clip_val": "model.optimizer.max_grad_norm",
        "accumulate_grad_batches": "model.update.token_budget",
        "config": 'trainer, model, data = crt_lightning.from_config("methods/crt_steady", model={"name": ...})',
    }

    accelerator: Plugin = setting("auto", "cuda, cpu, or auto for a GPU if there is one.", changeable=True)
    devices: list[int] | str | int = setting(
        1, "How many to use on each node, a list of their numbers, or auto for all.", changeable=True
    )
    num_nodes: int = setting(1, "The number of machines.", changeable=True)
    logger: Plugin = setting(None, "Further loggers beside TensorBoard. false turns all off.", changeable=True)
    callbacks: Plugin = setting(
        None, "The method, and any others such as EarlyStopping. If none sets the rewards, it is crt_steady."
    )
    max_epochs: int | None = setting(
        None, "Stop after this many passes over the data. If max_steps is -1, null is 1.", changeable=True
    )
    max_steps: Planned[int] = planned(
        "Stop after this many batches of problems. -1 is no limit. auto is up to 300, or -1 beside max_epochs.",
        changeable=True,
    )
    max_time: str | datetime.timedelta | dict[str, int] | None = setting(
        None, "Stop and save after this long, as DD:HH:MM:SS. Time before a resume counts.", changeable=True
    )
    val_check_interval: int | None = setting(
        None, "Score the held-out problems after this many steps. null scores them only at both ends.", changeable=True
    )
    deterministic: bool | Literal["warn"] | None = setting(None, "Use deterministic kernels.", changeable=True)
    profiler: Plugin = setting(None, "One of Lightning's profilers, such as simple.", changeable=True)
    detect_anomaly: bool = setting(False, "Find the operation that gave a NaN. It is slow.", changeable=True)
    plugins: Plugin = setting(None, "Lightning's plugins, such as a cluster environment.", changeable=True)
    default_root_dir: Location | None = setting(None, "The run's folder. null is a new one in runs/.", changeable=True)
    rank_timeout: float = setting(10800.0, "Seconds that one rank waits for another.", changeable=True)

    def __post_init__(self) -> None:
        interval = self.val_check_interval
        require(
            interval is None or (type(interval) is int and interval > 0),
            "trainer.val_check_interval is a number of steps",
        )
        require_rank_timeout(self.rank_timeout, "trainer.rank_timeout")

    def step_limit(self, steps_an_epoch: int) -> int | None:
        """The step at which the run ends, unless the time runs out first."""
        epochs = (1 if self.max_steps == -1 else -1) if self.max_epochs is None else self.max_epochs
        return min((limit for limit in (self.max_steps, epochs * steps_an_epoch) if limit >= 0), default=None)


@dataclass(frozen=True, kw_only=True)
class TrainerArguments(TrainerSettings):
    """In Python the seed is an argument of `Trainer`. In a config it is the key `seed_everything`."""

    seed: int | None = setting(None, "Sets every random draw. None is the one given to `seed_everything`, or else 0.")


@dataclass(frozen=True)
class CheckpointSettings:
    every_n_steps: int | None = setting(
        10, "Save this often, as well as at the switch, at the end, on a signal and on an error.", changeable=True
    )
    keep: int | None = setting(
        2, "Keep this many of the newest, and the last at which accuracy held. null keeps all.", changeable=True
    )

    def __post_init__(self) -> None:
        _require_counts("checkpoints", every_n_steps=self.every_n_steps, keep=self.keep)


@dataclass(frozen=True)
class ExportSettings:
    every_n_steps: int | None = setting(None, "Export this often, as well as after the last step.", changeable=True)
    dtype: Literal["bfloat16", "float32"] = setting("bfloat16", "The precision of exported weights.", changeable=True)

    def __post_init__(self) -> None:
        _require_counts("export", every_n_steps=self.every_n_steps)
        require(self.dtype in ("bfloat16", "float32"), f"export.dtype must be bfloat16 or float32, not {self.dtype!r}")


@dataclass(frozen=True)
class SampleSettings:
    every_n_steps: int | None = setting(5, "Keep some responses this often. null keeps none.", changeable=True)
    problems: int = setting(4, "Problems whose whole group is kept.", changeable=True)

    def __post_init__(self) -> None:
        _require_counts("samples", every_n_steps=self.every_n_steps)
        require(self.problems >= 1, "samples.problems must be at least 1")


@dataclass(frozen=True)
class ProgressSettings:
    every_n_steps: int | None = setting(1, "Print the step's line this often. null prints none.", changeable=True)

    def __post_init__(self) -> None:
        _require_counts("progress", every_n_steps=self.every_n_steps)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """All that a config file holds."""

    seed_everything: int = setting(0, "Sets every random draw.")
    model: ModelSettings
    data: DataSettings = DataSettings()
    trainer: TrainerSettings = TrainerSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    export: ExportSettings = ExportSettings()
    samples: SampleSettings = SampleSettings()
    progress: ProgressSettings = ProgressSettings()

    @property
    def production(self) -> Production:
        """As far as the settings say. A run adds the model's reasoning tags and the method's promise."""
        data, sampling = self.data, self.model.sampling
        return Production(
            system_prompt=data.system_prompt,
            user_prompt=data.user_prompt,
            chat_template_kwargs=data.chat_template_kwargs,
            date=data.date,
            adapt_prompts=data.adapt_prompts is not False,
            decoding=self.model.serving.over(ServingSettings(sampling.temperature, sampling.top_p)),
            grader=self.model.grader,
            question_column=data.question_column,
            answer_column=data.answer_column,
            training_cap=sampling.max_tokens,
            tools=self.model.tools,
            environment_factory=self.model.environment_factory,
            episodes=self.model.episodes,
        )


@dataclass(frozen=True)
class FitOptions:
    """These are for one command, and stay out of the run's config."""

    ckpt_path: str | None = setting(
        None, "A checkpoint's folder, or last for the newest in the run's folder. fit resumes from it."
    )
    regrade: bool = setting(False, "On resuming, accept an edited grader or column, and score the original again.")
    trust_run: bool = setting(False, "Run the code, and ask the servers, that someone else's run names.")
