"""The typed batch that the module and the callbacks exchange."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crt_lightning.base.errors import CRTError
from crt_lightning.core.problem import Problem
from crt_lightning.core.transcript import Transcript
from crt_lightning.core.usage import Usage
from crt_lightning.grading import Verdict

# Whose responses a step may draw. The names of each one's metrics begin with it.
ROLES = ("policy", "reference", "served_policy", "served_reference", "guard_policy", "guard_reference")
# One optimiser step's part of the loss. It gives each piece to its first argument, which is `backward`, and returns
# its metrics. The second is a title for the status line.
Update = Callable[[Callable[[Tensor], None], str], dict[str, float]]


@dataclass(frozen=True)
class Played:
    """An episode as the model met it. `token_ids` begin with its prompt, and `is_sampled` marks the model's own."""

    transcript: Transcript
    token_ids: np.ndarray
    is_sampled: np.ndarray

    @classmethod
    def from_stored(cls, transcript: dict[str, Any], token_ids: Tensor, is_sampled: Tensor) -> "Played":
        return cls(Transcript.from_stored(transcript), token_ids.numpy(), is_sampled.numpy())

    def to_stored(self) -> tuple[dict[str, Any], Tensor, Tensor]:
        return self.transcript.to_stored(), torch.tensor(self.token_ids), torch.tensor(self.is_sampled)


@dataclass(frozen=True)
class Response:
    """One graded response. `token_ids` include the end token; `log_probs` are the sampler's, one for each.

    Of an `episode` they are the model's own in all its turns, and `text` is its answer.
    """

    token_ids: Tensor
    log_probs: Tensor
    text: str
    truncated: bool
    verdict: Verdict
    episode: Played | None = None

    @property
    def transcript(self) -> Transcript | None:
        return self.episode.transcript if self.episode else None


@dataclass
class Rollouts:
    """A group of responses to each problem. Its tensors are on the CPU and have the shape [problems, samples].

    Whatever a callback puts in `metrics` is logged with the step. It may also set `rehearsed` to another model's
    rollouts on the same problems. The update then imitates each of those, with its `advantages` as the weight.
    A method with a loss of its own sets `updates`, which then take the place of GRPO's.
    """

    problems: list[Problem]
    responses: list[list[Response]]
    rewards: Tensor | None = None
    advantages: Tensor | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    _draw_reference: Callable[[], "Rollouts"] | None = field(default=None, repr=False)
    _draw_served: Callable[[], "Rollouts"] | None = field(default=None, repr=False)
    _draw_unseen: Callable[[], "Rollouts"] | None = field(default=None, repr=False, kw_only=True)
    rehearsed: "Rollouts | None" = field(default=None, repr=False)
    updates: Sequence[Update] | None = field(default=None, repr=False, kw_only=True)
    policy_step: int | None = None  # of a training batch: the step whose result drew it
    is_rewarded: bool = True  # false in a step that only imitates, or in which nothing could be graded

    @cached_property
    def reference(self) -> "Rollouts":
        """The frozen reference's responses to the same problems. They are sampled only if this is read."""
        if self._draw_reference is None:
            raise CRTError("only a training step's own rollouts have a reference")
        return self._draw_reference()

    @property
    def served(self) -> "Rollouts":
        """The policy's responses at the decoding of `model.serving`, with a `reference` at that decoding too.

        They are these very rollouts unless that decoding differs from training's, or `model.budget` cuts those off.
        """
        return self._drawn_as_served if self._draw_served else self

    @cached_property
    def _drawn_as_served(self) -> "Rollouts":
        assert self._draw_served
        return self._draw_served()

    @property
    def unseen(self) -> "Rollouts":
        """As `served`, but on the step's share of the guard's rows, which are never trained on.

        A run that keeps none meets each problem once, so these are then the step's own problems.
        """
        return self._drawn_unseen if self._draw_unseen else self.served

    @property
    def has_guard_rows(self) -> bool:
        return self._draw_unseen is not None

    @cached_property
    def _drawn_unseen(self) -> "Rollouts":
        assert self._draw_unseen
        return self._draw_unseen()

    @cached_property
    def lengths(self) -> Tensor:
        """Generated tokens, the end token included, as floats."""
        return self._table(lambda response: len(response.token_ids)).float()

    @cached_property
    def usage(self) -> Usage:
        """What each response used, for a `Cost` to price."""
        counts = [
            [
                (*vars(each.transcript.usage).values(),) if each.transcript else (len(each.token_ids), prompt, 0)
                for each in group
            ]
            for prompt, group in zip((len(each.prompt_ids) for each in self.problems), self.responses, strict=True)
        ]
        return Usage(*torch.tensor(counts).float().unbind(2))

    @cached_property
    def correct(self) -> Tensor:
        return self._table(lambda response: response.verdict is Verdict.CORRECT)

    @cached_property
    def answered(self) -> Tensor:
        """Whether the grader found an answer to judge."""
        return self._table(lambda response: response.verdict is not Verdict.NO_ANSWER)

    @cached_property
    def truncated(self) -> Tensor:
        """Whether the cap cut the response off."""
        return self._table(lambda response: response.truncated)

    def with_errors_accepted(self) -> "Rollouts":
        """For the original model's responses. A judge fails most often on long ones, which would lower the floor."""
        return self._accepting(lambda each: each.verdict is Verdict.ERROR)

    def with_troubles_accepted(self) -> "Rollouts":
        """Likewise, where a tool was out of reach, since it may be back when the trained model is scored."""
        return self._accepting(lambda each: bool(each.transcript and each.transcript.is_troubled))

    def _accepting(self, is_excused: Callable[[Response], bool]) -> "Rollouts":
        def accepted(each: Response) -> Response:
            return replace(each, verdict=Verdict.CORRECT) if is_excused(each) else each

        return replace(self, responses=[[*map(accepted, group)] for group in self.responses])

    def _table(self, read: Callable[[Response], int]) -> Tensor:
        return torch.tensor([[read(response) for response in group] for group in self.responses])


def sampled(metrics: Mapping[str, float], unit: str) -> float:
    """The "tokens" or the "responses" that a step drew for any purpose, votes and forced answers included."""
    return sum(metrics.get(f"{role}/{unit}", 0) for role in (*ROLES, "standard", "exits"))
