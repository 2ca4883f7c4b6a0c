"""Evaluates a model through an OpenAI-compatible chat endpoint.

Replies are paid for and come in any order. So each goes into unsaved.jsonl as it arrives, and waits there until its
turn to be graded and saved. A rerun asks only for those that are in neither place, and for those that failed.
"""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain, product
from typing import Any

from crt_lightning.base.console import status
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import append, sound_rows
from crt_lightning.base.http import JsonClient, request_threads
from crt_lightning.base.seeds import derive_seed, digest
from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import API_NAMES, VARIABLE
from crt_lightning.evaluation.evaluator import Evaluator, Subject, stored_row
from crt_lightning.evaluation.replies import Reply, is_the_models
from crt_lightning.evaluation.served import Body, ServedModel
from crt_lightning.evaluation.server_fields import warn_of_ignored_fields, warn_of_ignored_switch
from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading import Verdict
from crt_lightning.grading.interface import attempt_at
from crt_lightning.grading.outages import Grading, Patience
from crt_lightning.models.tool_calls import with_arguments_as_text
from crt_lightning.results.request_fields import with_cap_of_at_most
from crt_lightning.results.store import BenchmarkFolder

_UNSAVED = "unsaved.jsonl"
_RESPONSES_BETWEEN_SAVES = 256
_OWN_FIELDS = {"model", "messages", "n", "stream"}
_TRIAL_TOKENS, _TOKENS_OF_AN_EMPTY_THOUGHT = 32, 4
_CONTROLS = 3
_AS_IT_IS = Condition()

Place = tuple[int, int]  # the question and the sample


def only_model(client: JsonClient) -> str:
    try:
        names = [str(model["id"]) for model in client.get("/models")["data"]]
    except (LookupError, TypeError) as error:
        raise CRTError(f"{client.url}/models gave no list of models. Give --served_name") from error
    require(len(names) == 1, f"--served_name: say which of the server's models is meant: {', '.join(names[:20])}")
    return names[0]


class EndpointEvaluator(Evaluator):
    """`fields` go into every request, over the task's own. One that is None is left out."""

    def __init__(
        self, client: JsonClient, model: str, fields: Mapping[str, Any], concurrency: int, seed: int, patience: Patience
    ) -> None:
        require(not fields.keys() & _OWN_FIELDS, f"--extra_body cannot set any of {', '.join(sorted(_OWN_FIELDS))}")
        super().__init__(
            {"seed": seed, "sampler": "endpoint"} | ({"request": dict(fields)} if fields else {}), patience
        )
        self._client, self._model, self._fields, self._concurrency = client, model, fields, concurrency
        self._served = ServedModel(client)

    def obstacle_to(self, shortcut: Condition, task: Task) -> str | None:
        """Servers ignore fields that they do not know, so only a trial can tell."""
        if shortcut.stops_at_recheck:
            return "a chat endpoint cannot go on from a part of a response"
        field = next(iter(shortcut.template_arguments), "thinking_token_budget")
        reply = self._trial(task, shortcut if shortcut.switches_thinking_off else Condition(thinking_budget=0))
        if "refusal" in reply:
            return f"the server refuses {field}. {reply['refusal']}"
        if reply["reasoning_tokens"] > _TOKENS_OF_AN_EMPTY_THOUGHT:
            return f"the server ignores {field}"
        if reply["truncated"] and not self._trial(task, _AS_IT_IS).get("reasoning_tokens"):
            return "the server does not mark where reasoning begins. vLLM does with --reasoning-parser"
        return None

    def try_out(self, subject: Subject, task: Task) -> None:
        """A few short requests find a wrong name or field. Results that are there already need no server."""
        if (subject.folder.path / "model.json").exists():
            return
        reply = self._served.first_answer(controls := self._controls(task), task.tags_of(0))
        if "refusal" in reply:
            raise _refused(reply["refusal"])
        require(
            reply["length"] or not reply["text"],
            f"{self._client.url} counts no tokens in its replies' `usage`, so no saving can be measured",
        )
        warn_of_ignored_fields(self._client, controls[0])
        warn_of_ignored_switch(controls[0], has_reasoned=reply["reasoning_tokens"] > _TOKENS_OF_AN_EMPTY_THOUGHT)
        super().try_out(subject, task)

    def _trial(self, task: Task, shortcut: Condition) -> Reply:
        return self._served.first_answer(self._controls(task, shortcut), task.tags_of(0))

    def _controls(self, task: Task, shortcut: Condition = _AS_IT_IS) -> list[Body]:
        """Short requests, of which a working server should answer one."""
        task = replace(task, problems=task.problems[:_CONTROLS]).under(shortcut)
        bodies = (self._body(task, shortcut, (question, 0)) for question in range(len(task.problems)))
        return [with_cap_of_at_most(_TRIAL_TOKENS, body) for body in bodies]

    def _begin(self, subject: Subject, tasks: Sequence[Task]) -> list[int]:
        weights = f"served {digest(self._client.url, self._model, repr(sorted(self._fields.items())))}"
        done = self._claim(subject, {"weights": weights, "location": self._client.url, "dtype": None}, tasks)
        folders = [subject.folder.benchmark(name) for name in subject.folder.benchmarks()]
        earlier = chain.from_iterable(chain(each.responses(), _unsaved(each).values()) for each in folders)
        self._served.name = next((row["served_by"] for row in earlier if "served_by" in row), self._served.name)
        return done

    def _draw(self, subject: Subject, task: Task, done: int) -> int:
        folder, grading = subject.folder.benchmark(task.name), Grading(task.grader, self._patience)
        missing, reasons_first = [], False
        for row in folder.responses():
            missing += [(row["question"], row["sample"])] * ("failure" in row)
            reasons_first |= task.tags_of(row["question"])[1] in row["response"]
        places = list(product(range(done, len(task.problems)), range(task.samples)))
        arrived, writing = _unsaved(folder), threading.Lock()
        wanted = [place for place in (*missing, *places) if place not in arrived]
        outages: list[Exception] = []

        def ask_and_keep(place: Place) -> Reply:
            if outages:  # each further request would wait out its own retries
                raise outages[0]
            try:
                reply = self._reply(task, subject.shortcut, place)
                if is_the_models(reply):
                    with writing:
                        append(folder.path / _UNSAVED, [{"question": place[0], "sample": place[1], "reply": reply}])
            except (CRTError, OSError) as error:
                outages.append(error)
                raise
            return reply

        def rows_at(some: Sequence[Place]) -> list[Reply]:
            nonlocal reasons_first
            replies = {}
            for place in some:
                status(f"asking {subject.label} about {task.name}, question {place[0] + 1} of {len(task.problems)}")
                replies[place] = arrived.pop(place) if place in arrived else coming.pop(place).result()
                reasons_first |= task.tags_of(place[0])[1] in replies[place]["text"]
            self._require_fair_refusals(subject, task, replies)
            if reasons_first:
                _mark_open_thoughts(task, replies)
            return self._graded(task, replies, grading)

        size = max(_RESPONSES_BETWEEN_SAVES // task.samples, 1) * task.samples
        with request_threads(self._concurrency) as threads:
            coming: dict[Place, Future[Reply]] = {each: threads.submit(ask_and_keep, each) for each in wanted}
            if missing:
                found = dict(zip(missing, rows_at(missing), strict=True))
                rows = (found.get((row["question"], row["sample"]), row) for row in folder.responses())
                folder.rewrite(folder.settings, folder.questions, rows)
            for start in range(0, len(places), size):
                folder.add(rows_at(places[start : start + size]))
        (folder.path / _UNSAVED).unlink(missing_ok=True)
        return len({question for question, _ in wanted})

    def _reply(self, task: Task, shortcut: Condition, place: Place) -> Reply:
        body, tags = self._body(task, shortcut, place), task.tags_of(place[0])
        return self._served.reply(body, tags, lambda: self._controls(task)) | {"concurrency": self._concurrency}

    def _require_fair_refusals(self, subject: Subject, task: Task, replies: Mapping[Place, Reply]) -> None:
        """A refusal is saved for good. So it must be the question's fault: another has to get an answer even now."""
        if not (refusals := [reply["refusal"] for reply in replies.values() if "refusal" in reply]):
            return
        saved = (((row["question"], row["sample"]), row) for row in subject.folder.benchmark(task.name).responses())
        control = next((place for place, reply in chain(replies.items(), saved) if is_the_models(reply)), None)
        if control is None or "refusal" in self._reply(task, subject.shortcut, control):
            raise _refused(refusals[0])

    def _graded(self, task: Task, replies: Mapping[Place, Reply], grading: Grading) -> list[Reply]:
        answered = {place: reply for place, reply in replies.items() if is_the_models(reply)}
        attempts = [attempt_at(task.problems[question], reply["text"]) for (question, _), reply in answered.items()]
        verdicts = dict(zip(answered, grading.verdicts(attempts), strict=True))
        return [
            stored_row(place, task, verdict=verdicts.get(place, Verdict.ERROR), **reply)
            for place, reply in replies.items()
        ]

    def _body(self, task: Task, shortcut: Condition, place: Place) -> Body:
        """The seed has 31 bits, which every server takes."""
        problem = task.problems[place[0]]
        body: dict[str, Any] = {
            "model": self._model,
            "messages": [*map(with_arguments_as_text, problem.chat)],
            "tools": problem.tools or None,
        }
        body |= task.decoding
        body |= {"seed": derive_seed("evaluation", problem.id, *place) % 2**31, **self._fields}
        if shortcut.thinking_budget is not None:
            body["thinking_token_budget"] = shortcut.thinking_budget
        arguments = {**(body.get("chat_template_kwargs") or {}), **task.prompts.chat_template_kwargs}
        arguments |= shortcut.template_arguments
        if shortcut.effort:  # the export's own template stands in for any that training was given
            arguments.pop("chat_template", None)
        if shortcut.effort in API_NAMES:  # as an OpenAI client sends it. Other names can only go to the template
            body[VARIABLE] = arguments.pop(VARIABLE)
        return body | {"chat_template_kwargs": arguments or None}


def _unsaved(folder: BenchmarkFolder) -> dict[Place, Reply]:
    return {(row["question"], row["sample"]): row["reply"] for row in sound_rows(folder.path / _UNSAVED)}


def _mark_open_thoughts(task: Task, replies: Mapping[Place, Reply]) -> None:
    """A template may open the reasoning, and some parsers set it apart only once it has closed."""
    for (question, _), reply in replies.items():
        tags = task.tags_of(question)
        if reply["truncated"] and not any(tag in reply["text"] for tag in tags):
            reply |= {"text": tags[0] + reply["text"], "reasoning_tokens": reply["length"]}


def _refused(message: str) -> CRTError:
    return CRTError(f"{message}\nTo leave a field out of the requests, give --extra_body '{{\"FIELD\": null}}'")
