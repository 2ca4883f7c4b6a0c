"""`methods/crt_steady`: tokens have a price, and a guard steers that price to hold the original model's accuracy.

steering.py has the controller's arithmetic, and docs/methods.md gives the reasons.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from statistics import NormalDist
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from crt_lightning.base.console import warn
from crt_lightning.base.errors import require
from crt_lightning.callbacks.crt_plus import Evidence
from crt_lightning.callbacks.reward import Page, RewardCallback, Slot, has_evidence, needed_by
from crt_lightning.callbacks.steering import Pairing, Steering, SteeringGuard, deviation
from crt_lightning.core.measure import Measure
from crt_lightning.core.problem import Problem
from crt_lightning.core.usage import Cost, Usage
from crt_lightning.data.labels import MOST_VALUES, labels_of
from crt_lightning.data.readers.columns import NO_VALUE
from crt_lightning.grpo import centred
from crt_lightning.rollouts import Rollouts
from crt_lightning.run.job import job_of

_LOGGED_GAP_DECAY = 0.9  # the weight that the logged gap keeps from one step to the next
_Z = NormalDist().inv_cdf(0.975)

Rewards = Callable[[Rollouts], Tensor]


class TokenPrice(RewardCallback):
    """1 for a correct response, less a price for its tokens. With no AccuracyGuard beside it, the price is fixed.

    Advantages are centred in each group but not scaled, so that a token costs the same on every problem.
    An episode with tools pays its whole bill, at the prices of `model.episodes`.

    Args:
        price: The cost, in right answers, of a response of the first step's mean length. A guard starts from it, and
            takes that length from the reference.
    """

    def __init__(self, price: float = 0.2) -> None:
        require(0 < price < math.inf, "TokenPrice: price must be above 0")
        self.price = price
        self._first_cost: float | None = None
        self._bill = Cost()
        # What a response costs. The price is for one of the first step's mean cost.
        self.cost: Slot[Callable[[Usage], Tensor]] = Slot("cost", lambda usage: self._bill(usage))
        # Gives each problem's price.
        self.prices: Slot[Callable[[Rollouts], Tensor]] = Slot(
            "prices", lambda batch: torch.full((len(batch.problems),), price, dtype=torch.float64)
        )
        # Is given the step's reward function, and gives the responses that the policy is to imitate, if any.
        self.rehearsed: Slot[Callable[[Rollouts, Rewards], Rollouts | None]] = Slot("rehearsed", lambda *_: None)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        model = job_of(trainer).settings.model
        self._bill = model.episodes.cost if model.has_tools else Cost()

    def cost_ratio(self, policy: Rollouts, problems: Tensor | slice = slice(None)) -> float:
        """Of the policy's mean cost to the reference's."""
        own, theirs = (self.cost.value(each.usage)[problems].double().mean() for each in (policy, policy.reference))
        return (own / theirs).item()

    def rewards(self, batch: Rollouts) -> Tensor:
        if self._first_cost is None:
            # After a warm start the policy is short already, and the guard's bounds are meant for the original.
            measured = batch.served.reference if self.prices.claimant else batch
            self._first_cost = self.cost.value(measured.usage).double().mean().item()
        prices = self.prices.value(batch)
        of_a_unit = prices[:, None] / self._first_cost

        def rewards_of(rollouts: Rollouts) -> Tensor:
            return rollouts.correct.double() - of_a_unit * self.cost.value(rollouts.usage)

        batch.metrics["steady/price"] = prices.mean().item()
        batch.rehearsed = self.rehearsed.value(batch, rewards_of)
        return rewards_of(batch)

    def advantages(self, rewards: Tensor, batch: Rollouts) -> Tensor:
        return centred(rewards).float()

    def step_words(self, metrics: Mapping[str, float], measure: Measure) -> list[str]:
        words = [f"price {metrics['steady/price']:.3f}"] if "steady/price" in metrics else []
        if "steady/gap" in metrics:
            half_width = metrics["steady/gap_high"] - metrics["steady/gap"]
            words.append(f"gap {100 * metrics['steady/gap']:+z5.1f} ± {100 * half_width:.1f}")
        return [*words, *super().step_words(metrics, measure)]

    def charts(self, measure: Measure) -> Page:
        under = f"{measure.capitalize()} under its floor"
        own = {
            "Price of a mean response, in right answers": ["steady/price"],
            f"{under}, with a 95% interval": ["steady/gap", "steady/gap_low", "steady/gap_high"],
            "Price in each slice": ["steady/slices/.*/price"],
            f"{under} in each slice": ["steady/slices/.*/gap"],
        }
        return super().charts(measure) | {"CRT: steered price": own}

    def state_dict(self) -> dict[str, Any]:
        return {"first_length": self._first_cost}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_cost = state_dict["first_length"]


class AccuracyGuard(SteeringGuard, Callback):
    """Raises the price of tokens while accuracy is above the original model's, and lowers it while it is under.

    Args:
        epsilon: The accuracy that may be given up, as a fraction.
        guard_by: A column of the data, source or prompt_length. Each value then has its own promise and price.
        damping: How strongly the price resists a quick change in length. 0 turns that off.
    """

    def __init__(self, epsilon: float = 0.0, guard_by: str | None = None, damping: float = 3.0) -> None:
        require(0 <= epsilon <= 1, "AccuracyGuard: epsilon is a fraction, from 0 to 1")
        require(0 <= damping < math.inf, "AccuracyGuard: damping must be 0 or more")
        self.epsilon, self.guard_by, self.damping = epsilon, guard_by, damping
        self._steering: dict[str, Steering] = {}  # by slice
        self._logged: dict[str, Evidence] = {}  # by the beginning of its metrics' names
        self._pairing = Pairing()

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        self._reward = needed_by(self, trainer, TokenPrice)
        self._reward.prices.claim(self, self._prices)
        data, job = trainer.datamodule, job_of(trainer)
        self._pairing.set_up(job, data)
        if job.settings.data.budget_prompt:
            warn("data.budget_prompt goes to the reference too, so AccuracyGuard holds its accuracy under that prompt")
        if self.guard_by:
            # A mistaken column should stop the run now, and not at its summary.
            self._require_usable_column(training := data.train_dataloader().sample(), "training")
            self._require_usable_column(data.held_out, "held-out")
            if data.held_out and (unseen := set(self.slices_of(training)) - set(self.slices_of(data.held_out))):
                warn(
                    f"no held-out problem has {self.guard_by} {', '.join(map(repr, sorted(unseen)))}, so the run will "
                    "not be able to tell whether it kept its promise there"
                )

    @property
    def guarded_slices(self) -> list[str]:
        """Those that training has met so far."""
        return sorted(self._steering) if self.guard_by else []

    def slices_of(self, problems: Sequence[Problem]) -> list[str]:
        return [labels_of(problem).get(self.guard_by, NO_VALUE) if self.guard_by else "" for problem in problems]

    def move_price(self, name: str, log_change: float, length_ratio: float) -> float:
        """For a method that has found out by itself how far a slice's price can go. Steering goes on from there."""
        earlier = self._steering[name].price(0) if name in self._steering else self._reward.price
        self._steering[name] = Steering.starting(earlier * math.exp(log_change), length_ratio)
        return self._steering[name].price(0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steering": {name: asdict(steering) for name, steering in self._steering.items()},
            "logged": {name: asdict(evidence) for name, evidence in self._logged.items()},
        } | self._pairing.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steering = {name: Steering.restored(saved) for name, saved in state_dict["steering"].items()}
        self._logged = {name: Evidence(**saved) for name, saved in state_dict["logged"].items()}
        self._pairing.load_state_dict(state_dict)

    def _prices(self, batch: Rollouts) -> Tensor:
        policy, surpluses = batch.unseen, self._pairing.gains(batch) + self.epsilon
        measured, trained, prices = self.slices_of(policy.problems), self.slices_of(batch.problems), {}
        self._log_gap(batch, "steady", surpluses)
        for name in sorted({*measured, *trained}):
            members = torch.tensor([each == name for each in measured])
            prices[name] = self._price_after(name, batch, members, surpluses[members])
            if self.guard_by:
                batch.metrics[f"steady/slices/{name}/price"] = prices[name]
            if self.guard_by and members.any():
                self._log_gap(batch, f"steady/slices/{name}", surpluses[members])
        return torch.tensor([prices[name] for name in trained], dtype=torch.float64)

    def _price_after(self, name: str, batch: Rollouts, members: Tensor, surpluses: Tensor) -> float:
        """Tokens are free in a slice that the guard has yet to meet."""
        policy = batch.unseen
        if not members.any():
            return self._steering[name].price(self.damping) if name in self._steering else 0.0
        ratio = self._reward.cost_ratio(policy, members)
        earlier = self._steering.setdefault(name, Steering.starting(self._reward.price, ratio))
        # Where neither model is right, the tie is no evidence that accuracy holds, so they are free there too.
        if not has_evidence(policy, members):
            return 0.0
        self._steering[name] = earlier.updated(surpluses, ratio, self._pairing.caution(batch))
        return self._steering[name].price(self.damping)

    def _log_gap(self, batch: Rollouts, prefix: str, surpluses: Tensor) -> None:
        evidence = self._logged[prefix] = self._logged.get(prefix, Evidence()).updated(surpluses, _LOGGED_GAP_DECAY)
        error = deviation(evidence) * evidence.squared_weight**0.5 / evidence.weight
        batch.metrics |= gap_metrics(prefix, -evidence.mean, error)

    def _require_usable_column(self, problems: Sequence[Problem], kind: str) -> None:
        known = sorted({name for problem in problems for name in labels_of(problem)})
        require(
            not problems or self.guard_by in known,
            f"AccuracyGuard: the {kind} problems have no column {self.guard_by!r}. They have {', '.join(known)}",
        )
        require(
            len(set(self.slices_of(problems))) <= MOST_VALUES,
            f"AccuracyGuard: {self.guard_by} has over {MOST_VALUES} values, so none would come up enough to guard",
        )


def gap_metrics(prefix: str, gap: float, error: float) -> dict[str, float]:
    """Accuracy under its floor, with a 95% interval."""
    return {f"{prefix}/gap": gap, f"{prefix}/gap_low": gap - _Z * error, f"{prefix}/gap_high": gap + _Z * error}


class Rehearsal(Callback):
    """On a problem where the policy did worse than the reference, it also imitates the reference's right responses.

    A reward can only choose among what the policy still samples, so without this a lost behaviour cannot come back.

    Args:
        weight: Of the reference's responses to a problem, beside the policy's own.
    """

    def __init__(self, weight: float = 0.05) -> None:
        require(0 <= weight < math.inf, "Rehearsal: weight must be 0 or more")
        self.weight = weight

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        needed_by(self, trainer, TokenPrice).rehearsed.claim(self, self._rehearsed)

    def _rehearsed(self, batch: Rollouts, rewards_of: Rewards) -> Rollouts:
        policy, reference = batch.served, batch.served.reference
        is_behind = policy.correct.double().mean(1, keepdim=True) < reference.correct.double().mean(1, keepdim=True)
        gains = (rewards_of(reference) - rewards_of(policy).mean(1, keepdim=True)).clamp(min=0)
        # However few the reference's responses are, they weigh as a whole group would.
        scale = self.weight * batch.lengths.shape[1] / reference.lengths.shape[1]
        reference.advantages = (scale * gains * (is_behind & reference.correct)).float()
        batch.metrics["steady/rehearsed"] = int(reference.advantages.count_nonzero())
        return reference
