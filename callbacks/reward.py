"""What every method is made of: the callback that sets rewards, and the ways in which others work with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning.base.arguments import Remembered
from crt_lightning.base.errors import require
from crt_lightning.collect.regimen import Regimen
from crt_lightning.core.condition import Condition
from crt_lightning.core.measure import Measure
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.grpo import group_advantages
from crt_lightning.models.source import ModelSource
from crt_lightning.results.statistics import Scores
from crt_lightning.rollouts import Rollouts

_Kind = TypeVar("_Kind")
_EVERY_PROBLEM = slice(None)
Page = dict[str, dict[str, list[str]]]  # by section and by chart, patterns for the names of metrics


@dataclass(frozen=True)
class Promise:
    """`claim` is what `compare.promise` made of `after`, the held-out scores. `words` say that in a few lines."""

    after: Scores
    claim: dict[str, Any]
    words: str


class RewardCallback(Remembered, Callback, ABC):
    """A training method. Define `rewards`; GRPO then moves the policy towards each group's better responses."""

    suits_episodes: ClassVar[bool] = True

    @property
    def own_steps(self) -> int | None:
        """For a method that learns from stored responses: the run's length if that is auto. It gets guard rows too."""
        return None

    @property
    def own_batches(self) -> int | None:
        """Of training problems, in all of its `own_steps`. None if it cannot tell."""
        return None

    @abstractmethod
    def rewards(self, batch: Rollouts) -> Tensor:
        """One reward for each response, [problems, samples]."""

    def advantages(self, rewards: Tensor, batch: Rollouts) -> Tensor:
        """The weight of each response's tokens in the update. Override it to replace GRPO's."""
        return group_advantages(rewards)

    def regimen(self, prompts: PromptFormat, source: ModelSource) -> Regimen:
        """Override it to ask each problem in several ways, or to give some steps another purpose."""
        return Regimen()

    def step_words(self, metrics: Mapping[str, float], measure: Measure) -> list[str]:
        """The method's part of the terminal's line for a step."""

        def with_reference(name: str, form: str) -> str:
            reference = f" (ref {metrics[f'reference/{name}']:{form}})" if f"reference/{name}" in metrics else ""
            return f"{metrics[f'policy/{name}']:{form}}{reference}"

        words = [f"{measure} {with_reference('accuracy', '6.1%')}", f"length {with_reference('length', '5.1f')}"]
        return words + ([f"calls {with_reference('calls', '4.1f')}"] if "policy/calls" in metrics else [])

    def charts(self, measure: Measure) -> Page:
        """The method's page in TensorBoard. A chart is left out if the run logs none of its metrics."""
        return {
            "CRT: policy against reference": {
                measure.capitalize(): ["policy/accuracy", "reference/accuracy"],
                f"{measure.capitalize()} as served": ["served_policy/accuracy", "served_reference/accuracy"],
                f"{measure.capitalize()} on the guard's rows": ["guard_policy/accuracy", "guard_reference/accuracy"],
                "Length in tokens": ["policy/length", "reference/length"],
                "Share cut off at the cap": ["policy/truncated", "reference/truncated"],
                "Tool calls in an episode": ["policy/calls", "reference/calls", "policy/failed_calls"],
                "Input tokens over all turns": ["policy/input_tokens", "reference/input_tokens"],
            }
        }

    def concerns(self, batches: Sequence[Rollouts]) -> list[str]:
        """Any that `check` should raise for this method, having seen these steps of GRPO."""
        return []

    def own_promises(
        self, before: Scores, scores_under: Callable[[Condition], Scores], measure: Measure
    ) -> dict[str, "Promise"]:
        """For a method that makes several, by name. They take the place of the run's one promise in its summary."""
        return {}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Rollouts, batch_idx: int
    ) -> None:
        batch.rewards = self._checked("rewards", self.rewards(batch), batch)
        batch.advantages = self._checked("advantages", self.advantages(batch.rewards, batch), batch)

    def _checked(self, method: str, values: Tensor, batch: Rollouts) -> Tensor:
        name, shape = f"{type(self).__name__}.{method}", batch.lengths.shape
        require(
            isinstance(values, Tensor) and values.shape == shape,
            f"{name} must return a tensor of shape {list(shape)}, one value for each response",
        )
        require(values.isfinite().all(), f"{name} returned a value that is not finite")
        return values.detach().cpu()


class Guard:
    """Marks a callback that holds accuracy to the reference's, less `epsilon`.

    One that `uses_guard_rows` measures on `batch.unseen`. `usual_settings` are the values that it wants for auto.
    """

    epsilon: float
    uses_guard_rows: ClassVar[bool] = False
    usual_settings: ClassVar[dict[str, Any]] = {}


class Slot(Generic[_Kind]):
    """A part of a method that one other callback may replace. `value` is the part that is in use."""

    def __init__(self, name: str, default: _Kind) -> None:
        self.name, self.value = name, default
        self.claimant: Callback | None = None

    def claim(self, claimant: Callback, value: _Kind) -> None:
        """Call it in `setup`. A second claimant is refused, since it would switch the first off in silence."""
        require(
            self.claimant is None or self.claimant is claimant,
            f"trainer.callbacks: {type(self.claimant).__name__} and {type(claimant).__name__} each replace the "
            f"controller's {self.name}; keep one",
        )
        self.claimant, self.value = claimant, value


def attached(trainer: Any, kind: type[_Kind]) -> list[_Kind]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def reward_callback(trainer: Any) -> RewardCallback:
    return next(each for each in trainer.callbacks if isinstance(each, RewardCallback))


def needed_by(dependant: Callback, trainer: Trainer, kind: type[_Kind]) -> _Kind:
    found = attached(trainer, kind)
    require(found, f"trainer.callbacks: {type(dependant).__name__} needs a {kind.__name__} beside it")
    return found[0]


def has_evidence(batch: Rollouts, problems: Tensor | slice = _EVERY_PROBLEM) -> bool:
    """Where neither model is ever right, equal accuracy shows nothing, and must not free the length reward."""
    return bool(batch.correct[problems].any() or batch.reference.correct[problems].any())
