"""Draws an evaluation's replies from a model's weights."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, product

import torch

from crt_lightning.base.ranks import in_shares, world_size
from crt_lightning.base.seeds import derive_seed
from crt_lightning.collect.responder import Responder, decoded, read_from, request_for
from crt_lightning.core.condition import Condition
from crt_lightning.evaluation.graded import Drawn
from crt_lightning.evaluation.levels import with_own_template
from crt_lightning.evaluation.source import Identity, ReplySource, Save, Subject
from crt_lightning.evaluation.tasks import Task
from crt_lightning.evaluation.thinking import Reasoning, Steered, draw_steered, reasoning_by_source
from crt_lightning.models.architecture import fingerprint
from crt_lightning.models.source import ModelSource
from crt_lightning.results.rows import Reply
from crt_lightning.sampling import Completion, Decoding, Request, Sampler
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.memory_budget import plan_memory

# A batch's last long responses leave a GPU nearly idle, so its batches are large. A CPU takes long over even a few.
_RESPONSES_BETWEEN_SAVES = {"cuda": 4096, "cpu": 256}
_FOR_A_LARGE_MODEL_ON_A_CPU, _WEIGHTS_OF_A_LARGE_MODEL = 64, 10**9  # 256 of its responses can take hours


class LocalSource(ReplySource):
    """One sampler serves models of one architecture in turn."""

    def __init__(
        self,
        sampler: Sampler,
        dtype: torch.dtype,
        device: torch.device,
        cache: bool | str,
        trust_remote_code: bool,
        seed: int,
    ) -> None:
        self.provenance = {"seed": seed, "sampler": type(sampler).__name__, "dtype": str(dtype).removeprefix("torch.")}
        self._sampler, self._dtype, self._device, self._cache_setting = sampler, dtype, device, cache
        self._trust_remote_code, self._has_planned, self._has_started = trust_remote_code, False, False

    def obstacle_to(self, condition: Condition, task: Task) -> str | None:
        if condition.cuts_thinking and task.has_episodes:
            return "only a server can cut the thinking in each turn of an episode"
        is_ignored = condition.switches_thinking_off and all(
            old.prompt == new.prompt for old, new in zip(task.problems, task.under(condition).problems, strict=True)
        )
        return "the chat template has no switch for thinking" if is_ignored else None

    def task_for(self, subject: Subject, task: Task) -> Task:
        model = ModelSource(subject.model, self._trust_remote_code)
        return with_own_template(task, subject, model).under(subject.condition)

    def identify(self, subject: Subject, tasks: Sequence[Task]) -> Identity:
        self._model = model = ModelSource(subject.model, self._trust_remote_code)
        if self._has_started:
            self._sampler.sleep()  # frees the last model's weights before this one's are loaded
        elif not self._has_planned:
            longest = max(task.longest_prompt + task.sampling.max_tokens for task in tasks)
            plan_memory(model, self._dtype, self._device, [self._sampler], longest)
            self._has_planned = True
        loaded = model.load_compact(self._dtype)
        is_slow = self._device.type == "cpu" and loaded.num_parameters() >= _WEIGHTS_OF_A_LARGE_MODEL
        self._responses_a_save = _FOR_A_LARGE_MODEL_ON_A_CPU if is_slow else _RESPONSES_BETWEEN_SAVES[self._device.type]
        return Identity(fingerprint(loaded), model.name, self.provenance["dtype"], model.context_length)

    def prepare(self, subject: Subject, identity: Identity, is_complete: bool) -> None:
        self._cache = None
        if is_complete:
            return
        if not self._has_started:
            self._sampler.start(self._model, self._dtype, self._device)
            self._has_started = True
        self._sampler.load_model(self._model, self._dtype)
        if subject.step is None:  # a run's export is evaluated only once, so caching its responses would waste space
            origin = (identity.weights, self._dtype)
            self._cache = SampleCache.for_setting(self._cache_setting, self._model, origin, self._sampler, self._device)

    def draw(self, subject: Subject, task: Task, done: int, save: Save) -> int:
        size = max(self._responses_a_save // task.samples, 1) * world_size()
        responder = Responder(self._sampler, self._model.tokenizer, task.grader, environment=task.environment)
        reasoning = reasoning_by_source(self._model.tokenizer, task.reasoning_tags)
        drawn_anew: set[int] = set()

        def sample(questions: range, requests: Sequence[Request], settings: Decoding) -> list[list[Completion]]:
            stage = f"sampling {subject.label} on {task.name}, from question {questions[0] + 1} of {len(task.problems)}"
            groups, was_cached = responder.draw(requests, settings, stage, cache=self._cache)
            drawn_anew.update([] if was_cached else questions)
            return groups

        settings, began = task.sampling, time.monotonic()
        for start in range(done, len(task.problems), size):
            problems = task.problems[start : start + size]
            questions = range(start, start + len(problems))
            requests = [
                request_for(problem, task.samples, derive_seed("evaluation", problem.id, question), settings)
                for question, problem in zip(questions, problems, strict=True)
            ]
            plain = read_from(self._cache, requests, settings) if subject.condition.cuts_thinking else None
            groups = draw_steered(
                partial(sample, questions), problems, requests, settings, subject.condition, reasoning, plain
            )
            responses = list(chain.from_iterable(groups))
            replies = in_shares(partial(self._replies, reasoning), responses)
            places = product(questions, range(task.samples))
            save(
                [
                    Drawn(*place, reply, response.completion.token_ids.numpy())
                    for place, reply, response in zip(places, replies, responses, strict=True)
                ]
            )
        self.seconds_drawing += time.monotonic() - began
        return len(drawn_anew)

    def _replies(self, reasoning: Mapping[str, Reasoning], responses: Sequence[Steered]) -> list[Reply]:
        texts = decoded(self._model.tokenizer, [each.completion for each in responses])
        return [_reply(each, text, reasoning[each.problem.source]) for each, text in zip(responses, texts, strict=True)]


def _reply(response: Steered, text: str, reasoning: Reasoning) -> Reply:
    """Discarded tokens count, since a server would have generated them too."""
    completion, prompt, transcript = response.completion, response.problem.prompt, response.completion.transcript
    return Reply(
        text=text,
        length=len(completion.token_ids) + response.discarded,
        truncated=completion.truncated,
        transcript=transcript,
        prompt_tokens=transcript.turns[0].input_tokens if transcript else len(response.problem.prompt_ids),
        reasoning_tokens=sum(reasoning.length(prompt, turn) for turn in _turns_of(completion)) + response.discarded,
        forced_tokens=response.forced or None,
        discarded_tokens=response.discarded if response.forced else None,
    )


def _turns_of(completion: Completion) -> list[Completion]:
    if not (transcript := completion.transcript):
        return [completion]
    turns = completion.token_ids.split([turn.output_tokens for turn in transcript.turns])
    return [Completion(ids, torch.zeros(0), completion.truncated and ids is turns[-1]) for ids in turns]
