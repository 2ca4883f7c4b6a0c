"""Where a model can close its thought, and how to make it answer at once. Its own responses and the grader say both."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import mode

from transformers import PreTrainedTokenizerBase

from crt_lightning.grading import JsonGrader
from crt_lightning.grading.by_source import BySource, graders_within
from crt_lightning.grading.comparing import ReferenceVote, reads_short_answers
from crt_lightning.grading.interface import THINK_TAGS, Attempt, Grader, chosen_tags
from crt_lightning.settings.run import ModelSettings

_USUAL_SHARE = 0.2  # of the model's closings
_LONGEST_MARK = 40  # in characters, on either side of an answer


def tags_of(grader: Grader, of_model: tuple[str, str] | None) -> tuple[str, str]:
    return next(filter(None, map(chosen_tags, graders_within(grader))), of_model or THINK_TAGS)


def why_unsuited(settings: ModelSettings, tokenizer: PreTrainedTokenizerBase, tags: tuple[str, str]) -> str | None:
    """Why exits cannot be read in this run, if they cannot."""
    if settings.has_tools:
        return "exits end one thought, and an episode with tools has several"
    if settings.warm_start:
        return "exits are read from the original model, and the run has a model.warm_start"
    for each in graders_within(settings.grader):
        if isinstance(each, JsonGrader) or not (
            isinstance(each, BySource | ReferenceVote) or reads_short_answers(each)
        ):
            return f"an exit is judged by a short answer, and {type(each).__name__} reads none"
    if tokenizer.encode(tags[1], add_special_tokens=False)[0] not in tokenizer.get_added_vocab().values():
        return f"the model has no token of its own with which to close a thought, such as {tags[1]}"
    return None


def kind_of_ending(text: str) -> str:
    """Its last character, with all digits as one and all letters as one."""
    return "0" if text[-1:].isdigit() else "a" if text[-1:].isalpha() else text[-1:]


def usual_endings(before_closings: Sequence[str]) -> set[str]:
    """The kinds of text after which the model closes a thought. For most models that is the end of a line."""
    counts = Counter(map(kind_of_ending, before_closings))
    usual = {kind for kind, count in counts.items() if count >= _USUAL_SHARE * len(before_closings)}
    return usual or {"\n"}


@dataclass(frozen=True)
class Cue:
    """After the closing tag and a `gap`, the grader finds an answer that stands between `lead` and `tail`."""

    gap: str
    lead: str
    tail: str

    def split(self, answer: str, encode: Callable[[str], list[int]]) -> tuple[list[int], list[int]]:
        """The tokens to force, and those of the answer after which one more would show that it has ended.

        The lead's end may share a token with the answer, as in `{-`, and is then left to the model. So is the tail's
        last token, which may take in whatever follows.
        """
        forced, whole = encode(self.gap + self.lead), encode(f"{self.gap}{self.lead}{answer}{self.tail}")
        while whole[: len(forced)] != forced:
            forced.pop()
        return forced, whole[len(forced) : len(whole) - bool(self.tail)]


BOX = Cue("\n\n", "\\boxed{", "}")


def usual_cue(cues: Sequence[Cue | None], responses: Sequence[str], closing: str) -> Cue:
    """Where the cap let no response reach its answer, some may still show what the model puts after its closing."""
    gaps = [_gap_in(text) for each in responses if (text := each.partition(closing)[2]).strip()]
    return mode([*filter(None, cues)] or [replace(BOX, gap=gap) for gap in gaps] or [BOX])


def cue_in(attempt: Attempt, closing: str, extract: Callable[[Attempt], str | None]) -> Cue | None:
    """The shortest marks around a response's own answer by which the grader finds it, which give nothing away."""
    _, is_closed, text = attempt.response.rpartition(closing)
    if not (is_closed and (answer := extract(attempt))):
        return None
    gap = _gap_in(text)

    def works(lead: str, tail: str) -> bool:
        return extract(replace(attempt, response=f"{closing}{gap}{lead}{answer}{tail}")) == answer

    for found in reversed(list(re.finditer(re.escape(answer), text))):
        before, after = text[len(gap) : found.start()], text[found.end() :][:_LONGEST_MARK]
        if not works(before[-_LONGEST_MARK:], after):
            continue
        lead = next(
            each for size in range(_LONGEST_MARK + 1) if works(each := before[max(len(before) - size, 0) :], after)
        )
        # With no mark, the grader would get the first words of a sentence.
        if (lead or not before) and answer not in lead:
            return Cue(gap, lead, next(after[:size] for size in range(len(after) + 1) if works(lead, after[:size])))
    return replace(BOX, gap=gap) if works(BOX.lead, BOX.tail) else None


def _gap_in(after_closing: str) -> str:
    return after_closing.removesuffix(after_closing.lstrip())
