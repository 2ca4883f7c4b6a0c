"""Turns the original model's responses into `Thought`s, by forcing an answer at their boundaries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import median_low

import numpy as np
import torch

from crt_lightning.base.errors import require
from crt_lightning.collect.collector import Collector
from crt_lightning.core.problem import Problem
from crt_lightning.evaluation.thinking import Reasoning
from crt_lightning.exits.branches import Exit, Tree
from crt_lightning.exits.cues import cue_in, kind_of_ending, usual_cue, usual_endings
from crt_lightning.exits.learner import Learner
from crt_lightning.exits.thought import Thought
from crt_lightning.grading import Verdict
from crt_lightning.grading.interface import attempt_at
from crt_lightning.rollouts import Response
from crt_lightning.sampling import Completion
from crt_lightning.settings.run import ModelSettings

_MOST_EXITS, _LONGEST_ANSWER, _MOST_REOPENINGS = 32, 32, 6
_BY_CHANCE = math.log(0.5)
_ENOUGH_RIGHT = 8
_MOST_CUT_OFF = 0.5


@dataclass(frozen=True)
class _Draft:
    """`end` is the place of the closing among the response's tokens, or their number if it has none."""

    problem: Problem
    response: Response
    ids: list[int]
    end: int

    @property
    def is_right(self) -> bool:
        return self.response.verdict is Verdict.CORRECT


class Reader:
    """For one step. `tokens_drawn` counts what the policy has sampled beyond the step's own responses.

    `tokens_fed` counts those of the exits, which are not sampled.
    """

    def __init__(
        self, collector: Collector, step: int, reasoning: Reasoning, settings: ModelSettings, end_tokens: Sequence[int]
    ) -> None:
        self._collector, self._step, self._reasoning, self._grader = collector, step, reasoning, settings.grader
        self._served, self._is_cap_ours = settings.served_decoding, not settings.has_productions_cap
        self._closing, self._end_tokens = reasoning.encode(reasoning.tags[1]), end_tokens
        self._text_of = cache(lambda token: reasoning.decode([token]))
        self.tokens_drawn = self.tokens_fed = 0

    def thoughts(
        self, problems: Sequence[Problem], responses: Sequence[Response], learner: Callable[[], Learner]
    ) -> list[Thought]:
        """They have no slice and no side yet. `learner` is called once all sampling is done."""
        closed = [each for each in map(self._draft, problems, responses) if 0 < each.end < len(each.ids)]
        endings = usual_endings([self._text_of(each.ids[each.end - 1]) for each in closed])
        drafts = [*map(self._draft, problems, self._thought_through(problems, responses))]
        cues = self._cues(drafts)
        lengths = [len(forced + answer) + 1 for forced, answer in cues]
        usual_answer = median_low([len(each.ids) - each.end for each in closed] or lengths)
        places = [self._places(each, endings, length) for each, length in zip(drafts, lengths, strict=True)]
        exits = [[Exit(int(at), *cue) for at in own[_tried(len(own))]] for own, cue in zip(places, cues, strict=True)]
        trees = [
            Tree(self._unread(draft, own, usual_answer), tried)
            for draft, own, tried in zip(drafts, places, exits, strict=True)
        ]
        self.tokens_fed += sum(len(each.ids) for tree in trees for each in tree.exits)
        scores, answers = zip(*learner().read(trees, f"step {self._step}: reading the exits"), strict=True)
        verdicts = self._are_right(problems, trees, answers)
        return [
            _with_exits(replace(tree.thought, original=original), between_neighbours(len(own), _tried(len(own)), right))
            for tree, own, original, right in zip(trees, places, scores, verdicts, strict=True)
        ]

    def _cues(self, drafts: Sequence[_Draft]) -> list[tuple[list[int], list[int]]]:
        """For each, the tokens to force and a draft of the answer: its own, if that is right, or else the gold."""
        attempts = [attempt_at(each.problem, each.response.text) for each in drafts]
        own = [cue_in(each, self._reasoning.tags[1], self._grader.extract) for each in attempts]
        usual, cues = usual_cue(own, [each.response for each in attempts], self._reasoning.tags[1]), []
        for draft, attempt, cue in zip(drafts, attempts, own, strict=True):
            right = (draft.is_right and self._grader.extract(attempt)) or attempt.gold
            forced, answer = (cue or usual).split(right, self._reasoning.encode)
            cues.append((self._closing + forced, answer[: _LONGEST_ANSWER - 1]))
        return cues

    def _thought_through(self, problems: Sequence[Problem], responses: Sequence[Response]) -> list[Response]:
        """A thought that closed against the odds goes on, or we would never learn what going on there is worth."""
        drawn = [Completion(each.token_ids, each.log_probs, each.truncated) for each in responses]
        caps = [self._served.for_request(each.request).max_tokens for each in problems]
        reopenings, going, changed = [0] * len(drawn), list(range(len(drawn))), set()
        for turn in range(self._served.max_tokens):
            for place in going:
                if (end := self._closed_by_chance(drawn[place])) and reopenings[place] < _MOST_REOPENINGS:
                    drawn[place], reopenings[place] = drawn[place].cut_at(end), reopenings[place] + 1
            if not (going := [at for at in going if drawn[at].truncated and len(drawn[at].token_ids) < caps[at]]):
                break
            # One cap serves a whole pass. A shorter response that reaches it goes on in the next.
            room = self._served.max_tokens - max(len(drawn[place].token_ids) for place in going)
            asked = [_followed_by(problems[place], drawn[place].token_ids.tolist()) for place in going]
            decoding = replace(self._served, max_tokens=room)
            further = self._collector.continued(f"going on, pass {turn + 1}", self._step, asked, decoding)
            self.tokens_drawn += sum(len(each.token_ids) for each in further)
            for place, more in zip(going, further, strict=True):
                drawn[place] = drawn[place].followed_by(more).cut_at(caps[place])
            changed.update(going)
        places = sorted(changed)
        graded = self._collector.graded([problems[at] for at in places], [[drawn[at]] for at in places]).responses
        newer = {place: response for place, (response,) in zip(places, graded, strict=True)}
        return [newer.get(place, response) for place, response in enumerate(responses)]

    def _closed_by_chance(self, drawn: Completion) -> int | None:
        """The place of such a closing. Greedy decoding would only close again."""
        ids = drawn.token_ids.tolist()
        end = closing_in(ids, self._closing)
        return end if end < len(ids) and self._served.temperature and drawn.log_probs[end] < _BY_CHANCE else None

    def _draft(self, problem: Problem, response: Response) -> _Draft:
        ids = response.token_ids.tolist()
        return _Draft(problem, response, ids, closing_in(ids, self._closing))

    def _places(self, draft: _Draft, endings: set[str], exit_length: int) -> np.ndarray:
        """Its boundaries and then its own closing, as far as the cap leaves room for an exit. The prompt counts."""
        if (start := self._reasoning.start(draft.problem.prompt, draft.ids, draft.response.text)) is None:
            return np.zeros(0, np.int64)
        places = [
            at for at in range(start + 1, draft.end) if kind_of_ending(self._text_of(draft.ids[at - 1])) in endings
        ]
        places += [draft.end] * (draft.end < len(draft.ids))
        within_cap = [at for at in places if at + exit_length <= self._served.max_tokens]
        return np.array(within_cap, np.int64) + len(draft.problem.prompt_ids)

    def _are_right(
        self, problems: Sequence[Problem], trees: Sequence[Tree], answers: Sequence[list[list[int]]]
    ) -> list[np.ndarray]:
        """The exits of one thought give few distinct answers, and each of those is graded once."""

        def ending(ids: tuple[int, ...]) -> Completion:
            return Completion(torch.tensor(ids), torch.zeros(len(ids)), truncated=ids[-1] not in self._end_tokens)

        endings = [
            [(*each.forced, *answer) for each, answer in zip(tree.exits, own, strict=True)]
            for tree, own in zip(trees, answers, strict=True)
        ]
        distinct = list(dict.fromkeys((at, ids) for at, own in enumerate(endings) for ids in own))
        graded = self._collector.graded([problems[at] for at, _ in distinct], [[ending(ids)] for _, ids in distinct])
        verdicts = {key: each.verdict for key, (each,) in zip(distinct, graded.responses, strict=True)}
        return [
            np.array([verdicts[at, ids] is Verdict.CORRECT for ids in own], float) for at, own in enumerate(endings)
        ]

    def _unread(self, draft: _Draft, places: np.ndarray, usual_answer: int) -> Thought:
        """With neither the verdicts of its exits nor the original's probabilities."""
        prompt, answer_length = draft.problem.prompt_ids, len(draft.ids) - draft.end or usual_answer
        boundaries = places[places < len(prompt) + draft.end]
        return Thought(
            problem_id=draft.problem.id,
            slice="",
            is_for_guard=False,
            is_cut_off=draft.response.truncated and self._is_cap_ours,
            was_right=draft.is_right,
            prompt_length=len(prompt),
            closing=self._closing[0],
            answer_length=answer_length,
            token_ids=np.array(prompt + draft.ids, np.int64),
            boundaries=boundaries,
            correct=np.zeros(0),
            lengths=np.append(boundaries - len(prompt) + answer_length, len(draft.ids)).astype(float),
            original=np.zeros(0),
        )


def _tried(count: int) -> np.ndarray:
    """Of many boundaries, only some get an exit, and stand for the others."""
    return np.unique(np.linspace(0, count - 1, min(count, _MOST_EXITS)).round()).astype(np.int64)


def _with_exits(thought: Thought, correct: np.ndarray) -> Thought:
    """An exit is handed the answer's form and is greedy. So is one at the end, or that would look like a gain."""
    early, at_end = np.split(correct, [len(thought.boundaries)])
    return replace(thought, correct=np.append(early, thought.was_right or at_end.any()))


def why_too_few_end(cut_off: float) -> str | None:
    """From the share of responses that the cap cuts off. Only the others hold the model to its way of answering."""
    if cut_off <= _MOST_CUT_OFF:
        return None
    return f"the cap cuts off {cut_off:.0%} of the responses, and exits would teach the model to close but not to end"


def require_useful_exits(thoughts: Sequence[Thought], is_last: bool) -> None:
    """As soon as there are enough to tell, since reading the rest could take hours."""
    right = sum(each.correct[-1] for each in thoughts)
    if not (is_last or right >= _ENOUGH_RIGHT):
        return
    advice = "Take methods/crt_steady, or give the prompt under which the model thinks"
    require(any(len(each.boundaries) for each in thoughts), f"EarlyExits found no thought to close sooner. {advice}")
    require(
        any(each.correct[:-1].any() for each in thoughts),
        f"EarlyExits: no forced answer was right, where {right:.0f} of {len(thoughts)} whole responses were. An answer "
        f"must have at most {_LONGEST_ANSWER} tokens. {advice}",
    )
    of_guard = {each.problem_id for each in thoughts if each.is_for_guard}
    require(
        not is_last or (len(of_guard) > 1 and not all(each.is_for_guard for each in thoughts)),
        "EarlyExits has too few thoughts both to train on and to guard by. Raise its batches",
    )


def closing_in(ids: list[int], closing: list[int]) -> int:
    """The place at which it first begins, or else the number of tokens."""
    starts = (place for place, token in enumerate(ids) if token == closing[0])
    return next((place for place in starts if ids[place : place + len(closing)] == closing), len(ids))


def between_neighbours(count: int, tried: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """For each of `count` boundaries. One that was not `tried` is right only if its neighbours on both sides were."""
    return np.floor(np.interp(np.arange(count), tried, correct)) if count else correct


def _followed_by(problem: Problem, ids: list[int]) -> Problem:
    return replace(problem, prompt_ids=problem.prompt_ids + ids)
