"""The error that the command line prints as one message, without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import SequenceMatcher

_LEAST_LIKENESS = 0.75
DISK_ADVICE = "Free some space, or save less with checkpoints.keep, export.every_n_steps and model.reference_cache"


class CRTError(Exception):
    """Something that the user can put right. The message says what and how."""


class Outage(CRTError):
    """Something outside has stopped working, and may work again."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CRTError(message)


def located(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place where it was raised."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error!s:.300} ({place.filename}, line {place.lineno})"


def nearest(name: str, known: Iterable[str], separator: str) -> str:
    """What a near miss may have meant, or nothing. A name may lack its first parts, as `lr` does of `optimizer.lr`."""

    def likeness(candidate: str) -> float:
        parts = candidate.split(separator)
        tails = (separator.join(parts[start:]) for start in range(len(parts)))
        own_ends = (name, name.rpartition(separator)[2])
        # Where the last parts tie, the whole name decides.
        best = max(SequenceMatcher(None, own, tail).ratio() for tail in tails for own in own_ends)
        return best + SequenceMatcher(None, name, candidate).ratio() / 100 * (separator in name)

    scores = {candidate: likeness(candidate) for candidate in known}
    best = max(scores.values(), default=0)
    return " or ".join([candidate for candidate, score in scores.items() if score == best >= _LEAST_LIKENESS][:3])
