"""Finds the reasoning among a response's tokens, and ends it early. It needs nothing special of a sampler."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from transformers import PreTrainedTokenizerBase

from crt_lightning.base.seeds import derive_seed
from crt_lightning.core.condition import RECHECK, Condition
from crt_lightning.core.problem import Problem
from crt_lightning.sampling import Completion, Decoding, Request

# The first pass goes this far past a budget, which leaves room for the opening tag.
_ROOM_FOR_OPENING = 8

Draw = Callable[[Sequence[Request], Decoding], list[list[Completion]]]


@dataclass(frozen=True)
class Reasoning:
    """`tags` open and close it. A prompt may end with the opening one."""

    tokenizer: PreTrainedTokenizerBase
    tags: tuple[str, str]

    def length(self, prompt: str, completion: Completion) -> int:
        """The tokens between the tags, as vLLM counts them."""
        ids = completion.token_ids[: None if completion.truncated else -1].tolist()
        text = self.decode(ids)
        start = self.start(prompt, ids, text)
        if self.tags[1] not in text:
            return 0 if start is None else len(ids) - start
        if (closing := self._own_tokens[1]) in ids:
            end = len(ids) - 1 - ids[::-1].index(closing)
        else:
            end = len(ids) - _fewest(len(ids), lambda count: self.tags[1] in self.decode(ids[-count:]))
        return max(end - (start or 0), 0)

    def start(self, prompt: str, ids: list[int], text: str) -> int | None:
        """The place of its first token. None if nothing opens it."""
        if prompt.rstrip().endswith(self.tags[0]):
            return 0
        if (opening := self._own_tokens[0]) in ids:
            return ids.index(opening) + 1
        if self.tags[0] not in text:
            return None
        return _fewest(len(ids), lambda count: self.tags[0] in self.decode(ids[:count]))

    def cut(self, condition: Condition, prompt: str, ids: list[int]) -> tuple[int, int] | None:
        """The tokens to keep, and those after them that a server would have drawn. None if the reasoning may stand."""
        if (start := self.start(prompt, ids, self.decode(ids))) is None:
            return None
        if condition.thinking_budget is not None:
            kept = start + condition.thinking_budget
            # A closing of several tokens that has begun within the budget may finish.
            reach = kept + len(self.encode(self.tags[1])) - 1
            return (kept, 0) if len(ids) > kept and self.tags[1] not in self.decode(ids[start:reach]) else None
        thought = ids[start:]
        if not (found := RECHECK.search(self.decode(thought).partition(self.tags[1])[0])):
            return None
        first, last = (self._tokens_covering(thought, place) for place in (found.start() + 1, found.end()))
        # A token such as ".\n\n" belongs to the sentence before it.
        kept = first if len(self.decode(thought[: first - 1])) < found.start() and first < last else first - 1
        return start + kept, last - kept

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def _own_tokens(self) -> list[int | None]:
        """Most reasoning models have one for each tag, which saves a search."""
        return [self.tokenizer.get_vocab().get(tag) for tag in self.tags]

    def _tokens_covering(self, ids: list[int], characters: int) -> int:
        return _fewest(len(ids), lambda count: len(self.decode(ids[:count])) >= characters)


def reasoning_by_source(
    tokenizer: PreTrainedTokenizerBase, tags: Mapping[str, tuple[str, str]]
) -> dict[str, Reasoning]:
    """Sources with the same tags share one, since each reads the whole vocabulary."""
    shared = {pair: Reasoning(tokenizer, pair) for pair in tags.values()}
    return {source: shared[pair] for source, pair in tags.items()}


def _fewest(most: int, is_enough: Callable[[int], bool]) -> int:
    """From 1 to `most`. It tries small counts first, since decoding a whole response again and again is slow."""
    upper = 1
    while upper < most and not is_enough(upper):
        upper *= 2
    return bisect_left(range(min(upper, most)), True, lo=upper // 2 + 1, key=is_enough)


@dataclass
class Steered:
    """A response whose reasoning may have been ended for it. The forced tokens are in it, and the discarded are not."""

    problem: Problem
    completion: Completion
    forced: int = 0
    discarded: int = 0

    def end_reasoning(self, kept: int, discarded: int, ending: list[int], cap: int) -> None:
        ids = torch.cat([self.completion.token_ids[:kept], torch.tensor(ending)])[:cap]
        self.completion = Completion(ids, torch.zeros(len(ids)), truncated=True)
        self.forced, self.discarded = len(ids) - kept, discarded

    def extend(self, more: Completion) -> None:
        ids = torch.cat([self.completion.token_ids, more.token_ids])
        self.completion = Completion(ids, torch.zeros(len(ids)), more.truncated)


def draw_steered(
    draw: Draw,
    problems: Sequence[Problem],
    requests: Sequence[Request],
    settings: Decoding,
    condition: Condition,
    reasoning: Mapping[str, Reasoning],
    plain: list[list[Completion]] | None = None,
) -> list[list[Steered]]:
    """The first pass has the seeds of a plain evaluation, so that both begin alike and differ only by the cut.

    If that evaluation's responses are at hand as `plain`, their beginnings are not drawn again.
    """
    cap, budget = settings.max_tokens, condition.thinking_budget
    first = settings if budget is None else replace(settings, max_tokens=min(cap, budget + _ROOM_FOR_OPENING))
    begun = [[each.cut_at(first.max_tokens) for each in group] for group in plain] if plain else draw(requests, first)
    groups = [[Steered(problem, each) for each in group] for problem, group in zip(problems, begun, strict=True)]
    if not condition.cuts_thinking:
        return groups
    going = {
        (request.seed, place): response
        for request, group in zip(requests, groups, strict=True)
        for place, response in enumerate(group)
    }
    of_row = {request.seed: request.decoding for request in requests}
    caps = {key: (of_row[key[0]] or settings).max_tokens for key in going}
    while True:
        for key, each in going.items():
            ids, own = each.completion.token_ids.tolist(), reasoning[each.problem.source]
            if not each.forced and (cut := own.cut(condition, each.problem.prompt, ids)):
                each.end_reasoning(*cut, own.encode(condition.thinking_end or own.tags[1]), caps[key])
        so_far = {key: each.completion.token_ids.tolist() for key, each in going.items() if each.completion.truncated}
        going = {key: going[key] for key, ids in so_far.items() if len(ids) < caps[key]}
        if not going:
            return groups
        further = [
            Request(
                each.problem.prompt_ids + so_far[key],
                1,
                derive_seed("answer", *key, len(so_far[key])),
                (rows := of_row[key[0]]) and replace(rows, max_tokens=caps[key] - len(so_far[key])),
            )
            for key, each in going.items()
        ]
        # One cap serves a whole pass. A shorter response that reaches it goes on in the next.
        room = cap - max(len(so_far[key]) for key in going)
        for each, (more,) in zip(going.values(), draw(further, replace(settings, max_tokens=room)), strict=True):
            each.extend(more)
