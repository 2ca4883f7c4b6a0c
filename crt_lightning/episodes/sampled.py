"""Episodes whose turns a sampler draws. Their tokens are only ever appended to, and never tokenised again."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from crt_lightning.base.errors import require
from crt_lightning.base.seeds import derive_seed
from crt_lightning.core.calls import Call, Malformed, calls_in
from crt_lightning.core.problem import Problem
from crt_lightning.core.transcript import Turn
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.data.readers.own_fields import template_arguments
from crt_lightning.episodes.episode import Episode
from crt_lightning.episodes.runner import Void
from crt_lightning.models.source import ModelSource
from crt_lightning.models.turns import Bridge, control_tokens
from crt_lightning.rollouts import Played
from crt_lightning.sampling.interface import Completion, NextTurn, Request, Turns

# Each admission costs a sampler a pass of its own, so turns that are ready wait for this share of those under way.
_TURNOVER = 1 / 4
_SECONDS_FOR_STRAGGLERS = 0.005

# An episode waits for a turn of at most so many tokens after these, or for work in its tools' thread.
_Wait = tuple[list[int], int] | Callable[[], Any]
_Course = Generator[_Wait, Any, Completion]


class Tokens:
    """Turns a model's tokens into calls, and tools' results into its tokens."""

    def __init__(self, model: ModelSource, prompts: PromptFormat) -> None:
        self._tokenizer, self._prompts, self.context = model.tokenizer, prompts, model.context_length
        conventions = prompts.conventions(model.tokenizer)
        require(
            conventions.response_template,
            "the form in which this model calls a tool is not known. Give its tokenizer a response_template, or use a "
            "chat template that shows tool calls; see docs/agents.md",
        )
        self.bridge = Bridge(conventions.template, conventions.tool_form, model.end_tokens)
        self.marks = control_tokens(conventions.template)

    def rendered(self, problem: Problem) -> Problem:
        return self._prompts.rendered([problem], self._tokenizer)[0]

    def text_of(self, turn: Completion) -> str:
        ids = turn.token_ids.tolist()[: None if turn.truncated else -1]
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


class _Joints:
    """Reads the turns and writes the results of one problem. Its episodes often repeat them, so both are cached."""

    def __init__(self, bridge: Bridge, problem: Problem) -> None:
        arguments = template_arguments(problem.request) | problem.condition.template_arguments
        self.after = cache(partial(bridge.after, chat=problem.messages, tools=problem.tools, **arguments))
        self.calls_in = cache(partial(_calls_in, problem))


def _course(tokens: Tokens, joints: _Joints, episode: Episode, problem: Problem, cap: int) -> _Course:
    """One episode from its start to its end. `cap` covers all that follows its prompt."""
    if episode.has_environment and (opened := (yield episode.begin)).messages != problem.messages:
        problem = tokens.rendered(opened)
    limit = min(filter(None, [len(problem.prompt_ids) + cap, tokens.context]))
    require(len(problem.prompt_ids) < limit, "the text from the environment's reset fills the model's context")
    ids, before, own = list(problem.prompt_ids), problem.prompt, list[Completion]()
    is_sampled = [False] * len(ids)
    while not episode.ending:
        turn = yield ids, limit - len(ids)
        while turn.truncated and len(so_far := ids + turn.token_ids.tolist()) < limit:  # it was given less room
            turn = turn.followed_by((yield so_far, limit - len(so_far)))
        text = tokens.text_of(turn)
        calls = joints.calls_in(text, before)
        episode.note(Turn(text, len(ids), len(turn.token_ids)), calls, turn.truncated)
        own.append(turn)
        ids, is_sampled = ids + turn.token_ids.tolist(), is_sampled + [True] * len(turn.token_ids)
        if not episode.ending and (uses := (yield partial(episode.run, calls or []))) and not episode.ending:
            before, bridge = joints.after(tuple((use.name, use.result) for use in uses))
            if len(ids) + len(bridge) >= limit:
                episode.cut_off()
            else:
                ids, is_sampled = ids + bridge, is_sampled + [False] * len(bridge)
    token_ids, log_probs = torch.cat([each.token_ids for each in own]), torch.cat([each.log_probs for each in own])
    transcript = (yield partial(episode.transcript, token_ids.tolist())) if episode.is_scored else episode.transcript()
    played = Played(transcript, np.array(ids, np.int64), np.array(is_sampled))
    return Completion(token_ids, log_probs, transcript.is_cut_off, played)


def _calls_in(problem: Problem, text: str, before: str) -> list[Call] | None:
    assert problem.response_template
    try:
        return calls_in(text, before, problem.response_template, problem.tools)
    except Malformed:
        return None


class SampledEpisodes(Turns):
    """Each episode goes on as soon as its own tools have answered. One that was void has None in `completions`.

    `wanted` has each episode's request, and its number among that request's samples.
    """

    def __init__(
        self, tokens: Tokens, episodes: Sequence[Episode], wanted: Sequence[tuple[Request, int]], cap: int
    ) -> None:
        self._episodes, self._wanted = episodes, wanted
        self.count = len(wanted)
        self.completions: list[Completion | None] = [None] * self.count
        self.finished = 0
        self._ready: deque[NextTurn] = deque()
        self._unsent: dict[int, Callable[[], Any]] = {}
        self._at_tools: dict[int, Future[Any]] = {}
        self._answered: SimpleQueue[int] = SimpleQueue()
        self._courses: list[_Course] = []
        self._has_begun: set[int] = set()
        joints: dict[int, _Joints] = {}
        for place, (episode, (request, _)) in enumerate(zip(episodes, wanted, strict=True)):
            assert request.problem
            own = joints[id(request)] = joints.get(id(request)) or _Joints(tokens.bridge, request.problem)
            own_cap = min(request.decoding.max_tokens, cap) if request.decoding else cap
            self._courses.append(_course(tokens, own, episode, request.problem, own_cap))
            self._advance(place, None)
        self._send()
        while self._at_tools:  # a sampler must know the longest prompt, to which a reset may add
            self._collect(timeout=None)
        self.longest = max((len(each.request.prompt_ids) + each.room for each in self._ready), default=1)

    @property
    def is_over(self) -> bool:
        return self.finished == self.count

    def take(self, most: int, under_way: int) -> list[NextTurn]:
        self._send()
        self._collect(timeout=0)
        while not (under_way or self._ready) and self._at_tools:
            self._collect(timeout=None)
        while not under_way and self._at_tools and self._collect(_SECONDS_FOR_STRAGGLERS):
            pass
        if self._at_tools and len(self._ready) < min(_TURNOVER * under_way, most):
            return []
        taken = [self._ready.popleft() for _ in range(min(most, len(self._ready)))]
        self._has_begun.update(each.episode for each in taken)
        return taken

    def give(self, turn: NextTurn, completion: Completion) -> bool:
        self._advance(turn.episode, completion)
        return not self._episodes[turn.episode].ending

    def close(self) -> None:
        for future in self._at_tools.values():
            future.cancel()
        for episode in self._episodes:
            episode.session.close()

    def _collect(self, timeout: float | None) -> bool:
        """Whether any episode's tools had answered by then."""
        try:
            places = [self._answered.get(timeout != 0, timeout)]
        except Empty:
            return False
        for place in places + [self._answered.get() for _ in range(self._answered.qsize())]:
            try:
                self._advance(place, self._at_tools.pop(place).result())
            except Void:
                self.finished += 1
        self._send()
        return True

    def _send(self) -> None:
        """Work goes out together, since each thread that wakes takes Python's lock from the sampler for a while."""
        unsent, self._unsent = self._unsent, {}
        for place, work in unsent.items():
            self._at_tools[place] = self._episodes[place].session.submit(work)
            self._at_tools[place].add_done_callback(partial(self._note_answer, place))

    def _note_answer(self, place: int, _: Future[Any]) -> None:
        self._answered.put(place)

    def _advance(self, place: int, sent: Any) -> None:
        try:
            wait = self._courses[place].send(sent)
        except StopIteration as end:
            self.completions[place], self.finished = end.value, self.finished + 1
            return
        if callable(wait):
            self._unsent[place] = wait
            return
        (ids, room), (request, sample) = wait, self._wanted[place]
        seed = derive_seed("turn", request.seed, sample, len(ids))
        turn = NextTurn(place, replace(request, prompt_ids=ids, count=1, seed=seed), room)
        # One that has begun goes first, while the sampler still has its cache.
        (self._ready.appendleft if place in self._has_begun else self._ready.append)(turn)
