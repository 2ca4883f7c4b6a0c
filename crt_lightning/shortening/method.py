"""Chooses between crt_exits, crt_steady and one after the other, from the model, the rows and the time."""

import math
from dataclasses import dataclass, replace
from typing import Any

from crt_lightning.callbacks import EarlyExits, TokenPrice
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.exits.cues import tags_of, why_unsuited
from crt_lightning.exits.phase import READING_STEPS
from crt_lightning.exits.reading import why_too_few_end
from crt_lightning.settings.fields import AUTO, updated
from crt_lightning.settings.run import RunSettings
from crt_lightning.settings.update import USUAL_RANK, LoraSettings
from crt_lightning.shortening.budget import COST_OF_TRAINING
from crt_lightning.shortening.findings import Survey
from crt_lightning.shortening.request import Request
from crt_lightning.training.planner import FULL_RUN, Circumstances, most_responses

_LEAST_THINKING = 0.3  # of a response's tokens
# Shares of a full run of GRPO. A short one has so noisy a guard that it gives back what exits have saved.
_NEARLY_FULL, _WORTH_FOLLOWING = 0.9, 0.4
# In responses that are only sampled: reading a thought's exits, training on it once, and replaying it once.
_COST_OF_READING, _COST_OF_A_PASS, _COST_OF_A_REPLAY = 0.8, 1.3, 0.6
# Adapters on these blocks alone leave this share of the cost of the last two.
_TOP_BLOCKS, _SHARE_AT_THE_TOP = 4, 0.25
_SECONDS_OF_A_READING_STEP = 600


@dataclass(frozen=True)
class ExitsSize:
    """The first is `data.batch_size`, the last is `model.lora.top_blocks`, and the others are for `EarlyExits`."""

    batch_size: int
    batches: int
    learning_steps: int
    passes: float
    reading_steps: int = READING_STEPS
    top_blocks: int | None = None

    @property
    def thoughts(self) -> int:
        """To train on. The guard has as many."""
        return self.batch_size * self.batches

    @property
    def steps(self) -> int:
        return self.reading_steps + self.learning_steps

    def seconds(self, survey: Survey, devices: int) -> float:
        """However few its responses, a batch lasts as long as the longest."""

        def sampling(responses: int, steps: int) -> float:
            return max(responses * survey.seconds_a_response / devices, steps * survey.seconds_a_batch)

        learning = self.passes * _COST_OF_A_PASS + self.learning_steps * _COST_OF_A_REPLAY
        passes = 2 * _COST_OF_READING + learning * (_SHARE_AT_THE_TOP if self.top_blocks else 1)
        drawing = sampling(2 * self.thoughts, self.reading_steps)
        drawing += sampling(self.learning_steps * self.batch_size, self.learning_steps)
        return drawing + passes * self.thoughts * survey.seconds_a_response / devices

    def with_batches_of(self, batch_size: int, survey: Survey, devices: int) -> "ExitsSize":
        """A killed run loses the step that it was in, so a slow sampler reads the batches in more steps."""
        batches = math.ceil(self.thoughts / batch_size)
        seconds = 2 * batches * batch_size * survey.seconds_a_response / devices
        steps = max(math.ceil(seconds / _SECONDS_OF_A_READING_STEP), READING_STEPS)
        return replace(self, batch_size=batch_size, batches=batches, reading_steps=min(steps, batches))


# The first is the method's default. A smaller run gives up passes and steps before it gives up many thoughts.
_SIZES = [
    ExitsSize(32, 8, 6, 8.0),
    ExitsSize(24, 8, 6, 8.0),
    ExitsSize(20, 8, 6, 6.0),
    ExitsSize(16, 8, 6, 5.0),
    ExitsSize(16, 6, 6, 4.0),
    ExitsSize(16, 4, 5, 4.0),
    ExitsSize(8, 6, 5, 4.0),
    ExitsSize(8, 4, 5, 4.0),
]


@dataclass(frozen=True)
class Method:
    """`name` and `reason` are for the user. `exits` is None where they have no part, and GRPO may follow them."""

    name: str
    reason: str
    exits: ExitsSize | None = None
    has_grpo: bool = True

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Method":
        return replace(cls(**stored), exits=stored["exits"] and ExitsSize(**stored["exits"]))

    def applied_to(self, settings: RunSettings) -> RunSettings:
        """An `EarlyExits` that the user gave stays."""
        if not (size := self.exits):
            return settings
        arguments = size.batches, size.reading_steps, size.learning_steps, size.passes
        method = [
            EarlyExits(each.price, *arguments) if type(each) is TokenPrice else each
            for each in settings.trainer.callbacks
        ]
        adapters = {"model": {"lora": {"rank": USUAL_RANK, "top_blocks": size.top_blocks}}} if size.top_blocks else {}
        return updated(settings, {"trainer": {"callbacks": method}} | adapters)


def method_for(request: Request, settings: RunSettings, survey: Survey, case: Circumstances, seconds: float) -> Method:
    """`seconds` are left for training."""
    if not request.leaves_method_open:
        return _as_given(settings)
    devices, model, tokenizer = max(case.gpus, 1), settings.model, request.source.tokenizer
    tags = tags_of(model.grader, PromptFormat.of(settings.production).conventions(tokenizer).reasoning_tags)
    if request.tools:
        return Method("crt_steady", "it can put a price on an episode's calls and input, as well as on its output")
    if survey.thinking < _LEAST_THINKING * survey.length:
        return Method(
            "crt_steady", f"{survey.thinking / survey.length:.0%} of a response is thought, too little for exits"
        )
    if reason := why_unsuited(model, tokenizer, tags) or why_too_few_end(survey.cut_off):
        return Method("crt_steady", reason)
    if not settings.data.guard_fraction:
        return Method("crt_steady", "exits need rows for the guard, and data.guard_fraction keeps none")

    def affordable(time: float) -> float:
        """The responses that GRPO could train on."""
        return min(time * devices / (COST_OF_TRAINING * survey.seconds_a_response), most_responses(case.rows // 2))

    if affordable(seconds) >= _NEARLY_FULL * FULL_RUN:
        return Method(
            "crt_steady", "there are rows and time for a full run of it, and it can cut anywhere in a response"
        )
    fitting = [each for each in _SIZES if each.thoughts <= case.rows // 2] or _SIZES[-1:]
    if case.needs_adapters and model.lora == LoraSettings():  # cheaper passes come before fewer thoughts
        fitting = [fitting[0], *(replace(each, top_blocks=_TOP_BLOCKS) for each in fitting)]
    given = settings.data.batch_size
    fitting = [each.with_batches_of(each.batch_size if given == AUTO else given, survey, devices) for each in fitting]
    size = next((each for each in fitting if each.seconds(survey, devices) <= seconds), fitting[-1])
    if size.top_blocks or affordable(seconds - size.seconds(survey, devices)) < _WORTH_FOLLOWING * FULL_RUN:
        reason = (
            "it learns from a few hundred responses, and the rows and the time allow GRPO only "
            f"{affordable(seconds):,.0f}"
        )
        return Method("crt_exits", reason, size, has_grpo=False)
    reason = "rows or time are short for GRPO alone. Exits learn where to stop, and GRPO then cuts what stopping cannot"
    return Method("crt_exits and then crt_steady", reason, size)


def _as_given(settings: RunSettings) -> Method:
    name = ", ".join(type(each).__name__ for each in settings.trainer.callbacks)
    reason = "you have named it, or given settings for it"
    if not (given := next((each for each in settings.trainer.callbacks if isinstance(each, EarlyExits)), None)):
        return Method(name, reason)
    batch_size = _SIZES[0].batch_size if settings.data.batch_size == AUTO else settings.data.batch_size
    size = ExitsSize(batch_size, given.batches, given.learning_steps, given.passes, given.reading_steps)
    return Method(name, reason, size, has_grpo=settings.trainer.max_steps not in (AUTO, size.steps))
