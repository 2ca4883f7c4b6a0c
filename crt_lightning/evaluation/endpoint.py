"""Evaluates a model through an OpenAI-compatible chat endpoint.

Replies are paid for and come in any order. So each goes into unsaved.jsonl as it arrives, and waits there until its
turn to be graded and saved. A rerun asks only for those that are in neither place.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from itertools import chain, product
from typing import Any
from urllib.parse import urlsplit

from crt_lightning.base.chat import text_of
from crt_lightning.base.console import status
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import append, sound_rows
from crt_lightning.base.http import REFUSED, JsonClient, RequestFailed, request_threads
from crt_lightning.base.seeds import derive_seed, digest
from crt_lightning.collector import attempt_at
from crt_lightning.effort import API_NAMES, VARIABLE
from crt_lightning.evaluation.evaluator import Evaluator, Subject, stored_row
from crt_lightning.evaluation.server_fields import warn_of_ignored_fields, warn_of_ignored_switch
from crt_lightning.evaluation.shortcuts import Shortcut
from crt_lightning.evaluation.tasks import Task
from crt_lightning.grading import Verdict
from crt_lightning.grading.outages import CheckedGrading, Patience
from crt_lightning.models.tool_calls import with_arguments_as_text

_UNSAVED = "unsaved.jsonl"
_RESPONSES_BETWEEN_SAVES = 256
_OWN_FIELDS = {"model", "messages", "n", "stream"}
_TRIAL_TOKENS, _TOKENS_OF_AN_EMPTY_THOUGHT = 32, 4

Reply = dict[str, Any]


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
        require(
            "@" not in urlsplit(client.url).netloc, "--url is stored with the results. Give a key through --key_env"
        )
        super().__init__(
            {"seed": seed, "sampler": "endpoint"} | ({"request": dict(fields)} if fields else {}), patience
        )
        self._client, self._model, self._fields, self._concurrency = client, model, fields, concurrency
        self._cap_name, self._opens_reasoning = "max_tokens", False

    def obstacle_to(self, shortcut: Shortcut, task: Task) -> str | None:
        """Servers ignore fields that they do not know, so only a trial can tell."""
        if shortcut.stops_at_recheck:
            return "a chat endpoint cannot go on from a part of a response"
        field = next(iter(shortcut.template_arguments), "thinking_token_budget")
        reply = self._trial(task, shortcut if shortcut.switches_thinking_off else Shortcut(thinking_budget=0), 0)
        if "refusal" in reply:
            return f"the server refuses {field}. {reply['refusal']}"
        if reply["reasoning_tokens"] > _TOKENS_OF_AN_EMPTY_THOUGHT:
            return f"the server ignores {field}"
        if reply["truncated"] and not self._trial(task, Shortcut(), 0).get("reasoning_tokens"):
            return "the server does not mark where reasoning begins. vLLM does with --reasoning-parser"
        return None

    def try_out(self, subject: Subject, task: Task) -> None:
        """A few short requests find a wrong name or field. Results that are there already need no server."""
        if (subject.folder.path / "model.json").exists():
            return
        for question in range(min(len(task.problems), 3)):
            if "refusal" not in (reply := self._trial(task, Shortcut(), question)):
                body = self._body(task, Shortcut(), (question, 0))
                warn_of_ignored_fields(self._client, body)
                warn_of_ignored_switch(body, has_reasoned=reply["reasoning_tokens"] > _TOKENS_OF_AN_EMPTY_THOUGHT)
                return super().try_out(subject, task)
        raise _refused(reply["refusal"])

    def _trial(self, task: Task, shortcut: Shortcut, question: int) -> Reply:
        body = self._body(task.under(shortcut), shortcut, (question, 0))
        return self._ask(
            body | {"max_tokens": min(body["max_tokens"] or _TRIAL_TOKENS, _TRIAL_TOKENS)}, task.tags_of(question)
        )

    def _begin(self, subject: Subject, tasks: Sequence[Task]) -> list[int]:
        weights = f"served {digest(self._client.url, self._model, repr(sorted(self._fields.items())))}"
        return self._claim(subject, {"weights": weights, "location": self._client.url, "dtype": None}, tasks)

    def _draw(self, subject: Subject, task: Task, done: int) -> int:
        folder, grading = subject.folder.benchmark(task.name), CheckedGrading(task.grader)
        unsaved, writing = folder.path / _UNSAVED, threading.Lock()
        arrived = {
            (row["question"], row["sample"]): row["reply"] for row in sound_rows(unsaved) if row["question"] >= done
        }
        places = list(product(range(done, len(task.problems)), range(task.samples)))
        wanted = [place for place in places if place not in arrived]
        failures: list[Exception] = []

        def ask_and_keep(place: tuple[int, int]) -> Reply:
            if failures:  # the server is down, and each further request would wait out its own retries
                raise failures[0]
            try:
                reply = self._ask(self._body(task, subject.shortcut, place), task.tags_of(place[0]))
            except CRTError as error:
                failures.append(error)
                raise
            if "refusal" not in reply:
                with writing:
                    append(unsaved, [{"question": place[0], "sample": place[1], "reply": reply}])
            return reply

        size = max(_RESPONSES_BETWEEN_SAVES // task.samples, 1) * task.samples
        with request_threads(self._concurrency) as threads:
            coming: dict[tuple[int, int], Future[Reply]] = {each: threads.submit(ask_and_keep, each) for each in wanted}
            for start in range(0, len(places), size):
                replies = {}
                for place in places[start : start + size]:
                    status(f"asking {subject.label} about {task.name}, question {place[0] + 1} of {len(task.problems)}")
                    replies[place] = arrived.pop(place, None) or coming.pop(place).result()
                self._require_fair_refusals(subject, task, replies)
                folder.add(self._graded(task, replies, grading))
        unsaved.unlink(missing_ok=True)
        return len({question for question, _ in wanted})

    def _require_fair_refusals(self, subject: Subject, task: Task, replies: dict[tuple[int, int], Reply]) -> None:
        """A refusal is saved for good. So it must be the question's fault: another has to get an answer even now."""
        if not (refusals := [reply["refusal"] for reply in replies.values() if "refusal" in reply]):
            return
        saved = (((row["question"], row["sample"]), row) for row in subject.folder.benchmark(task.name).responses())
        control = next((place for place, reply in chain(replies.items(), saved) if "refusal" not in reply), None)
        if control is None or "refusal" in self._ask(
            self._body(task, subject.shortcut, control), task.tags_of(control[0])
        ):
            raise _refused(refusals[0])

    def _graded(self, task: Task, replies: dict[tuple[int, int], Reply], grading: CheckedGrading) -> list[Reply]:
        tagged = [(reply, *task.tags_of(question)) for (question, _), reply in replies.items()]
        # A template that opens the reasoning shows only in replies that close it. A cut-off one is then no answer.
        self._opens_reasoning |= any(
            closing in each["text"] and opening not in each["text"] for each, opening, closing in tagged
        )
        for reply, opening, closing in tagged:
            if (
                self._opens_reasoning
                and reply["truncated"]
                and not any(tag in reply["text"] for tag in (opening, closing))
            ):
                reply |= {"text": opening + reply["text"], "reasoning_tokens": reply["length"]}
        answered = {place: reply for place, reply in replies.items() if "refusal" not in reply}
        attempts = [attempt_at(task.problems[question], reply["text"]) for (question, _), reply in answered.items()]
        verdicts = dict(zip(answered, self._patience.run(lambda: grading.verdicts(attempts)), strict=True))
        return [
            stored_row(place, task.problems[place[0]], verdict=verdicts.get(place, Verdict.ERROR), **reply)
            | task.extracted(task.problems[place[0]], reply["text"])
            for place, reply in replies.items()
        ]

    def _body(self, task: Task, shortcut: Shortcut, place: tuple[int, int]) -> dict[str, Any]:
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

    def _ask(self, body: dict[str, Any], tags: tuple[str, str]) -> Reply:
        cap_name = self._cap_name
        sent = {cap_name if name == "max_tokens" else name: value for name, value in body.items() if value is not None}
        try:
            completion, seconds = self._client.timed_post("/chat/completions", sent)
        except RequestFailed as error:
            if error.status not in REFUSED:
                hint = ". The address usually ends in /v1, and MODEL is the server's name for it" * (
                    error.status == 404
                )
                raise CRTError(f"{error}{hint}\nThe same command goes on from the replies so far.") from error
            # OpenAI's reasoning models know only the newer name, and many servers only the older.
            if cap_name == "max_tokens" and "max_completion_tokens" in str(error):
                self._cap_name = "max_completion_tokens"
                return self._ask(body, tags)
            return {"text": "", "length": 0, "truncated": False, "refusal": str(error)}
        try:
            return read_reply(completion, tags) | {"seconds": seconds, "concurrency": self._concurrency}
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            shown = self._client.without_key(str(completion))
            raise CRTError(f"{self._client.url} gave no chat completion with a `usage`: {shown:.300}") from error


def read_reply(completion: Mapping[str, Any], tags: tuple[str, str]) -> Reply:
    """Reasoning that came in a field of its own goes back between the tags, where the grader expects it."""
    choice, usage = completion["choices"][0], completion["usage"]
    message, prompt_tokens = choice["message"], int(usage["prompt_tokens"])
    # Some servers leave the reasoning out of completion_tokens, although they bill it.
    length = max(int(usage["completion_tokens"]), int(usage.get("total_tokens") or 0) - prompt_tokens)
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or [])
    text = "\n".join(filter(None, [text_of(message.get("content")), *calls]))
    if thought := text_of(message.get("reasoning") or message.get("reasoning_content")):
        text = f"{tags[0]}{thought}{tags[1]}{text}" if text else f"{tags[0]}{thought}"
    reply = {"text": text, "length": length, "truncated": choice.get("finish_reason") == "length"}
    reply["prompt_tokens"] = prompt_tokens
    reply["reasoning_tokens"] = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    before, closed, _ = text.rpartition(tags[1])
    thought = before.split(tags[0], 1)[-1] if closed else text.partition(tags[0])[2]
    if thought and not reply["reasoning_tokens"]:
        reply |= {"reasoning_tokens": round(length * len(thought) / len(text)), "reasoning_is_estimated": True}
    return reply


def _refused(message: str) -> CRTError:
    return CRTError(f"{message}\nTo leave a field out of the requests, give --extra_body '{{\"FIELD\": null}}'")
