"""Says in words what keeps a candidate from passing, where that is not its measured accuracy."""

import math
from collections.abc import Iterator

import numpy as np

from crt_lightning.compare.contrast import Contrast, Pair
from crt_lightning.compare.gate import is_clearly_under
from crt_lightning.results.loading import Subset

_WAYS_TO_GIVE_UP = {"unanswered": "are empty, refused or give no answer", "truncated": "are cut off"}
_LEAST_RISE = 0.01  # on many questions, a far smaller one would be clear
_SHARE_OF_MARGIN = 0.25  # that the advised cap may still cut off
_NOTABLE_UNDERCOUNT = 1.05
_ASK_AGAIN = "The same evaluate command asks for them again."


def how_it_gives_up(contrast: Contrast, subset: Subset) -> str:
    """Such a response is worse than a wrong answer to a user, and accuracy does not show it where the base is wrong."""
    rate = contrast.rule.error_rate / len(_WAYS_TO_GIVE_UP)
    for table, words in _WAYS_TO_GIVE_UP.items():
        old, new = _shares(contrast, subset, table)
        falls = contrast.on(subset, lambda pair: -pair.rise(table))  # noqa: B023
        if new - old >= _LEAST_RISE and is_clearly_under(0, falls, rate):
            return f"{new:.1%} of its responses {words}, against {old:.1%}"
    return ""


def doubts_of_accuracy(contrast: Contrast, subset: Subset) -> Iterator[str]:
    if share := contrast.mean(subset, lambda pair: pair.capped.mean(1)):
        pairs = [pair for pair in contrast.pairs.values() if pair.capped.any()]
        cap = min(int(pair.old.spans[pair.capped].min()) for pair in pairs)
        enough = max(_cap_that_settles(pair, _SHARE_OF_MARGIN * contrast.rule.margin) for pair in pairs)
        yield (
            f"A cap of {cap:,} tokens cut off {share:.1%} of the base's responses, which might have been right. "
            f"Evaluating both with --max_tokens {enough} should settle it. If production has that cap too, give "
            f"--production_cap {cap}."
        )
    for table, what, remedy in (
        ("failed", "The server failed on", _ASK_AGAIN),
        ("refused", "The server refused", "Leave out those questions, or use a server that takes them."),
        ("ungraded", "The grader failed on", "Mend it, and evaluate again with --regrade."),
        ("troubled", "A tool was out of reach in", "Evaluate both again, into a new folder, while it is steady."),
    ):
        old, new = _shares(contrast, subset, table)
        if old or (new and table != "refused"):
            shares = f"{old:.1%} of the base's responses and {new:.1%} of its own"
            yield f"{what} {shares}, which could hide a loss. {remedy}"


def doubts_of_cost(contrast: Contrast, subset: Subset) -> Iterator[str]:
    if any(shares := _shares(contrast, subset, "failed")):
        yield (
            f"{shares[0]:.1%} of the base's replies and {shares[1]:.1%} of its own are missing, and its own might "
            f"have run to the cap. {_ASK_AGAIN}"
        )
    if any(shares := _shares(contrast, subset, "uncounted")):
        yield (
            f"The server's count of tokens is missing or too low for {shares[0]:.1%} of the base's responses and "
            f"{shares[1]:.1%} of its own, so those show no saving."
        )
    if (undercount := max(pair.undercount for pair in contrast.pairs.values())) >= _NOTABLE_UNDERCOUNT:
        yield (
            f"Its text would take {undercount:.2f} times the tokens that its server counts, at the base's rate. Check "
            "that the server counts them all."
        )


def _shares(contrast: Contrast, subset: Subset, table: str) -> tuple[float, float]:
    old = contrast.mean(subset, lambda pair: getattr(pair.old, table).mean(1))
    return old, contrast.mean(subset, lambda pair: getattr(pair.new, table).mean(1))


def _cap_that_settles(pair: Pair, share: float) -> int:
    """Each doubling is taken to let as large a part of the longest responses end as the last doubling did."""
    cap, cut_off = pair.old.spans[pair.capped].max(), pair.capped.mean()
    going_on = cut_off / np.mean(pair.old.spans >= pair.old.spans[pair.capped].min() / 2)
    if going_on == 1 or not share:
        return pair.most_tokens
    doublings = max(math.ceil(math.log(share / cut_off) / math.log(going_on)), 1)
    return min(int(cap) << min(doublings, 32), pair.most_tokens)
