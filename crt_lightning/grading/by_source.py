"""A grader for each source of problems."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from crt_lightning.base.errors import CRTError
from crt_lightning.core.measure import ACCURACY, Measure
from crt_lightning.grading.comparing import Comparing, ReferenceVote
from crt_lightning.grading.interface import Attempt, GoldStatus, Grader, Verdict
from crt_lightning.grading.verifier import GraderOrFunction, as_grader

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class BySource(Grader):
    """Hands each problem to its source's grader. A source is a row's data_source or source, or its file's name.

    Args:
        graders: By source. A key may be a pattern, such as "quiz*" or "*", and the first that fits is taken.
    """

    def __init__(self, graders: dict[str, GraderOrFunction]) -> None:
        self.graders = {source: as_grader(grader) for source, grader in graders.items()}
        if self.graders != graders:
            self._remember(graders=self.graders)

    def for_source(self, source: str) -> Grader:
        for pattern, grader in self.graders.items():
            if source == pattern or fnmatchcase(source, pattern):
                return grader.for_source(source)
        raise CRTError(f"BySource has no grader for the source {source!r}. It has {', '.join(self.graders)}")

    def extract(self, attempt: Attempt) -> str | None:
        return self.for_source(attempt.source).extract(attempt)

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return in_groups(self, ((attempt.source, attempt) for attempt in attempts), lambda own, some: own.grade(some))

    def close(self) -> None:
        for grader in self.graders.values():
            grader.close()


def graders_within(grader: Grader) -> list[Grader]:
    """Itself, and any that it hands problems to."""
    inner = [grader.grader] if isinstance(grader, ReferenceVote) else []
    inner += grader.graders.values() if isinstance(grader, BySource) else ()
    return [grader, *(each for own in inner for each in graders_within(own))]


def comparing_graders(grader: Grader) -> list[Comparing]:
    return list({id(each): each for each in graders_within(grader) if isinstance(each, Comparing)}.values())


def measure_of(grader: Grader) -> Measure:
    if isinstance(grader, BySource):
        return Measure.of_all(map(measure_of, grader.graders.values()))
    return grader.measure if isinstance(grader, Comparing) else ACCURACY


def gold_statuses(grader: Grader, golds: Iterable[tuple[str, str]]) -> list[GoldStatus]:
    """How well each gold answer, given after its source, is understood."""

    def check(own: Grader, texts: list[str]) -> list[GoldStatus]:
        pairs = zip(texts, own.check_golds(texts), strict=True)
        return [status if text or own.gold_form == "any" else GoldStatus.UNUSABLE for text, status in pairs]

    return in_groups(grader, golds, check)


def in_groups(
    grader: Grader, items: Iterable[tuple[str, _Item]], work: Callable[[Grader, list[_Item]], list[_Result]]
) -> list[_Result]:
    """Each source's grader gets all its items at once. The results are in the order of the items."""
    groups: dict[int, tuple[Grader, dict[int, _Item]]] = {}  # by identity, since a dataclass has no hash
    for place, (source, item) in enumerate(items):
        own = grader.for_source(source)
        groups.setdefault(id(own), (own, {}))[1][place] = item
    results: dict[int, _Result] = {}
    for own, group in groups.values():
        results.update(zip(group, work(own, list(group.values())), strict=True))
    return [results[place] for place in range(len(results))]
