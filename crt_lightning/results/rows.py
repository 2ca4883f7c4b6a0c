"""The records that evaluation results are made of, and the JSON form of each.

A field that has its default is left out of the JSON, so a record is stored as it was before that field existed.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from itertools import pairwise
from typing import Any

from crt_lightning.core.condition import Condition
from crt_lightning.core.effort import Level
from crt_lightning.core.transcript import Transcript, Turn
from crt_lightning.grading.interface import Verdict

Stored = Mapping[str, Any]
Place = tuple[int, int]  # of a response: the number of its question, and its number among that question's samples


@dataclass(frozen=True, kw_only=True)
class QuestionRow:
    """`original` is the place of the first question that this one nearly repeats, which may be its own.

    `unit` is likewise the first that it depends on, such as an earlier turn of its conversation. `has_no_majority` is
    None unless `answer` is a pseudo-label. `max_tokens` is the cap that a logged request set for itself.
    """

    id: str
    question: str
    prompt: str
    answer: str
    columns: dict[str, str]
    original: int
    unit: int
    was_trained_on: bool = False
    has_no_majority: bool | None = None
    max_tokens: int | None = None

    @property
    def is_pseudo_labelled(self) -> bool:
        return self.has_no_majority is not None

    @property
    def answer_title(self) -> str:
        return "The original's answer" if self.is_pseudo_labelled else "Answer"

    @classmethod
    def from_stored(cls, stored: Stored) -> "QuestionRow":
        return cls(**_fields_in(cls, stored), has_no_majority=stored.get("is_split"))

    def to_stored(self) -> dict[str, Any]:
        return {"is_split" if name == "has_no_majority" else name: value for name, value in _stated(self).items()}


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What came of one request to a model, before any grading. A count that is None was not recorded.

    `length` is every token that was generated. Where the reasoning was ended early, `forced_tokens` were put into the
    response, and `discarded_tokens` were drawn and then dropped from it.

    The fields from `looped` on are a server's. A `refusal` is its decision about the request. A `failure` says nothing
    about the model, and comes with an HTTP `status` unless the server was silent. Each of the two holds its cause.
    `retried_tokens` were spent on earlier tries, and a request that had such tries has no `seconds`. Its own
    `message` is not stored.

    An episode has a `transcript`. `text` is then its answer, and `prompt_tokens` are those of its first turn.
    """

    text: str = field(repr=False)
    length: int
    truncated: bool
    prompt_tokens: int | None = None
    reasoning_tokens: int | None = None
    forced_tokens: int | None = None
    discarded_tokens: int | None = None
    looped: bool = False
    reasoning_is_estimated: bool = False
    served_by: str | None = None
    refusal: str | None = None
    failure: str | None = None
    status: int | None = None
    retried_tokens: int | None = None
    seconds: float | None = None
    concurrency: int | None = None
    message: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    transcript: Transcript | None = field(default=None, repr=False)

    @property
    def is_refused(self) -> bool:
        return self.refusal is not None

    @property
    def has_failed(self) -> bool:
        return self.failure is not None

    @property
    def is_answered(self) -> bool:
        """Whether there is a response to grade."""
        return not (self.is_refused or self.has_failed)

    @property
    def own_text(self) -> str:
        """All that the model wrote, which in an episode is more than its answer."""
        return "\n".join(turn.text for turn in self.transcript.turns) if self.transcript else self.text

    @property
    def is_uncounted(self) -> bool:
        """Whether the count of its tokens is too low to believe. No tokenizer has two words to a token.

        Each turn of an episode must read more than the one before.
        """
        turns = self.transcript.turns if self.transcript else [Turn(self.text, 0, self.length)]
        is_low = any(each.output_tokens < max(len(each.text.split()) / 2, 1) for each in turns)
        return self.is_answered and (is_low or any(a.input_tokens >= b.input_tokens for a, b in pairwise(turns)))

    @classmethod
    def from_stored(cls, stored: Stored) -> "Reply":
        own = _fields_in(cls, stored)
        if "transcript" in own:
            own["transcript"] = Transcript.from_stored(own["transcript"])
        return cls(**own)

    def to_stored(self) -> dict[str, Any]:
        """Every reply of a server has `seconds`, even if that is null."""
        stored = {name: value for name, value in _stated(self).items() if name != "message"}
        stored |= {"transcript": self.transcript.to_stored()} if self.transcript else {}
        return stored | ({"seconds": self.seconds} if self.concurrency else {})


@dataclass(frozen=True, kw_only=True)
class ResponseRow:
    """A reply and its verdict. `answer` is what it was graded against, so that `grade` can read the file by itself.

    One that `only_reasons` ends where its reasoning closes. `extracted` is the answer that the grader found in it, or
    "" if it found none. It is kept only where `answer` is a pseudo-label, so that a report can list disagreements.
    """

    question: int
    sample: int
    reply: Reply
    correct: bool
    verdict: Verdict
    only_reasons: bool = False
    gzip_ratio: float | None = None
    answer: str = ""
    extracted: str | None = None

    @property
    def place(self) -> Place:
        return self.question, self.sample

    @property
    def is_unanswered(self) -> bool:
        """Whether it ended without an answer, or was refused. One that was cut off or failed is counted apart."""
        is_empty = self.only_reasons or not self.reply.text.strip() or self.verdict is Verdict.NO_ANSWER
        return is_empty and not (self.reply.truncated or self.correct or self.reply.has_failed)

    @classmethod
    def from_stored(cls, stored: Stored) -> "ResponseRow":
        own: dict[str, Any] = _fields_in(cls, stored) | {"verdict": Verdict(stored["verdict"])}
        if "extracted" in own:
            own["extracted"] = own["extracted"] or ""
        return cls(**own, reply=Reply.from_stored({**stored, "text": stored["response"]}))

    def to_stored(self) -> dict[str, Any]:
        reply = self.reply.to_stored()
        text = reply.pop("text")
        return {
            "question": self.question,
            "sample": self.sample,
            "correct": self.correct,
            "verdict": self.verdict.value,
            **reply,
            **({"only_reasons": True} if self.only_reasons else {}),
            "gzip_ratio": self.gzip_ratio,
            "answer": self.answer,
            "response": text,
            **({} if self.extracted is None else {"extracted": self.extracted or None}),
        }


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """`step` is None if no run exported the model. `weights` is their hash, and `dtype` is None for a served model.

    A model at a level of effort has that level's `place` among the others, and the `level` itself if it was trained
    for one. `max_loss` is the accuracy that its run promised not to lose, and `production_cap` the most tokens that
    production allows a response. Either is None where it is not known.
    """

    name: str
    step: int | None
    is_base: bool
    weights: str
    location: str
    dtype: str | None
    context_length: int | None = None
    condition: Condition = Condition()
    place: int | None = None
    level: Level | None = None
    max_loss: float | None = None
    production_cap: int | None = None

    @classmethod
    def from_stored(cls, stored: Stored) -> "ModelDescription":
        own = _fields_in(cls, stored)
        own["level"] = Level(**stored["level"]) if stored.get("level") else None
        return cls(**own, condition=Condition.from_stored(stored.get("shortcut", {})))

    def to_stored(self) -> dict[str, Any]:
        stored = {name: value for name, value in _stated(self).items() if name != "condition"}
        stored |= {"level": asdict(self.level)} if self.level else {}
        return stored | ({"shortcut": self.condition.to_stored()} if self.condition else {})


@cache
def _defaults(record: type) -> dict[str, Any]:
    return {each.name: each.default for each in fields(record)}


def _fields_in(record: type, stored: Stored) -> dict[str, Any]:
    names = _defaults(record)
    return {name: value for name, value in stored.items() if name in names}


def _stated(record: Any) -> dict[str, Any]:
    """Defaults are compared by identity, since a count of 0 must not be taken for False."""
    defaults = _defaults(record.__class__)
    return {name: value for name, value in vars(record).items() if value is not defaults[name]}
