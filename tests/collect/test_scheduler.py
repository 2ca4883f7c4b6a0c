"""When responses are drawn, against a sampler that only keeps count."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from crt_lightning.collect.models import Model
from crt_lightning.collect.responder import Responder
from crt_lightning.collect.scheduler import Draw, Scheduler
from crt_lightning.core.problem import Problem
from crt_lightning.sampling import Completion, Decoding
from crt_lightning.sampling.interface import BaseRequest

PROBLEMS = [Problem(str(n), "toy", "", "1", "", [n]) for n in range(2)]


class Counting:
    """Each response is one token, made from its request's seed."""

    def __init__(self):
        self.batches, self.failures = [], 0

    def sample(self, requests, decoding, progress):
        if self.failures:
            self.failures -= 1
            raise OSError("the server is away")
        self.batches.append(requests)
        return [[Completion(torch.tensor([r.seed % 10**9]), torch.zeros(1), False)] * r.count for r in requests]


@pytest.fixture
def models():
    fixed = {"loader_of": lambda model: lambda: None, "cache_of": lambda model: None}
    return SimpleNamespace(sampler=Counting(), reference_sampler=Counting(), reference_step=0, **fixed)


def scheduler_of(models):
    return Scheduler(models, Responder(models.sampler, None, None))


def draw(model, step=1):
    return Draw(model, model.name, step, PROBLEMS, 2, Decoding(), "sampling")


def seeds(drawn):
    return [group[0].token_ids[0].item() for group in drawn.groups]


def test_a_prefetched_draw_is_drawn_once_and_equals_one_on_demand(models):
    scheduler, wanted = scheduler_of(models), draw(Model.REFERENCE)
    scheduler.submit(wanted)
    scheduler.submit(wanted)
    early = scheduler.result(wanted)
    assert (len(models.reference_sampler.batches), models.sampler.batches) == (1, [])
    assert early.seconds_early is not None
    assert seeds(early) == seeds(scheduler_of(models).result(wanted))


def test_purposes_steps_and_places_have_seeds_of_their_own(models):
    draws = [draw(model, step) for model in Model for step in (1, 2)]
    found = [seed for each in draws for seed in seeds(scheduler_of(models).result(each))]
    assert len(set(found)) == len(draws) * len(PROBLEMS)


@pytest.mark.parametrize("change", ["reference", "problems", "decoding"])
def test_a_prefetched_draw_that_is_out_of_date_is_drawn_again(models, change):
    scheduler, wanted = scheduler_of(models), draw(Model.REFERENCE)
    scheduler.submit(wanted)
    if change == "reference":
        models.reference_step = 1
    else:
        wanted = replace(wanted, **{change: PROBLEMS[::-1] if change == "problems" else Decoding(temperature=0.5)})
    assert scheduler.result(wanted).seconds_early is None
    assert len(models.reference_sampler.batches) == 2


def test_draws_that_share_a_batch_each_get_their_own_part(models):
    scheduler, draws = scheduler_of(models), [draw(Model.POLICY), draw(Model.REFERENCE)]
    together = [scheduler.result(draws[0], lambda: draws), scheduler.result(draws[1])]
    (batch,) = models.sampler.batches
    assert [isinstance(request, BaseRequest) for request in batch] == [False, False, True, True]
    assert not models.reference_sampler.batches
    assert [*map(seeds, together)] == [seeds(scheduler_of(models).result(each)) for each in draws]


def test_a_failure_in_the_background_is_made_good_on_demand(models):
    scheduler, wanted = scheduler_of(models), draw(Model.REFERENCE)
    models.reference_sampler.failures = 1
    scheduler.submit(wanted)
    assert len(scheduler.result(wanted).groups) == len(PROBLEMS)
    assert models.reference_sampler.failures == 0


def test_what_the_policy_drew_ahead_survives_a_resume(models):
    before, after, wanted = scheduler_of(models), scheduler_of(models), draw(Model.POLICY, step=2)
    with before.drawing_ahead(wanted, []):
        pass
    after.restore(wanted.purpose, before.saved(wanted.purpose, 2))
    assert seeds(after.result(wanted)) == seeds(before.result(wanted))
    assert len(models.sampler.batches) == 1
    after.forget_before(3)
    assert after.saved(wanted.purpose, 2) is None
