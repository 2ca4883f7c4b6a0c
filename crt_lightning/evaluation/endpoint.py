"""Draws an evaluation's replies from an OpenAI-compatible chat endpoint.

Replies are paid for and come in any order. So each goes into unsaved.jsonl as it arrives, and waits there until its
turn to be graded and saved. A rerun asks only for those that are in neither place, and for those that failed.
"""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Any

from crt_lightning.base.console import status
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import append, sound_rows
from crt_lightning.base.http import JsonClient, request_threads
from crt_lightning.base.seeds import derive_seed, digest
from crt_lightning.core.condition import Condition
from crt_lightning.core.problem import Problem
from crt_lightning.data.readers.own_fields import TEMPLATE_ARGUMENTS, template_arguments
from crt_lightning.episodes.environment import WithTools
from crt_lightning.evaluation.decoding import EvaluationDecoding
from crt_lightning.evaluation.graded import Drawn
from crt_lightning.evaluation.served import Body, ServedModel
from crt_lightning.evaluation.served_episode import converse
from crt_lightning.evaluation.server_fields import warn_of_ignored_fields, warn_of_ignored_switch
from crt_lightning.evaluation.source import Identity, ReplySource, Save, Subject
from crt_lightning.evaluation.tasks import Task
from crt_lightning.models.tool_calls import with_arguments_as_text
from crt_lightning.results.request_fields import with_cap_of_at_most
from crt_lightning.results.rows import Place, Reply
from crt_lightning.results.store import ENDPOINT, BenchmarkFolder
from crt_lightning.settings.evaluation import EvaluationSettings

_UNSAVED = "unsaved.jsonl"
_RESPONSES_BETWEEN_SAVES = 256
_OWN_FIELDS = {"model", "messages", "n", "stream"}
_TRIAL_TOKENS, _TOKENS_OF_AN_EMPTY_THOUGHT = 32, 4
_CONTROLS = 3
_AS_IT_IS = Condition()


def only_model(client: JsonClient) -> str:
    try:
        names = [str(model["id"]) for model in client.get("/models")["data"]]
    except (LookupError, TypeError) as error:
        raise CRTError(f"{client.url}/models gave no list of models. Give --served_name") from error
    require(len(names) == 1, f"--served_name: say which of the server's models is meant: {', '.join(names[:20])}")
    return names[0]


class EndpointSource(ReplySource):
    """Each request has production's fields, under its row's own, under those that the user gave in `extra_body`."""

    def __init__(
        self, client: JsonClient, model: str, settings: EvaluationSettings, decoding: EvaluationDecoding
    ) -> None:
        self._client, self._model, self._concurrency = client, model, settings.concurrency
        self._neutral, self._extra = decoding.neutral_overrides | decoding.neutral_flags, settings.extra_body or {}
        require(
            not self._extra.keys() & _OWN_FIELDS, f"--extra_body cannot set any of {', '.join(sorted(_OWN_FIELDS))}"
        )
        self._fields = decoding.neutral_flags | self._extra
        self.provenance = {"seed": settings.seed, "sampler": ENDPOINT} | (
            {"request": self._fields} if self._fields else {}
        )
        self._served = ServedModel(client)

    def obstacle_to(self, condition: Condition, task: Task) -> str | None:
        """Servers ignore fields that they do not know, so only a trial can tell."""
        if condition.stops_at_recheck:
            return "a chat endpoint cannot go on from a part of a response"
        field = next(iter(condition.template_arguments), "thinking_token_budget")
        reply = self._trial(task, condition if condition.switches_thinking_off else Condition(thinking_budget=0))
        if reply.is_refused:
            return f"the server refuses {field}. {reply.refusal}"
        if _has_reasoned(reply):
            return f"the server ignores {field}"
        if reply.truncated and not self._trial(task, _AS_IT_IS).reasoning_tokens:
            return "the server does not mark where reasoning begins. vLLM does with --reasoning-parser"
        return None

    def try_out(self, subject: Subject, task: Task) -> None:
        """A few short requests find a wrong name or field. Results that are there already need no server."""
        if subject.folder.exists:
            return
        reply = self._served.first_answer(controls := self._controls(task), task.tags_of(0))
        if reply.is_refused:
            raise _refused(reply)
        require(
            reply.length or not reply.text,
            f"{self._client.url} counts no tokens in its replies' `usage`, so no saving can be measured",
        )
        warn_of_ignored_fields(self._client, controls[0])
        warn_of_ignored_switch(controls[0], _has_reasoned(reply))
        super().try_out(subject, task)

    def identify(self, subject: Subject, tasks: Sequence[Task]) -> Identity:
        weights = f"served {digest(self._client.url, self._model, repr(sorted(self._fields.items())))}"
        return Identity(weights, self._client.url)

    def prepare(self, subject: Subject, identity: Identity, is_complete: bool) -> None:
        """New replies must come from the model that the server named in any earlier ones."""
        for folder in map(subject.folder.benchmark, subject.folder.benchmarks()):
            for reply in chain((row.reply for row in folder.responses()), _unsaved(folder).values()):
                if reply.served_by:
                    self._served = replace(self._served, name=reply.served_by)
                    return

    def draw(self, subject: Subject, task: Task, done: int, save: Save) -> int:
        folder = subject.folder.benchmark(task.name)
        failed, closes_reasoning = [], False
        for row in folder.responses():
            failed += [row.place] * row.reply.has_failed
            closes_reasoning |= task.tags_of(row.question)[1] in row.reply.text
        places = list(product(range(done, len(task.problems)), range(task.samples)))
        arrived, writing = _unsaved(folder), threading.Lock()
        wanted = [place for place in (*failed, *places) if place not in arrived]
        outages: list[Exception] = []

        def ask_and_keep(place: Place) -> Reply:
            if outages:  # fail at once, or each further request would wait out its own retries
                raise outages[0]
            try:
                reply = self._reply(task, subject.condition, place)
                if reply.is_answered:
                    with writing:
                        _keep_unsaved(folder, place, reply)
            except (CRTError, OSError) as error:
                outages.append(error)
                raise
            return reply

        size = max(_RESPONSES_BETWEEN_SAVES // task.samples, 1) * task.samples
        batches = [failed, *(places[start : start + size] for start in range(0, len(places), size))]
        with request_threads(self._concurrency) as threads:
            coming: dict[Place, Future[Reply]] = {each: threads.submit(ask_and_keep, each) for each in wanted}
            for batch in filter(None, batches):
                replies = {}
                for place in batch:
                    status(f"asking {subject.label} about {task.name}, question {place[0] + 1} of {len(task.problems)}")
                    replies[place] = arrived.pop(place) if place in arrived else coming.pop(place).result()
                    closes_reasoning |= task.tags_of(place[0])[1] in replies[place].text
                self._require_fair_refusals(subject, task, replies)
                if closes_reasoning:
                    replies = {at: _with_opening_tag(reply, task.tags_of(at[0])) for at, reply in replies.items()}
                save([Drawn(*place, reply) for place, reply in replies.items()])
        (folder.path / _UNSAVED).unlink(missing_ok=True)
        return len({question for question, _ in wanted})

    def _trial(self, task: Task, condition: Condition) -> Reply:
        return self._served.first_answer(self._controls(task, condition), task.tags_of(0))

    def _controls(self, task: Task, condition: Condition = _AS_IT_IS) -> list[Body]:
        """Short requests, of which a working server should answer one."""
        task = replace(task, problems=task.problems[:_CONTROLS]).under(condition)
        bodies = (self._body(task, condition, each, (question, 0)) for question, each in enumerate(task.problems))
        return [with_cap_of_at_most(_TRIAL_TOKENS, body) for body in bodies]

    def _reply(self, task: Task, condition: Condition, place: Place) -> Reply:
        def ask(problem: Problem, turn: int = 0, used: int = 0) -> Reply:
            body = self._body(task, condition, problem, (*place, turn) if turn else place)
            body = with_cap_of_at_most(cap - used, body) if cap and used else body
            return replace(self._served.reply(body, tags, lambda: self._controls(task)), concurrency=self._concurrency)

        problem, tags = task.problems[place[0]], task.tags_of(place[0])
        cap = min(filter(None, [task.decoding["max_tokens"], problem.request.get("max_tokens")]), default=None)
        if isinstance(task.environment, WithTools):
            return task.environment.play_by(problem, partial(converse, ask, cap, tags))
        return ask(problem)

    def _require_fair_refusals(self, subject: Subject, task: Task, replies: Mapping[Place, Reply]) -> None:
        """A refusal is stored for good, so check that the server still answers a request that it answered before."""
        if not (refusals := [reply for reply in replies.values() if reply.is_refused]):
            return
        saved = ((row.place, row.reply) for row in subject.folder.benchmark(task.name).responses())
        control = next((place for place, reply in chain(replies.items(), saved) if reply.is_answered), None)
        if control is None or self._reply(task, subject.condition, control).is_refused:
            raise _refused(refusals[0])

    def _body(self, task: Task, condition: Condition, problem: Problem, place: tuple[int, ...]) -> Body:
        """The seed has 31 bits, which every server takes."""
        body: dict[str, Any] = {
            "model": self._model,
            "messages": [*map(with_arguments_as_text, problem.chat)],
            "tools": problem.tools or None,
        }
        body |= task.decoding | self._neutral | _own_fields(problem, condition, task.decoding["max_tokens"])
        body |= {"seed": derive_seed("evaluation", problem.id, *place) % 2**31, **self._extra}
        own, extra = (each.get(TEMPLATE_ARGUMENTS) or {} for each in (problem.request, self._extra))
        # A row's reasoning_effort implies arguments too, and a server would let production's win over those.
        implied = template_arguments(problem.request)
        usual = {name: implied.get(name, value) for name, value in task.prompts.chat_template_kwargs.items()}
        return body | condition.request_fields({**usual, **own, **extra})


def _own_fields(problem: Problem, condition: Condition, cap: int | None) -> Body:
    """A row's cap can only lower the evaluation's, and a condition replaces what it sets itself."""
    fields = {name: value for name, value in problem.request.items() if name not in condition.template_arguments}
    if cap and "max_tokens" in fields:
        fields["max_tokens"] = min(cap, fields["max_tokens"])
    if not problem.tools:  # servers refuse these without any
        fields = {name: value for name, value in fields.items() if name not in ("tool_choice", "parallel_tool_calls")}
    return fields


def _keep_unsaved(folder: BenchmarkFolder, place: Place, reply: Reply) -> None:
    append(folder.path / _UNSAVED, [{"question": place[0], "sample": place[1], "reply": reply.to_stored()}])


def _unsaved(folder: BenchmarkFolder) -> dict[Place, Reply]:
    rows = sound_rows(folder.path / _UNSAVED)
    return {(row["question"], row["sample"]): Reply.from_stored(row["reply"]) for row in rows}


def _has_reasoned(reply: Reply) -> bool:
    return (reply.reasoning_tokens or 0) > _TOKENS_OF_AN_EMPTY_THOUGHT


def _with_opening_tag(reply: Reply, tags: tuple[str, str]) -> Reply:
    """For a model that is known to reason: a reply that was cut off before any tag is all reasoning.

    It lacks the opening tag because the chat template wrote that, and some servers set reasoning apart only once it
    has closed. Without the tag, a grader would look for an answer in it.
    """
    if reply.truncated and not any(tag in reply.text for tag in tags):
        return replace(reply, text=tags[0] + reply.text, reasoning_tokens=reply.length)
    return reply


def _refused(reply: Reply) -> CRTError:
    return CRTError(f"{reply.refusal}\nTo leave a field out of the requests, give --extra_body '{{\"FIELD\": null}}'")
