"""`methods/crt_effort`: one model with several levels of effort, each with a promise and a steered price of its own.

docs/methods.md gives the reasons.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from crt_lightning.base.console import warn
from crt_lightning.base.errors import require
from crt_lightning.callbacks.crt_steady import TokenPrice
from crt_lightning.callbacks.reward import Page, Promise, has_evidence
from crt_lightning.callbacks.steering import Pairing, Steering, SteeringGuard
from crt_lightning.collect.regimen import Phase, Regimen
from crt_lightning.compare.promise import allowing_for_the_cap, judge_level, level_evidence, verdict_in_words
from crt_lightning.core import effort
from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import Measure
from crt_lightning.core.problem import Problem
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.grpo.optimizer import learning_rate
from crt_lightning.models.source import Additions, ModelSource
from crt_lightning.results.statistics import Scores
from crt_lightning.rollouts import Response, Rollouts
from crt_lightning.run.job import job_of
from crt_lightning.settings.run import ModelSettings

_LEVELS: list[dict[str, str | float]] = [
    {"name": "low", "max_loss": 0.05},
    {"name": "medium", "max_loss": 0.0},
    {"name": "high", "length_ratio": 1.0},
]
_MARKER = "\n\nReasoning effort: {level}"
# vLLM builds this architecture's prompts itself, with no chat template, and takes only these levels.
_UNTEMPLATED_IN_VLLM, _ITS_LEVELS = "gpt_oss", {"low", "medium", "high"}
_FIRST_PRICES = 0.5, 0.08  # of the lowest level and of the highest
# A level with tokens to spare still pays this much, or it would keep those that buy nothing.
_LOWEST_PRICE_UNDER_A_BUDGET = 0.08
_DAMPING = 3.0


class EffortLevels(SteeringGuard, TokenPrice):
    """Samples every problem at every level, and steers each level's price of tokens to keep that level's promise.

    Args:
        levels: From the least effort to the most. Each has a name and one of max_loss, the accuracy that it may give
            up; length_ratio, its mean length over the original model's; and mean_tokens. It may have its own marker.
        marker: The text that is added to the last user message. {level} stands for the level's name. At the
            default, a model whose own template tells the levels apart by reasoning_effort gets none.
        cold_start_steps: For this many of the run's first steps, each level imitates the original model's responses
            of the matching length.
        cold_start_rate: The learning rate in those steps, as a multiple of model.optimizer.lr.
    """

    suits_episodes = False

    def __init__(
        self,
        levels: list[dict[str, str | float]] = _LEVELS,
        marker: str = _MARKER,
        cold_start_steps: int = 40,
        cold_start_rate: float = 5.0,
    ) -> None:
        super().__init__()
        require(cold_start_steps >= 0, "EffortLevels: cold_start_steps must be 0 or more")
        require(0 < cold_start_rate < math.inf, "EffortLevels: cold_start_rate must be above 0")
        self.levels = effort.levels_from(levels, marker)
        self.epsilon = effort.default_level(self.levels).max_loss or 0.0
        self._cold_start = ColdStart(cold_start_steps, levels=len(self.levels), rate=cold_start_rate)
        self._steering: dict[str, Steering] = {}  # by level
        self._pairing = Pairing()
        self.prices.claim(self, self._prices)

    def regimen(self, prompts: PromptFormat, source: ModelSource) -> Regimen:
        is_native, names = self._is_native(prompts, source.tokenizer), {level.name for level in self.levels}
        arguments = prompts.chat_template_kwargs
        template = effort.chat_template(prompts.template(source.tokenizer), self.levels, arguments, is_native)
        if source.config.model_type == _UNTEMPLATED_IN_VLLM and not (is_native and names <= _ITS_LEVELS):
            warn(
                "vLLM builds this model's prompts without its chat template, so it will not serve these levels. It "
                "serves low, medium and high, if they have no markers of their own and data.adapt_prompts is true"
            )
        with_levels = replace(prompts, chat_template_kwargs={**arguments, "chat_template": template})
        return EveryLevel([self._cold_start], levels=self.levels, prompts=with_levels, tokenizer=source.tokenizer)

    def _is_native(self, prompts: PromptFormat, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Whether the model's own reasoning_effort can carry the levels. A marker or an effort that is given wins."""
        if not prompts.adapts or effort.VARIABLE in prompts.chat_template_kwargs:
            return False
        if any(
            each.name not in effort.API_NAMES or each.marker != _MARKER.format(level=each.name) for each in self.levels
        ):
            return False
        template = prompts.conventions(tokenizer).template
        rendered = {each.name: template.prompt(**{effort.VARIABLE: each.name}).lower() for each in self.levels}
        # Some templates put another effort, such as their highest, in place of one that they do not know.
        return len(set(rendered.values())) == len(rendered) and all(name in text for name, text in rendered.items())

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        self._job = job = job_of(trainer)
        self._pairing.set_up(job, trainer.datamodule)
        self._module, problem = pl_module, trainer.datamodule.train_dataloader().batch(0)[0]
        longest = trainer.datamodule.longest_prompt + job.regimen.added_tokens(problem)
        require(
            longest + job.settings.model.served_decoding.max_tokens <= (job.source.context_length or math.inf),
            "with a level's marker, the longest prompt and model.sampling.max_tokens exceed the model's context",
        )
        if job.warm_start and self._cold_start.steps:
            warn("the cold start imitates the original model, which undoes a warm start. Set cold_start_steps to 0")

    def rewards(self, batch: Rollouts) -> Tensor:
        for level in self.levels:
            members = _members(batch, level)
            batch.metrics[f"effort/{level.name}/accuracy"] = batch.correct[members].double().mean().item()
            batch.metrics[f"effort/{level.name}/length"] = batch.lengths[members].double().mean().item()
        is_cold_start = not self._job.regimen.phase_at(self._module.global_step + 1)[0].is_rewarded
        batch.metrics["effort/cold_start"] = int(is_cold_start)
        if not is_cold_start:
            return super().rewards(batch)
        batch.rehearsed = sorted_by_length(batch.reference, [level.name for level in self.levels])
        return torch.zeros_like(batch.lengths)

    def step_words(self, metrics: Mapping[str, float], measure: Measure) -> list[str]:
        places = {level.name: f"effort/{level.name}" for level in self.levels} | {"ref": "reference"}
        return ["cold start"] * int(metrics["effort/cold_start"]) + [
            f"{name} {metrics[f'{at}/accuracy']:4.0%} in {metrics[f'{at}/length']:.1f}"
            for name, at in places.items()
            if f"{at}/length" in metrics
        ]

    def charts(self, measure: Measure) -> Page:
        own = {
            f"{measure.capitalize()} of each level": ["effort/.*/accuracy"],
            "Length of each level": ["effort/.*/length"],
            "Price of each level": ["effort/.*/price"],
        }
        return super().charts(measure) | {"CRT: levels of effort": own}

    def own_promises(
        self, before: Scores, scores_under: Callable[[Condition], Scores], measure: Measure
    ) -> dict[str, Promise]:
        def promise(level: effort.Level) -> Promise:
            after = scores_under(Condition(effort=level.name))
            claim = allowing_for_the_cap(lambda original: judge_level(level, [original], [after]), before)
            evidence = level_evidence(claim, measure)
            words = (
                f"to {level.promise_in(measure)}: {verdict_in_words(claim)}.\n    {evidence[0].upper()}{evidence[1:]}."
            )
            return Promise(after, claim, words)

        return {level.name: promise(level) for level in self.levels}

    def state_dict(self) -> dict[str, Any]:
        steering = {name: asdict(each) for name, each in self._steering.items()}
        return super().state_dict() | {"steering": steering} | self._pairing.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._steering = {name: Steering.restored(saved) for name, saved in state_dict["steering"].items()}
        self._pairing.load_state_dict(state_dict)

    def _prices(self, batch: Rollouts) -> Tensor:
        policy, gains = batch.unseen, self._pairing.gains(batch)
        lengths, original = policy.lengths.double().mean(1), policy.reference.lengths.double().mean(1)
        prices, (first, last) = torch.empty(len(batch.problems), dtype=torch.float64), _FIRST_PRICES
        for place, level in enumerate(self.levels):
            members = _members(policy, level)
            ratio = (lengths[members].mean() / original[members].mean()).item()
            start = first * (last / first) ** (place / (len(self.levels) - 1))
            bounds, surpluses, direction = Steering.bounds, gains[members] + (level.max_loss or 0), 1
            if level.max_loss is None:
                usual = original[members].mean().item()
                # A tight budget may have to give some problems up, so its price may go above a right answer's worth.
                bounds = _LOWEST_PRICE_UNDER_A_BUDGET, max(usual / level.allowed_length(usual), 1.0)
                surpluses, direction = (level.allowed_length(original) - lengths)[members] / usual, -1
            steering = self._steering.get(level.name) or Steering.starting(start, ratio, bounds)
            # Where neither model is right, there is no evidence of what tokens buy, and they are free.
            if is_measured := has_evidence(policy, members):
                steering = steering.updated(surpluses, ratio, self._pairing.caution(batch), direction)
            self._steering[level.name] = steering
            prices[_members(batch, level)] = price = steering.price(_DAMPING) if is_measured else 0.0
            batch.metrics[f"effort/{level.name}/price"] = price
        return prices


@dataclass(frozen=True, kw_only=True)
class ColdStart(Phase):
    """Each of the `levels` draws one response, which earns no reward. `rate` is a multiple of the usual one."""

    levels: int
    rate: float
    title, is_rewarded = "the cold start", False

    def group_sizes(self, settings: ModelSettings) -> tuple[int, int]:
        return 1, max(settings.group_size, self.levels)

    def learning_rate(self, settings: ModelSettings, step: int, last_step: float) -> float:
        return learning_rate(replace(settings.optimizer, schedule="constant"), step, math.inf) * self.rate


@dataclass(frozen=True, kw_only=True)
class EveryLevel(Regimen):
    """Asks each problem at every level, with `prompts` whose template reads the level."""

    levels: Sequence[effort.Level]
    prompts: PromptFormat
    tokenizer: PreTrainedTokenizerBase
    shows_level: bool = True

    @property
    def conditions(self) -> Sequence[Condition]:
        return [Condition(effort=level.name) for level in self.levels]

    @property
    def default(self) -> Condition:
        return Condition(effort=effort.default_level(self.levels).name)

    @property
    def additions(self) -> Additions:
        template = self.prompts.chat_template_kwargs["chat_template"]
        return Additions(template, {effort.LEVELS_FILE: effort.as_file(self.levels)})

    def under(self, condition: Condition, problems: Sequence[Problem]) -> list[Problem]:
        if self.shows_level:
            return self.prompts.under(condition, problems, self.tokenizer)
        return [replace(problem, condition=condition) for problem in problems]

    def added_tokens(self, problem: Problem) -> int:
        forms = [
            self.prompts.under(condition, [problem], self.tokenizer)[0].prompt_ids for condition in self.conditions
        ]
        require(len(set(map(tuple, forms))) == len(forms), "EffortLevels: two levels' markers come to the same tokens")
        return max(map(len, forms)) - len(problem.prompt_ids)

    def for_trial(self) -> Regimen:
        """The model cannot read a level yet, so it gets the plain prompt under each level's name."""
        return replace(self, opening=(), shows_level=False)


def _members(batch: Rollouts, level: effort.Level) -> Tensor:
    return torch.tensor([problem.condition.effort == level.name for problem in batch.problems])


def sorted_by_length(reference: Rollouts, names: Sequence[str]) -> Rollouts:
    """One of the reference's responses for each problem and level: the shortest for the first, up to the longest.

    One that was cut off would teach the model not to end, so it is used only where all were, and with no weight.
    """

    def lesson(problem: Problem, group: list[Response]) -> Response:
        ranked = sorted([each for each in group if not each.truncated] or group, key=lambda each: len(each.token_ids))
        return ranked[round(names.index(problem.condition.effort) * (len(ranked) - 1) / (len(names) - 1))]

    lessons = Rollouts(reference.problems, [[each] for each in map(lesson, reference.problems, reference.responses)])
    lessons.advantages = (~lessons.truncated).float()
    return lessons
