"""Draws responses a token at a time. Finished rows leave the batch, and waiting ones take their places."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from crt_lightning.base.errors import require
from crt_lightning.sampling.interface import Completion
from crt_lightning.sampling.torch.batches import Batch, Prompt
from crt_lightning.sampling.torch.drawing import Penalties, draw_tokens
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

    @property
    def room(self) -> int:
        return self.max_tokens - len(self.drawn_ids)

    def uniforms(self) -> np.ndarray:
        return np.random.default_rng(self.seed).random(self.max_tokens)[len(self.drawn_ids) :]


def decode(
    batch: Batch,
    rows: Sequence[Row],
    seats: int,
    decoding: Decoding,
    end_tokens: Sequence[int],
    count: Callable[[int, int], None],
) -> list[Completion]:
    """At most `seats` rows are decoded together. `count` hears of the responses and the tokens that each step adds."""
    cap = max(row.room for row in rows)
    uniforms, tokens = np.zeros((seats, cap)), np.zeros((seats, cap), dtype=np.int64)
    log_probs, (places, steps, caps) = np.zeros((seats, cap), np.float32), np.zeros((3, seats), dtype=np.int64)
    seated, going = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=bool)  # for each row of the batch
    completions: dict[int, Completion] = {}
    penalties, admitted = Penalties(decoding), 0
    filters = decoding.temperature, decoding.top_p, decoding.top_k, decoding.min_p
    while len(completions) < len(rows):
        if admitted < len(rows) and len(seated) < seats and (batch.takes_rows_under_way or not len(seated)):
            new = rows[admitted : admitted + seats - len(seated)]
            free = np.setdiff1d(np.arange(seats), seated)[: len(new)]
            for place, (seat, row) in enumerate(zip(free, new, strict=True), admitted):
                places[seat], steps[seat], caps[seat], uniforms[seat, : row.room] = place, 0, row.room, row.uniforms()
            batch.add([row.prompt_ids + row.drawn_ids for row in new])
            penalties.add_rows([row.prompt_ids for row in new], [row.drawn_ids for row in new], batch.logits)
            seated, going = np.append(seated, free), np.append(going, np.ones(len(new), dtype=bool))
            admitted += len(new)

        chances = torch.as_tensor(uniforms[seated, steps[seated]], device=batch.logits.device)
        drawn, scores = draw_tokens(penalties.applied_to(batch.logits), chances, *filters)
        penalties.count(drawn)
        live, ids, values = seated[going], drawn.cpu().numpy()[going], scores.cpu().numpy()[going]
        require(not np.isnan(values).any(), "the model's output is not finite, so it cannot be sampled from")
        tokens[live, steps[live]], log_probs[live, steps[live]] = ids, values
        steps[seated] += 1
        ended = (ids[:, None] == end_tokens).any(1)
        finished = ended | (steps[live] == caps[live])
        for seat, has_ended in zip(live[finished], ended[finished], strict=True):
            own_ids, own_scores = (torch.tensor(table[seat, : steps[seat]]) for table in (tokens, log_probs))
            completions[places[seat]] = Completion(own_ids, own_scores, truncated=not has_ended)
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
    return [completions[place] for place in range(len(rows))]
