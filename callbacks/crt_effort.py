"""`methods/crt_effort`: one model with several levels of effort, each with a promise and a steered price of its own.

docs/crt-effort.md gives the reasons.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from crt_lightning.base.console import warn
from crt_lightning.base.errors import require
from crt_lightning.callbacks.crt_steady import Steering, TokenPrice
from crt_lightning.callbacks.reward import Guard, has_evidence
from crt_lightning.collect.collector import Variants
from crt_lightning.core import effort
from crt_lightning.core.problem import Problem
from crt_lightning.data import ProblemDataModule
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.module import GRPOModule
from crt_lightning.rollouts import Response, Rollouts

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


class EffortLevels(Guard, TokenPrice):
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
        self._cold_start = cold_start_steps, cold_start_rate
        self._steering: dict[str, Steering] = {}  # by level
        self.prices.claim(self, self._prices)

    def attach(self, module: GRPOModule, data: ProblemDataModule) -> None:
        """The Trainer calls it, also where no method takes part, as in `validate`."""
        prompts, tokenizer = data.prompts, module.source.tokenizer
        is_native, names = self._is_native(prompts, tokenizer), [level.name for level in self.levels]
        arguments = prompts.chat_template_kwargs
        template = effort.chat_template(prompts.template(tokenizer), self.levels, arguments, is_native)
        if module.source.config.model_type == _UNTEMPLATED_IN_VLLM and not (is_native and set(names) <= _ITS_LEVELS):
            warn(
                "vLLM builds this model's prompts without its chat template, so it will not serve these levels. It "
                "serves low, medium and high, if they have no markers of their own and data.adapt_prompts is true"
            )
        module.source.export_with(template, {effort.LEVELS_FILE: effort.as_file(self.levels)})

        def render(problems: Sequence[Problem], name: str) -> list[Problem]:
            arguments = {"chat_template": template, effort.VARIABLE: name}
            return [replace(each, variant=name) for each in prompts.rendered_with(arguments, problems, tokenizer)]

        module.variants = Variants(names, effort.default_level(self.levels).name, render, *self._cold_start)
        self._module, self._render = module, render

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

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        data, steps = trainer.datamodule, self._cold_start[0]
        plain = data.train_dataloader().sample()[:1]
        prompts = {tuple(self._render(plain, level.name)[0].prompt_ids) for level in self.levels}
        require(len(prompts) == len(self.levels), "EffortLevels: two levels' markers come to the same tokens")
        longest = data.longest_prompt + max(map(len, prompts)) - len(plain[0].prompt_ids)
        require(
            longest + pl_module.sampling.max_tokens <= (pl_module.source.context_length or math.inf),
            "with a level's marker, the longest prompt and model.sampling.max_tokens exceed the model's context",
        )
        data.longest_prompt = longest
        if pl_module.warm_start and steps:
            warn("the cold start imitates the original model, which undoes a warm start. Set cold_start_steps to 0")

    def rewards(self, batch: Rollouts) -> Tensor:
        for level in self.levels:
            members = _members(batch, level)
            batch.metrics[f"effort/{level.name}/accuracy"] = batch.correct[members].double().mean().item()
            batch.metrics[f"effort/{level.name}/length"] = batch.lengths[members].double().mean().item()
        batch.metrics["effort/cold_start"] = int(self._module.is_in_cold_start)
        if not self._module.is_in_cold_start:
            return super().rewards(batch)
        batch.rehearsed = sorted_by_length(batch.reference, [level.name for level in self.levels])
        return torch.zeros_like(batch.lengths)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steering": {name: asdict(each) for name, each in self._steering.items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._steering = {name: Steering.restored(saved) for name, saved in state_dict["steering"].items()}

    def _prices(self, batch: Rollouts) -> Tensor:
        policy, reference = batch.served, batch.served.reference
        gains = policy.correct.double().mean(1) - reference.correct.double().mean(1)
        lengths, original = policy.lengths.double().mean(1), reference.lengths.double().mean(1)
        prices, (first, last) = torch.empty_like(gains), _FIRST_PRICES
        for place, level in enumerate(self.levels):
            members = _members(batch, level)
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
                steering = steering.updated(surpluses, ratio, direction)
            self._steering[level.name] = steering
            prices[members] = price = steering.price(_DAMPING) if is_measured else 0.0
            batch.metrics[f"effort/{level.name}/price"] = price
        return prices


def _members(batch: Rollouts, level: effort.Level) -> Tensor:
    return torch.tensor([problem.variant == level.name for problem in batch.problems])


def sorted_by_length(reference: Rollouts, names: Sequence[str]) -> Rollouts:
    """One of the reference's responses for each problem and level: the shortest for the first, up to the longest.

    One that was cut off would teach the model not to end, so it is used only where all were, and with no weight.
    """

    def lesson(problem: Problem, group: list[Response]) -> Response:
        ranked = sorted([each for each in group if not each.truncated] or group, key=lambda each: len(each.token_ids))
        return ranked[round(names.index(problem.variant) * (len(ranked) - 1) / (len(names) - 1))]

    lessons = Rollouts(reference.problems, [[each] for each in map(lesson, reference.problems, reference.responses)])
    lessons.advantages = (~lessons.truncated).float()
    return lessons
