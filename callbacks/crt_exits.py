"""`methods/crt_exits`: the model learns when to close its thought, from forced answers along its own responses.

This is the wiring. The parts are in crt_lightning/exits/, and docs/methods.md gives the reasons.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from crt_lightning.base.console import warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.seeds import derive_seed
from crt_lightning.callbacks.crt_steady import AccuracyGuard, TokenPrice, gap_metrics
from crt_lightning.callbacks.reward import Page, attached
from crt_lightning.collect.regimen import Regimen
from crt_lightning.core.measure import Measure
from crt_lightning.core.problem import Problem
from crt_lightning.core.usage import Usage
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.evaluation.thinking import Reasoning
from crt_lightning.exits.cues import tags_of, why_unsuited
from crt_lightning.exits.frozen_blocks import FrozenBlocks
from crt_lightning.exits.learner import Learner
from crt_lightning.exits.phase import READING_STEPS, Exits
from crt_lightning.exits.reading import Reader, require_useful_exits, why_too_few_end
from crt_lightning.exits.replay import Replay, Residual, flattery, spill
from crt_lightning.exits.thought import Excerpt, Thought, share_needed
from crt_lightning.models.source import ModelSource
from crt_lightning.rollouts import Rollouts, Update
from crt_lightning.run.job import job_of
from crt_lightning.sampling.memory_budget import ModelSize, memory_of_each_rank

_SHARE_OF_MEMORY = 0.2  # of the host's, for the output of frozen blocks


class EarlyExits(TokenPrice):
    """Stores some thoughts of the original model, and trains its chance of closing at each of their boundaries.

    If the run has steps left after that, it is a TokenPrice in those, which makes them crt_steady's.

    Args:
        price: The cost, in right answers, of a response of the original's mean length. A guard starts from it.
        batches: Of thoughts to train on, each of data.batch_size. The guard has as many.
        reading_steps: They share the batches, and have at least one each. Fewer are faster, and more lose less work
            when a run is killed.
        learning_steps: Before each, the guard moves the price. They share 90 updates, after 30 at the end of reading.
        passes: Over the stored thoughts, in all of those updates together.
        lr: The peak rate in those updates. null is higher for a smaller model, and for adapters on fewer blocks.
    """

    suits_episodes = False

    def __init__(
        self,
        price: float = 0.2,
        batches: int = 8,
        reading_steps: int = READING_STEPS,
        learning_steps: int = 6,
        passes: float = 8.0,
        lr: float | None = None,
    ) -> None:
        super().__init__(price)
        require(
            min(batches, reading_steps, learning_steps) >= 1,
            "EarlyExits: batches and each number of steps must be at least 1",
        )
        require(0 < passes < math.inf, "EarlyExits: passes must be above 0")
        require(lr is None or 0 <= lr < math.inf, "EarlyExits: lr must be 0 or more, or null")
        self.batches, self.reading_steps = batches, min(reading_steps, batches)
        self.learning_steps, self.passes, self.lr = learning_steps, passes, lr
        self._thoughts: list[Thought] = []
        self._residuals: list[Residual] = []

    @property
    def own_steps(self) -> int:
        return self.reading_steps + self.learning_steps

    @property
    def own_batches(self) -> int:
        return self.batches

    def regimen(self, prompts: PromptFormat, source: ModelSource) -> Regimen:
        size = ModelSize.of(source, torch.float32)
        sizes = {"batches": self.batches, "weights": size.weights, "blocks": size.blocks}
        return Regimen(
            [Exits(self.own_steps, reading_steps=self.reading_steps, passes=self.passes, lr=self.lr, **sizes)]
        )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._job, self._module = job, _ = job_of(trainer), pl_module
        self._frozen: FrozenBlocks | None = None
        self._guard = next(iter(attached(trainer, AccuracyGuard)), None)
        grader, tokenizer = job.settings.model.grader, job.source.tokenizer
        self._reasoning = Reasoning(tokenizer, tags_of(grader, job.production.reasoning_tags))
        reason = why_unsuited(job.settings.model, tokenizer, self._reasoning.tags)
        require(not reason, f"EarlyExits: {reason}. Take methods/crt_steady")
        self._guard_batches = trainer.datamodule.guard_batches()
        require(
            len(guard_rows := trainer.datamodule.guard_rows) > 1,
            "EarlyExits trains on each thought many times, so its guard needs rows of its own. Leave "
            "data.guard_fraction at auto",
        )
        self._independent_share = guard_rows.independent / len(guard_rows)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._frozen = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require(
            not (self._job.regrade and trainer.global_step < self.own_steps),
            "--regrade: the stored exits have the earlier grader's verdicts. Begin a new run",
        )

    def rewards(self, batch: Rollouts) -> Tensor:
        phase, step = self._job.regimen.phase_at(self._module.global_step + 1)
        if not isinstance(phase, Exits):
            self._thoughts, self._residuals, self._frozen = [], [], None
            return super().rewards(batch)
        if step <= self.reading_steps:
            self._read(batch, phase, step)
        if step < self.reading_steps:
            batch.updates = [lambda *_: {}]  # Lightning counts a step only if the optimiser takes one
        else:
            batch.updates = self._updates(phase, step, self._steered_prices(batch, step))
        return torch.zeros_like(batch.lengths)

    def step_words(self, metrics: Mapping[str, float], measure: Measure) -> list[str]:
        words = super().step_words(metrics, measure)
        if "exits/thoughts" in metrics:
            needed = f"{metrics['exits/needed']:.0%} needed in hindsight"
            return [f"{metrics['exits/thoughts']:4} thoughts, {needed}", *words]
        if "exits/replayed_length" in metrics:
            return [f"replay {metrics['exits/replayed_length'] - 1:+z4.0%}", *words]
        return words

    def charts(self, measure: Measure) -> Page:
        own = {
            "Length over the original's, replayed and sampled": ["exits/replayed_length", "exits/sampled_length"],
            f"{measure.capitalize()} in replay, less that of real responses": ["exits/flattery"],
            "Tokens added after the thought": ["exits/spill"],
        }
        return super().charts(measure) | {"CRT: exits": own}

    def concerns(self, batches: Sequence[Rollouts]) -> list[str]:
        texts = (each.text for batch in batches for group in batch.responses for each in group)
        has_thought = any(self._reasoning.tags[1] in text for text in texts)
        return [] if has_thought else ["no response closed a thought, so EarlyExits has nothing to cut"]

    def state_dict(self) -> dict[str, Any]:
        own = {"thoughts": [each.stored for each in self._thoughts], "residuals": [*map(astuple, self._residuals)]}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._thoughts = [*map(Thought.from_stored, state_dict["thoughts"])]
        self._residuals = [Residual(*each) for each in state_dict["residuals"]]

    def _read(self, batch: Rollouts, phase: Exits, step: int) -> None:
        model = self._job.settings.model
        if step == 1 and (reason := why_too_few_end(batch.metrics["policy/truncated"])):
            raise CRTError(f"EarlyExits: {reason}. Raise {model.cap_setting}, or take methods/crt_steady")
        # By id, since the batch has lost any problem that has no majority answer.
        of_guard = {each.id for number in phase.batches_read_in(step) for each in self._guard_batches.of_step(number)}
        if self._first_cost is None:
            self._first_cost = self.cost.value(batch.usage).double().mean().item()
        reader = Reader(self._module.collector, step, self._reasoning, model, self._job.source.end_tokens)
        if not batch.problems[0].has_no_majority:
            new = reader.thoughts(batch.problems, [response for (response,) in batch.responses], self._learner)
            for thought, name in zip(new, self._slices_of(batch.problems), strict=True):
                self._thoughts.append(replace(thought, slice=name, is_for_guard=thought.problem_id in of_guard))
        require_useful_exits(self._thoughts, is_last=step == self.reading_steps)
        figures = {"thoughts": len(self._thoughts), "needed": share_needed(self._thoughts)}
        figures |= {"tokens": reader.tokens_drawn, "fed_tokens": reader.tokens_fed}
        batch.metrics |= {f"exits/{name}": value for name, value in figures.items()}

    def _steered_prices(self, batch: Rollouts, step: int) -> dict[str, float]:
        """In each slice that the guard has thoughts for. Until the model has learnt, it has the original's chances."""
        thoughts, learner = [each for each in self._thoughts if each.is_for_guard], self._learner()
        title, has_learnt = f"step {step}: replaying the guard's thoughts", step > self.reading_steps
        scores = learner.log_probs_of_closing(thoughts, title) if has_learnt else [each.original for each in thoughts]
        whole, prices = Replay(thoughts, scores, learner.chances), {}
        if has_learnt:
            self._residuals += whole.residuals(batch, self._reasoning.encode(self._reasoning.tags[1]))
        for name in sorted({each.slice for each in thoughts}):
            replay, prices[name] = whole.in_slice(name), self.price
            if self._guard:
                own = [each for each in self._residuals if each.slice == name]
                allowance = self._guard.epsilon - flattery(own)
                change = replay.price_change(allowance, self._independent_share) if has_learnt else 0.0
                prices[name] = self._guard.move_price(name, change, replay.length_ratio(own))
            if name:
                batch.metrics[f"steady/slices/{name}/price"] = prices[name]
        gain = whole.gain()
        batch.metrics |= gap_metrics(
            "steady", flattery(self._residuals) - gain.mean - self._job.max_loss, gain.error
        ) | {
            "steady/price": fmean(prices[each.slice] for each in thoughts),
            "exits/replayed_length": whole.length_ratio(),
            "exits/sampled_length": whole.length_ratio(self._residuals),
            "exits/flattery": -fmean([each.accuracy for each in self._residuals] or [0]),
            "exits/spill": spill(self._residuals),
        }
        if step == self.own_steps and self._guard and (excess := batch.metrics["steady/gap_low"]) > 0:
            warn(
                f"the exits end with {self._job.measure} at least {100 * excess:.1f} points under its floor. More "
                "learning_steps, or steps of crt_steady after them, give the guard time to make that up"
            )
        return prices

    def _updates(self, phase: Exits, step: int, prices: Mapping[str, float]) -> list[Update]:
        """Tokens are free in a slice that the guard has not met."""
        thoughts, added = [each for each in self._thoughts if not each.is_for_guard], spill(self._residuals)
        random = np.random.default_rng(derive_seed("excerpts", step - self.reading_steps))

        def rewards_of(thought: Thought) -> np.ndarray:
            tokens = torch.as_tensor(np.append(thought.lengths[:-1] + added, thought.lengths[-1]))
            usage = Usage(tokens, torch.full_like(tokens, thought.prompt_length), torch.zeros_like(tokens))
            costs = self.cost.value(usage).numpy() / self._first_cost
            return thought.worth - prices.get(thought.slice, 0.0) * costs

        dealt = ([thoughts[at] for at in places] for places in phase.mini_batches(step, len(thoughts)))
        lessons = ([(Excerpt.to_train_on(each, random), rewards_of(each)) for each in some] for some in dealt)
        learn = partial(self._learner().accumulate_gradient, has_learnt=step > self.reading_steps)
        return [partial(learn, each) for each in lessons]

    def _learner(self) -> Learner:
        """The sampler gives up its memory first."""
        model, models = self._job.settings.model, self._module.models
        models.sampler.sleep()
        if not self._frozen:
            room = memory_of_each_rank(torch.device("cpu")).free
            self._frozen = FrozenBlocks(self._module.policy, int(_SHARE_OF_MEMORY * room))
        policy, temperature = self._module.policy, model.training_decoding.temperature
        return Learner(policy, self._frozen, temperature, model.served_decoding, models.update.token_budget)

    def _slices_of(self, problems: Sequence[Problem]) -> list[str]:
        return self._guard.slices_of(problems) if self._guard else [""] * len(problems)
