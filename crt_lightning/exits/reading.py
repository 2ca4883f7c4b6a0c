"""Turns the original model's responses into `Thought`s, by forcing an answer at their boundaries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import median_low, mode

import numpy as np
import torch

from crt_lightning.base.errors import require
from crt_lightning.collect.collector import Collector
from crt_lightning.core.problem import Problem
from crt_lightning.evaluation.thinking import Reasoning
from crt_lightning.exits.cues import BOX, cue_in, kind_of_ending, usual_endings
from crt_lightning.exits.thought import Thought
from crt_lightning.grading import Verdict
from crt_lightning.grading.interface import attempt_at
from crt_lightning.rollouts import Response
from crt_lightning.sampling import Completion, Decoding
from crt_lightning.settings.run import ModelSettings

_MOST_EXITS, _LONGEST_ANSWER, _MOST_REOPENINGS = 32, 32, 6
_BY_CHANCE = math.log(0.5)
_ENOUGH_RIGHT = 8


@dataclass(frozen=True)
class _Draft:
    """`end` is the place of the closing among the response's tokens, or their number if it has none."""

    problem: Problem
    response: Response
    ids: list[int]
    end: int


class Reader:
    """For one step. `tokens_drawn` counts all that it has had the policy sample, beyond the step's own responses."""

    def __init__(self, collector: Collector, step: int, reasoning: Reasoning, settings: ModelSettings) -> None:
        self._collector, self._step, self._reasoning, self._grader = collector, step, reasoning, settings.grader
        self._served, self._is_cap_ours = settings.served_decoding, not settings.has_productions_cap
        self._closing = reasoning.encode(reasoning.tags[1])
        self._text_of = cache(lambda token: reasoning.decode([token]))
        self.tokens_drawn = 0

    def thoughts(self, problems: Sequence[Problem], responses: Sequence[Response]) -> list[Thought]:
        """They have no slice, no side and none of the original's probabilities yet."""
        closed = [each for each in map(self._draft, problems, responses) if 0 < each.end < len(each.ids)]
        endings = usual_endings([self._text_of(each.ids[each.end - 1]) for each in closed])
        drafts = [*map(self._draft, problems, self._thought_through(problems, responses))]
        attempts = [attempt_at(each.problem, each.response.text) for each in drafts]
        own = [cue_in(each, self._reasoning.tags[1], self._grader.extract) for each in attempts]
        usual = mode([*filter(None, own)] or [BOX])
        cues = [
            (cue or usual).split([self._grader.extract(each) or each.gold, each.gold], self._reasoning.encode)
            for cue, each in zip(own, attempts, strict=True)
        ]
        forced, room = [self._closing + ids for ids, _ in cues], min(max(most for _, most in cues), _LONGEST_ANSWER)
        places = [self._places(each, endings, len(cue) + room) for each, cue in zip(drafts, forced, strict=True)]
        usual_answer = median_low([len(each.ids) - each.end for each in closed] or [len(forced[0]) + room])
        correct = self._exits(drafts, places, forced, room)
        return [self._thought(*each, usual_answer) for each in zip(drafts, places, correct, strict=True)]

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
            further = self._continued(f"going on, pass {turn + 1}", asked, replace(self._served, max_tokens=room))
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
        """Its boundaries and then its own closing, as far as the cap leaves room for an exit."""
        if (start := self._reasoning.start(draft.problem.prompt, draft.ids, draft.response.text)) is None:
            return np.zeros(0, np.int64)
        places = [
            at for at in range(start + 1, draft.end) if kind_of_ending(self._text_of(draft.ids[at - 1])) in endings
        ]
        places += [draft.end] * (draft.end < len(draft.ids))
        return np.array([at for at in places if at + exit_length <= self._served.max_tokens], np.int64)

    def _exits(
        self, drafts: Sequence[_Draft], all_places: Sequence[np.ndarray], forced: Sequence[list[int]], room: int
    ) -> list[np.ndarray]:
        """Whether the forced answer at each place is right. Of many, only some are tried, and stand for the others."""
        tried = [np.unique(np.linspace(0, len(each) - 1, min(len(each), _MOST_EXITS)).round()) for each in all_places]
        exits = [
            (draft, int(places[int(index)]), cue)
            for draft, places, cue, indices in zip(drafts, all_places, forced, tried, strict=True)
            for index in indices
        ]
        asked = [
            replace(_followed_by(draft.problem, draft.ids[:place] + cue), request={}) for draft, place, cue in exits
        ]
        answers = self._continued("forcing answers", asked, Decoding(room, temperature=0.0))
        endings = [
            [Completion(torch.tensor(cue + answer.token_ids.tolist()), answer.log_probs, answer.truncated)]
            for (*_, cue), answer in zip(exits, answers, strict=True)
        ]
        graded = self._collector.graded([draft.problem for draft, *_ in exits], endings)
        verdicts = iter(response.verdict is Verdict.CORRECT for (response,) in graded.responses)
        return [
            between_neighbours(len(places), indices, np.array([next(verdicts) for _ in indices], float))
            for places, indices in zip(all_places, tried, strict=True)
        ]

    def _thought(self, draft: _Draft, places: np.ndarray, correct: np.ndarray, usual_answer: int) -> Thought:
        """An exit is handed the answer's form and is greedy. So is one at the end, or that would look like a gain."""
        prompt, answer_length = draft.problem.prompt_ids, len(draft.ids) - draft.end or usual_answer
        is_early, was_right = places < draft.end, draft.response.verdict is Verdict.CORRECT
        boundaries = places[is_early]
        return Thought(
            problem_id=draft.problem.id,
            slice="",
            is_for_guard=False,
            is_cut_off=draft.response.truncated and self._is_cap_ours,
            was_right=was_right,
            prompt_length=len(prompt),
            closing=self._closing[0],
            answer_length=answer_length,
            token_ids=np.array(prompt + draft.ids, np.int64),
            boundaries=boundaries + len(prompt),
            correct=np.append(correct[is_early], was_right or correct[~is_early].any()),
            lengths=np.append(boundaries + answer_length, len(draft.ids)).astype(float),
            original=np.zeros(0),
        )

    def _continued(self, purpose: str, problems: Sequence[Problem], decoding: Decoding) -> list[Completion]:
        drawn = self._collector.continued(purpose, self._step, problems, decoding)
        self.tokens_drawn += sum(len(each.token_ids) for each in drawn)
        return drawn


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
        "EarlyExits has too few thoughts both to train on and to guard by. Raise its reading_steps",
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
