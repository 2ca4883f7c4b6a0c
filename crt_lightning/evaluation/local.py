"""Evaluates models from their weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from crt_lightning.base.errors import require
from crt_lightning.base.ranks import on_first_rank, world_size
from crt_lightning.base.seeds import derive_seed
from crt_lightning.collect.drawing import Collector
from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import LEVELS_FILE, VARIABLE
from crt_lightning.evaluation.evaluator import Evaluator, Subject, stored_row
from crt_lightning.evaluation.tasks import Task
from crt_lightning.evaluation.thinking import Reasoning, Steered, draw_steered, reasoning_by_source
from crt_lightning.grading.outages import Patience
from crt_lightning.models.architecture import fingerprint
from crt_lightning.models.source import ModelSource
from crt_lightning.rollouts import Rollouts
from crt_lightning.sampling import Completion, Decoding, Request, Sampler
from crt_lightning.sampling.cache import SampleCache
from crt_lightning.sampling.memory_budget import plan_memory

# A batch's last long responses leave a GPU nearly idle, so its batches are large. A CPU takes long over even a few.
_RESPONSES_BETWEEN_SAVES = {"cuda": 4096, "cpu": 256}


class LocalEvaluator(Evaluator):
    """One sampler serves models of one architecture in turn."""

    def __init__(
        self,
        sampler: Sampler,
        dtype: torch.dtype,
        device: torch.device,
        cache: bool | str,
        trust_remote_code: bool,
        seed: int,
        patience: Patience,
    ) -> None:
        provenance = {"seed": seed, "sampler": type(sampler).__name__, "dtype": str(dtype).removeprefix("torch.")}
        super().__init__(provenance, patience)
        self._sampler, self._dtype, self._device, self._cache_setting = sampler, dtype, device, cache
        self._trust_remote_code, self._has_planned, self._has_started = trust_remote_code, False, False

    def obstacle_to(self, shortcut: Condition, task: Task) -> str | None:
        is_ignored = shortcut.switches_thinking_off and task.under(shortcut).problems == task.problems
        return "the chat template has no switch for thinking" if is_ignored else None

    def _task_for(self, subject: Subject, task: Task) -> Task:
        """An export with levels has its own chat template, which stands in for any that training was given."""
        source = ModelSource(subject.model, self._trust_remote_code)
        if source.has_file(LEVELS_FILE):
            kept = {name: value for name, value in task.prompts.chat_template_kwargs.items() if name != "chat_template"}
            prompts = replace(task.prompts, chat_template_kwargs=kept)
            problems = prompts.rendered_with({}, task.problems, source.tokenizer)
            task = replace(task, model=source, prompts=prompts, problems=problems)
        is_ignored = subject.shortcut.effort and VARIABLE not in task.prompts.template(source.tokenizer)
        require(not is_ignored, f"--effort: the chat template of {subject.name} never reads {VARIABLE}")
        return task.under(subject.shortcut)

    def _begin(self, subject: Subject, tasks: Sequence[Task]) -> list[int]:
        self._source = source = ModelSource(subject.model, self._trust_remote_code)
        if self._has_started:
            self._sampler.sleep()  # or the last model's weights would lie beside this one's
        elif not self._has_planned:
            longest = max(task.longest_prompt + task.sampling.max_tokens for task in tasks)
            plan_memory(source, self._dtype, self._device, [self._sampler], longest)
            self._has_planned = True
        weights = fingerprint(source.load_compact(self._dtype))
        identity = {"weights": weights, "location": source.name, "dtype": self._provenance["dtype"]}
        identity["context_length"] = source.context_length
        done = on_first_rank(lambda: self._claim(subject, identity, tasks))
        self._cache = None
        if any(count < len(task.problems) for count, task in zip(done, tasks, strict=True)):
            if not self._has_started:
                self._sampler.start(source, self._dtype, self._device)
                self._has_started = True
            self._sampler.load_model(source, self._dtype)
            if subject.step is None:  # no other evaluation will meet a run's export
                origin = (identity["weights"], self._dtype)
                self._cache = SampleCache.for_setting(self._cache_setting, source, origin, self._sampler, self._device)
        return done

    def _draw(self, subject: Subject, task: Task, done: int) -> int:
        size = max(_RESPONSES_BETWEEN_SAVES[self._device.type] // task.samples, 1) * world_size()
        collector = Collector(self._sampler, self._source.tokenizer, task.grader, self._patience)
        reasoning, settings = reasoning_by_source(self._source.tokenizer, task.reasoning_tags), task.sampling
        drawn_anew: set[int] = set()

        def draw(start: int, requests: Sequence[Request], settings: Decoding) -> list[list[Completion]]:
            stage = f"sampling {subject.label} on {task.name}, from question {start + 1} of {len(task.problems)}"
            groups, was_cached = collector.draw(requests, settings, stage, cache=self._cache)
            drawn_anew.update([] if was_cached else range(start, min(start + size, len(task.problems))))
            return groups

        for start in range(done, len(task.problems), size):
            problems = task.problems[start : start + size]
            requests = [
                Request(problem.prompt_ids, task.samples, derive_seed("evaluation", problem.id, place))
                for place, problem in enumerate(problems, start)
            ]
            groups = draw_steered(partial(draw, start), problems, requests, settings, subject.shortcut, reasoning)
            rollouts = collector.graded(problems, [[each.completion for each in group] for group in groups])
            on_first_rank(
                partial(subject.folder.benchmark(task.name).add, _rows(task, rollouts, groups, start, reasoning))
            )
        return len(drawn_anew)


def _rows(
    task: Task, rollouts: Rollouts, groups: list[list[Steered]], start: int, reasoning: Mapping[str, Reasoning]
) -> Iterator[dict[str, Any]]:
    for index, (responses, group) in enumerate(zip(rollouts.responses, groups, strict=True), start):
        for sample, (response, drawn) in enumerate(zip(responses, group, strict=True)):
            thought = reasoning[drawn.problem.source].length(drawn.problem.prompt, drawn.completion)
            steering = {"forced_tokens": drawn.forced, "discarded_tokens": drawn.discarded} if drawn.forced else {}
            yield stored_row(
                (index, sample),
                task,
                response.text,
                response.verdict,
                length=len(response.token_ids) + drawn.discarded,
                truncated=response.truncated,
                prompt_tokens=len(drawn.problem.prompt_ids),
                reasoning_tokens=thought + drawn.discarded,
                **steering,
            )
