"""Draws responses a token at a time. Finished rows leave the batch, and waiting ones take their places."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch

from crt_lightning.base.errors import require
from crt_lightning.sampling.interface import Completion, NextTurn, Turns
from crt_lightning.sampling.torch.batches import Batch, Prompt
from crt_lightning.sampling.torch.drawing import Penalties, draw_tokens
from crt_lightning.sampling.torch.kv_cache import Kept
from crt_lightning.settings.decoding import Decoding

# Dropping rows moves the cache, and adding some takes a pass of its own, so both wait for this share to finish.
_TURNOVER = 1 / 12


@dataclass(frozen=True)
class Row:
    """One response. Its random numbers depend on `seed` alone, and not on the batch or the cap."""

    prompt_ids: Prompt
    seed: tuple[int, int]
    max_tokens: int
    drawn_ids: Prompt = ()  # of a response that is read again; they count towards `max_tokens`
    kept: Kept | None = None  # of its prompt's beginning

    @property
    def room(self) -> int:
        return self.max_tokens - len(self.drawn_ids)

    def uniforms(self) -> np.ndarray:
        return np.random.default_rng(self.seed).random(self.max_tokens)[len(self.drawn_ids) :]


class Waiting(ABC):
    """The rows that `decode` works through, each under a number. None has room for more than `cap` tokens."""

    cap: int

    @abstractmethod
    def take(self, most: int, under_way: int) -> dict[int, Row]:
        """If none are `under_way`, an empty answer ends the decoding."""

    @abstractmethod
    def give(self, number: int, completion: Completion, keep: Callable[[], Kept | None]) -> None:
        """`keep` copies the row's cache, for a later row that goes on from it."""


class Listed(Waiting):
    """Rows that are all known from the start."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self.cap = enumerate(rows), max(row.room for row in rows)
        self.completions: dict[int, Completion] = {}

    def take(self, most: int, under_way: int) -> dict[int, Row]:
        return dict(islice(self._rows, most))

    def give(self, number: int, completion: Completion, keep: Callable[[], Kept | None]) -> None:
        self.completions[number] = completion


class OfEpisodes(Waiting):
    """While an episode's tools run, its cache waits outside the batch, as long as all such fit in `room` positions."""

    def __init__(self, turns: Turns, cap: int, room: int) -> None:
        self._turns, self.cap, self._room = turns, cap, room
        self._taken: dict[int, NextTurn] = {}
        self._kept: dict[int, Kept] = {}

    def take(self, most: int, under_way: int) -> dict[int, Row]:
        # Neighbours share the beginnings of their prompts.
        taken = sorted(self._turns.take(most, under_way), key=lambda turn: tuple(turn.request.prompt_ids))
        self._taken |= {turn.episode: turn for turn in taken}
        rows = {}
        for turn in taken:
            kept = self._kept.pop(turn.episode, None)
            self._room += kept.length if kept else 0
            rows[turn.episode] = Row(tuple(turn.request.prompt_ids), (turn.request.seed, 0), turn.room, kept=kept)
        return rows

    def give(self, number: int, completion: Completion, keep: Callable[[], Kept | None]) -> None:
        turn = self._taken.pop(number)
        fits = len(turn.request.prompt_ids) + len(completion.token_ids) <= self._room
        if self._turns.give(turn, completion) and fits and (kept := keep()):
            self._kept[number], self._room = kept, self._room - kept.length


def decode(
    batch: Batch,
    waiting: Waiting,
    seats: int,
    decoding: Decoding,
    end_tokens: Sequence[int],
    count: Callable[[int, int], None],
) -> None:
    """At most `seats` rows are decoded together. `count` hears of the responses and the tokens that each step adds."""
    cap = waiting.cap
    uniforms, tokens = np.zeros((seats, cap)), np.zeros((seats, cap), dtype=np.int64)
    log_probs, (places, steps, caps) = np.zeros((seats, cap), np.float32), np.zeros((3, seats), dtype=np.int64)
    seated, going = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=bool)  # for each row of the batch
    penalties = Penalties(decoding)
    filters = decoding.temperature, decoding.top_p, decoding.top_k, decoding.min_p
    while True:
        has_room = len(seated) < seats and (batch.takes_rows_under_way or not len(seated))
        if has_room and (taken := waiting.take(seats - len(seated), int(going.sum()))):
            new, free = list(taken.values()), np.setdiff1d(np.arange(seats), seated)[: len(taken)]
            for place, seat, row in zip(taken, free, new, strict=True):
                places[seat], steps[seat], caps[seat], uniforms[seat, : row.room] = place, 0, row.room, row.uniforms()
            batch.add([row.prompt_ids + row.drawn_ids for row in new], [row.kept for row in new])
            penalties.add_rows([row.prompt_ids for row in new], [row.drawn_ids for row in new], batch.logits)
            seated, going = np.append(seated, free), np.append(going, np.ones(len(new), dtype=bool))
        if not len(seated):
            return

        chances = torch.as_tensor(uniforms[seated, steps[seated]], device=batch.logits.device)
        drawn, scores = draw_tokens(penalties.applied_to(batch.logits), chances, *filters)
        penalties.count(drawn)
        live, ids, values = seated[going], drawn.cpu().numpy()[going], scores.cpu().numpy()[going]
        require(not np.isnan(values).any(), "the model's output is not finite, so it cannot be sampled from")
        tokens[live, steps[live]], log_probs[live, steps[live]] = ids, values
        steps[seated] += 1
        ended = (ids[:, None] == end_tokens).any(1)
        finished = ended | (steps[live] == caps[live])
        for at, has_ended in zip(np.flatnonzero(going)[finished], ended[finished], strict=True):
            own_ids, own_scores = (
                torch.tensor(table[seated[at], : steps[seated[at]]]) for table in (tokens, log_probs)
            )
            completion = Completion(own_ids, own_scores, truncated=not has_ended)
            waiting.give(int(places[seated[at]]), completion, partial(batch.copy_of, int(at)))
        going[going] = ~finished
        count(int(finished.sum()), len(live))

        # Finished rows go on until they are dropped, but the cache has no room for one that is past its cap.
        if (~going).mean() >= _TURNOVER or (steps[seated] == caps[seated]).any():
            kept = np.flatnonzero(going)
            batch.keep(kept)
            penalties.keep(kept)
            seated, going, drawn = seated[kept], going[kept], drawn[kept]
        if len(seated):
            batch.advance(drawn)
