"""Says which model answers which problems in a step, and puts the graded responses together as `Rollouts`."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from crt_lightning.base.console import timed
from crt_lightning.base.ranks import require_every_rank
from crt_lightning.collect.labelling import Labeller
from crt_lightning.collect.models import Model, Models
from crt_lightning.collect.regimen import Dealt, Phase, ProblemsOf, Regimen
from crt_lightning.collect.responder import Groups, Responder
from crt_lightning.collect.scheduler import Draw, Scheduler
from crt_lightning.core.condition import Condition
from crt_lightning.core.problem import Problem
from crt_lightning.core.transcript import Ending
from crt_lightning.episodes.environment import Environment
from crt_lightning.grading import Verdict
from crt_lightning.grading.outages import Patience
from crt_lightning.rollouts import Rollouts
from crt_lightning.sampling.interface import Completion
from crt_lightning.settings.decoding import Decoding
from crt_lightning.settings.run import ModelSettings


@dataclass(frozen=True)
class _Roles:
    """The purposes of a draw of the policy and of the reference's at the same decoding. Metrics bear their names."""

    policy: str
    reference: str
    is_as_served: bool


_TRAINING, _SERVED = _Roles("policy", "reference", False), _Roles("served_policy", "served_reference", True)
_GUARD = _Roles("guard_policy", "guard_reference", True)


@dataclass(frozen=True)
class _Step:
    """`problems` have their pseudo-labels, and `metrics` are logged with the step."""

    number: int
    problems: Sequence[Problem]
    metrics: dict[str, float]


class Collector:
    """`problems_of` gives those of any step, and `guard_problems_of` its share of any rows that are kept for the guard.

    `last_step` gives the run's last. `held_out` are as production asks them.
    """

    def __init__(
        self,
        settings: ModelSettings,
        regimen: Regimen,
        models: Models,
        problems_of: ProblemsOf,
        guard_problems_of: ProblemsOf | None,
        last_step: Callable[[], float],
        held_out: Sequence[Problem],
        environment: Environment,
    ) -> None:
        self._settings, self._regimen, self._models, self._held_out = settings, regimen, models, held_out
        self._problems_of, self._guard_problems_of, self._last_step = problems_of, guard_problems_of, last_step
        self._patience = Patience(settings.grader_patience)
        self._responder = Responder(
            models.sampler, models.source.tokenizer, settings.grader, self._patience, environment
        )
        self._scheduler = Scheduler(models, self._responder)
        self._labeller = Labeller(settings, self._scheduler, models.source.tokenizer, bool(guard_problems_of))
        self._labelled: _Step | None = None
        self._labelled_for_guard: _Step | None = None
        # Prefetch the reference's rollouts only if the previous step used them.
        self._last_read = {_TRAINING: -1, _SERVED: -1, _GUARD: -1}
        self.step_began = 0.0

    def training_batch(self, number: int, problems: Sequence[Problem]) -> Rollouts:
        """The policy's rollouts. The others are drawn when a callback first reads `reference`, `served` or `unseen`."""
        self.step_began = time.perf_counter()
        step = self._step(number, problems)

        def reference(attribute: str, own: _Step, roles: _Roles) -> Rollouts:
            require_every_rank(f"read batch.{attribute}")
            return self._of_reference(own, roles)

        def further(attribute: str, roles: _Roles) -> Rollouts:
            require_every_rank(f"read batch.{attribute}")
            own = self._guard_step(step) if roles is _GUARD else step
            draw_reference = partial(reference, f"{attribute}.reference", own, roles)
            return replace(self._of_policy(own, roles), _draw_reference=draw_reference)

        self._scheduler.forget_before(number)
        self._prefetch_reference(step)
        return replace(
            self._of_policy(step, _TRAINING),
            metrics=step.metrics,
            policy_step=number - 1 - int(step.metrics.get("policy/staleness", 0)),
            is_rewarded=self._phase(number).is_rewarded and not step.problems[0].has_no_majority,
            _draw_reference=partial(reference, "reference", step, _TRAINING),
            _draw_served=partial(further, "served", _SERVED) if self._is_served_differently(step) else None,
            _draw_unseen=partial(further, "unseen", _GUARD) if self._guard_problems_of else None,
        )

    def during_update(self, number: int) -> AbstractContextManager[None]:
        """The sampler draws the next step, or else gives up its memory."""
        if not (self._settings.staleness and number < self._last_step() and not self._phase(number + 1).is_as_served):
            self._models.sampler.sleep()
            return nullcontext()
        step = self._step(number + 1, self._problems_of(number + 1))
        self._prefetch_reference(step)
        return self._scheduler.drawing_ahead(
            self._policy_draw(step, _TRAINING), self._batched_with_policy(step, _TRAINING)
        )

    def continued(self, purpose: str, number: int, problems: Sequence[Problem], decoding: Decoding) -> list[Completion]:
        """The policy's continuation of each problem's `prompt_ids`, which a method has extended in this step."""
        title = f"step {number}: {purpose}"
        draw = Draw(Model.POLICY, purpose, number, problems, 1, decoding, title, is_as_served=True)
        return [each for (each,) in self._scheduler.result(draw).groups] if problems else []

    def graded(self, problems: Sequence[Problem], groups: Groups) -> Rollouts:
        return self._responder.graded(problems, groups)

    def held_out_batch(self, condition: Condition) -> Rollouts:
        """The policy's rollouts on the held-out problems."""
        return self._held_out_batch(self._regimen.under(condition, self._held_out), Model.POLICY)

    def original_held_out_batch(self, again: bool) -> Rollouts:
        """Before training it is the policy that answers. `again` is for a later time, after the grader has changed."""
        if again:
            self._labeller.forget_held_out()
        model = Model.UNTRAINED if again else Model.POLICY
        return self._labeller.as_floor(self._held_out_batch(self._held_out, model)).with_troubles_accepted()

    def cancel(self) -> None:
        self._scheduler.cancel()
        self._responder.environment.close()

    def state_dict(self, steps_done: int) -> dict[str, Any]:
        # A step that has failed may have read the reference too.
        state: dict[str, Any] = {
            f"{roles.reference}_was_read_in": min(step, steps_done) for roles, step in self._last_read.items()
        }
        if drawn := self._scheduler.saved(_TRAINING.policy, steps_done + 1):
            state["drawn_ahead"] = drawn
        return state | self._labeller.state_dict()

    def load_state_dict(self, state: dict[str, Any], is_regraded: bool) -> None:
        self._patience.note_success()
        self._labeller.load_state_dict(state, is_regraded)
        self._last_read = {roles: state.get(f"{roles.reference}_was_read_in", -1) for roles in self._last_read}
        if self._settings.staleness and "drawn_ahead" in state:
            self._scheduler.restore(_TRAINING.policy, state.pop("drawn_ahead"))

    def _held_out_batch(self, problems: Sequence[Problem], model: Model) -> Rollouts:
        """At production's decoding, and from the same random numbers each time."""
        problems = self._labeller.for_held_out(problems, self._held_out)
        samples, decoding = self._settings.val_samples, self._settings.served_decoding
        draw = Draw(model, "held-out", 0, problems, samples, decoding, "sampling held-out", is_as_served=True)
        return self._responder.graded(problems, self._scheduler.result(draw).groups)

    def _policy_draw(self, step: _Step, roles: _Roles) -> Draw:
        """A guard compares as many of the policy's served responses as of the reference's."""
        own, of_reference = self._phase(step.number).group_sizes(self._settings)
        problems, samples = self._regimen.in_every_form(step.problems), of_reference if roles.is_as_served else own
        return self._draw(Model.POLICY, roles.policy, step.number, problems, samples, roles)

    def _reference_draw(self, number: int, problems: Sequence[Problem], roles: _Roles) -> Draw:
        samples = self._phase(number).group_sizes(self._settings)[1]
        return self._draw(Model.REFERENCE, roles.reference, number, problems, samples, roles)

    def _draw(
        self, model: Model, purpose: str, number: int, problems: Sequence[Problem], samples: int, roles: _Roles
    ) -> Draw:
        is_as_served = roles.is_as_served or self._phase(number).is_as_served
        decoding = self._settings.served_decoding if is_as_served else self._settings.training_decoding
        title = f"step {number}: sampling {purpose.replace('_', ' ')}"
        return Draw(model, purpose, number, problems, samples, decoding, title, is_as_served)

    def _phase(self, number: int) -> Phase:
        return self._regimen.phase_at(number)[0]

    def _is_served_differently(self, step: _Step) -> bool:
        if self._phase(step.number).is_as_served:
            return False
        served, training = self._settings.served_decoding, self._settings.training_decoding
        own = (each.request for each in step.problems if each.request)
        return served != training or any(
            replace(served.for_request(fields), max_tokens=served.max_tokens) != served for fields in own
        )

    def _of_policy(self, step: _Step, roles: _Roles) -> Rollouts:
        with timed(step.metrics, f"time/{roles.policy}"):
            draw = self._policy_draw(step, roles)
            drawn = self._scheduler.result(draw, lambda: [draw, *self._batched_with_policy(step, roles)])
            rollouts = self._responder.graded(draw.problems, drawn.groups)
        if drawn.seconds_early is not None and roles is _TRAINING:
            step.metrics.update({"policy/staleness": 1, "time/policy_early": drawn.seconds_early})
        step.metrics.update(describe(rollouts, roles.policy))
        return rollouts

    def _of_reference(self, step: _Step, roles: _Roles) -> Rollouts:
        """Each problem's group stands beside every one of its forms."""
        draw = self._reference_draw(step.number, step.problems, roles)
        with timed(step.metrics, f"time/{roles.reference}"):
            drawn = self._scheduler.result(draw, partial(self._with_later_steps, draw, roles))
            rollouts = self._responder.graded(step.problems, drawn.groups)
        if drawn.seconds_early is not None and self._reference_works_beside_policy:
            step.metrics[f"time/{roles.reference}_early"] = drawn.seconds_early
        self._last_read[roles] = step.number
        step.metrics.update(describe(rollouts, roles.reference), **{f"{roles.reference}/cached": int(drawn.was_cached)})
        groups = [group for group in self._labeller.as_floor(rollouts).responses for _ in self._regimen.conditions]
        return Rollouts(self._regimen.in_every_form(step.problems), groups)

    @property
    def _reference_works_beside_policy(self) -> bool:
        return self._models.reference_has_servers or self._models.reference_is_under_adapter

    def _prefetch_reference(self, step: _Step) -> None:
        """Servers of its own can work on one draw while the policy samples."""
        expected = [roles for roles, read in self._last_read.items() if read == step.number - 1 and roles is not _GUARD]
        if expected and self._models.reference_has_servers:
            self._scheduler.submit(self._reference_draw(step.number, step.problems, expected[0]))

    def _batched_with_policy(self, step: _Step, roles: _Roles) -> list[Draw]:
        """What the last step read and can answer in the same batch: a reference under the adapter, and the guard's."""
        settings, was_read = self._settings, {each: at == step.number - 1 for each, at in self._last_read.items()}
        is_shared = self._models.reference_is_under_adapter and was_read[roles]
        draws = [self._reference_draw(step.number, step.problems, roles)] if is_shared else []
        # A checkpoint keeps only the training responses of a batch that was drawn ahead.
        fits = settings.served_decoding == settings.training_decoding and not settings.staleness
        if roles is _TRAINING and was_read[_GUARD] and fits:
            draws.append(self._policy_draw(self._guard_step(step), _GUARD))
        return draws

    def _with_later_steps(self, draw: Draw, roles: _Roles) -> list[Draw]:
        """A batch of a few responses takes nearly as long as a full one, so `reference_steps` steps share it.

        Blocks are counted from step 1 and end with their phase, so that a resumed run draws the same batch, with the
        same rounding.
        """
        if self._reference_works_beside_policy or self._labeller.is_needed:  # a later step's problems are not yet known
            return [draw]
        size = self._settings.reference_steps
        start = draw.step - (draw.step - 1) % size
        phase, within = self._regimen.phase_at(draw.step)
        first = max(start, self._models.reference_step + 1, draw.step - within + 1)
        last = min(start + size - 1, self._last_step(), draw.step - within + phase.steps)
        problems_of = self._guard_problems_of if roles is _GUARD else self._problems_of
        assert problems_of
        return [
            draw if number == draw.step else self._reference_draw(number, problems_of(number), roles)
            for number in sorted({draw.step, *range(first, int(last) + 1)})
        ]

    def _step(self, number: int, problems: Sequence[Problem]) -> _Step:
        if not (self._labelled and self._labelled.number == number):
            metrics: dict[str, float] = {}
            phase, within = self._regimen.phase_at(number)
            problems = phase.problems(within, Dealt(problems, self._problems_of, self._guard_problems_of))
            self._labelled = _Step(number, self._labeller.for_training(problems, number, metrics), metrics)
        return self._labelled

    def _guard_step(self, step: _Step) -> _Step:
        assert self._guard_problems_of
        if not (self._labelled_for_guard and self._labelled_for_guard.number == step.number):
            unlabelled = self._guard_problems_of(step.number)
            problems = self._labeller.for_training(unlabelled, step.number, step.metrics, "guard_standard")
            self._labelled_for_guard = replace(step, problems=problems)
        return self._labelled_for_guard


def describe(rollouts: Rollouts, role: str) -> dict[str, float]:
    """The metrics that are logged for each role."""
    responses = [response for group in rollouts.responses for response in group]
    verdicts = [response.verdict for response in responses]
    tokens = sum(len(response.token_ids) for response in responses)
    values = {
        "accuracy": verdicts.count(Verdict.CORRECT) / len(responses),
        "length": tokens / len(responses),
        "responses": len(responses),
        "tokens": tokens,
        "truncated": sum(response.truncated for response in responses) / len(responses),
        "no_answer": verdicts.count(Verdict.NO_ANSWER) / len(responses),
        "grader_timeouts": verdicts.count(Verdict.TIMEOUT),
        "grader_errors": verdicts.count(Verdict.ERROR),
        "entropy": -sum(response.log_probs.sum().item() for response in responses) / tokens,
    }
    if transcripts := [each.transcript for each in responses if each.transcript]:
        values |= {
            "turns": fmean(len(each.turns) for each in transcripts),
            "calls": fmean(len(each.uses) for each in transcripts),
            "failed_calls": fmean(each.failed_calls for each in transcripts),
            "input_tokens": fmean(each.usage.input_tokens for each in transcripts),
            "malformed": fmean(each.ending is Ending.MALFORMED for each in transcripts),
            "out_of_turns": fmean(each.ending is Ending.OUT_OF_TURNS for each in transcripts),
        }
    return {f"{role}/{name}": value for name, value in values.items()}
