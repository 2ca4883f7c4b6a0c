"""How responses are drawn: in production, in training, and in one call to a sampler."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar

from crt_lightning.base.errors import require
from crt_lightning.settings.fields import setting

TRAINING_CAP = 4096
# Greedy responses to one prompt are all the same, so a group or a vote is drawn at this temperature instead.
# It is also the lowest at which a run trains unasked.
IN_PLACE_OF_GREEDY = 0.6
# In the settings of results, says that some logged requests were answered at a decoding of their own.
ROWS_DECODE = "rows_set_their_decoding"
# The policy's loss can follow these. The others change the distribution in ways that it cannot.
_TRAINABLE = ("max_tokens", "temperature", "top_p")
_FURTHER_DECODING = {
    "top_k": "top-k",
    "min_p": "min-p",
    "repetition_penalty": "repetition penalty",
    "presence_penalty": "presence penalty",
    "frequency_penalty": "frequency penalty",
}


@dataclass(frozen=True)
class Decoding:
    """What a sampler is told, with vLLM's names, meanings and defaults. A temperature of 0 is greedy."""

    max_tokens: int = TRAINING_CAP
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        _require_valid(vars(self), "")

    def stated(self) -> dict[str, Any]:
        """The cap, the temperature and top-p, and of the others those that have an effect."""
        return {name: value for name, value in vars(self).items() if name in _TRAINABLE or value != _NEUTRAL[name]}

    def for_request(self, request: Mapping[str, Any]) -> "Decoding":
        """A logged request's own values win, but its cap can only be lower, since memory was planned for this one."""
        own = {name: request[name] for name in _NEUTRAL if name in request}
        return replace(self, **own | {"max_tokens": min(self.max_tokens, own.get("max_tokens", self.max_tokens))})

    @property
    def is_plain(self) -> bool:
        """Whether every sampler can follow it."""
        return self.temperature > 0 and len(self.stated()) == len(_TRAINABLE)

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @property
    def key(self) -> str:
        """The sample cache and checkpoints store hashes of this text, so its form must not change."""
        kind, values = ("SamplingSettings", self.stated()) if self.is_plain else ("Decoding", vars(self))
        return f"{kind}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def __str__(self) -> str:
        return decoding_in_words(**self.stated())


_NEUTRAL: dict[str, Any] = {each.name: each.default for each in fields(Decoding)}
DECODING_FIELDS = tuple(_NEUTRAL)


@dataclass(frozen=True)
class ServingSettings:
    """The decoding that the model is used with. The promise is judged at it, and `AccuracyGuard` measures at it.

    A value that is left null is the model's own, as vLLM reads it from generation_config.json.
    """

    PREFIX: ClassVar[str] = "model.serving."

    temperature: float | None = setting(
        None, "In production. 0 is greedy. Each null here is the model's own, as vLLM reads it.", inherited=True
    )
    top_p: float | None = setting(None, "Keep the likeliest tokens that have this probability.", inherited=True)
    top_k: int | None = setting(None, "Keep this many of the likeliest tokens. 0 keeps all.", inherited=True)
    min_p: float | None = setting(None, "Keep tokens with this share of the likeliest's probability.", inherited=True)
    repetition_penalty: float | None = setting(None, "Divides the logits of tokens seen so far.", inherited=True)
    presence_penalty: float | None = setting(None, "Is taken off the logit of a token already drawn.", inherited=True)
    frequency_penalty: float | None = setting(None, "Likewise, once for each time that it was.", inherited=True)
    max_tokens: int | None = setting(None, "The cap in production, if there is one.", inherited=True)

    def __post_init__(self) -> None:
        _require_valid(self.given(), self.PREFIX)

    @classmethod
    def of_generation_config(cls, config: Mapping[str, Any]) -> "ServingSettings":
        """vLLM ignores do_sample, and has a neutral value for whatever the file leaves out.

        A value that it would refuse stays null. max_new_tokens is no cap, since any request may give a higher one.
        """
        own = _NEUTRAL | {name: config[name] for name in _NEUTRAL if config.get(name) is not None}
        own |= {"max_tokens": None} | ({"top_k": 0} if own["top_k"] == -1 else {})
        return ServingSettings(**{name: value for name, value in own.items() if is_valid(name, value)})

    def given(self) -> dict[str, Any]:
        return {name: value for name in _NEUTRAL if (value := getattr(self, name)) is not None}

    def over(self, defaults: "ServingSettings") -> "ServingSettings":
        return ServingSettings(**defaults.given() | self.given())

    def with_cap(self, most: int) -> Decoding:
        return Decoding(**self.given() | {"max_tokens": min(self.max_tokens or most, most)})


@dataclass(frozen=True)
class SamplingSettings:
    """How the responses that are trained on are drawn. What is given here stands for production too.

    `model.serving` sets the two apart.
    """

    max_tokens: int | None = setting(
        None,
        f"The run's cap on a response, its end token included. null is model.serving.max_tokens, or {TRAINING_CAP}.",
        inherited=True,
    )
    temperature: float | None = setting(
        None,
        f"In training, and in production unless model.serving says. null is production's, or {IN_PLACE_OF_GREEDY} if "
        "that is higher.",
        inherited=True,
    )
    top_p: float | None = setting(
        None, "In training, and in production unless model.serving says. null trains at 1.", inherited=True
    )

    def __post_init__(self) -> None:
        require(self.temperature != 0, "model.sampling.temperature must be above 0, or a group is all one response")
        _require_valid({name: value for name, value in asdict(self).items() if value is not None}, "model.sampling.")


def settled(
    sampling: SamplingSettings, serving: ServingSettings, own: ServingSettings
) -> tuple[SamplingSettings, ServingSettings]:
    """Both with their nulls filled in. `own` is the model's."""
    served = serving.over(ServingSettings(sampling.temperature, sampling.top_p)).over(own)
    cap = sampling.max_tokens or serving.max_tokens or TRAINING_CAP
    for name in (name for name in _NEUTRAL if name != "max_tokens"):
        problem = f"the {name} in the model's generation_config.json cannot be served. Give model.serving.{name}"
        require(name in served.given(), problem)
    temperature = sampling.temperature or max(served.temperature or 0, IN_PLACE_OF_GREEDY)
    return SamplingSettings(cap, temperature, sampling.top_p or 1.0), served


_LIMITS: dict[str, tuple[Any, str]] = {
    "max_tokens": (lambda value: isinstance(value, int) and value >= 1, "a whole number above 0"),
    "temperature": (lambda value: value >= 0, "0, which is greedy, or more"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: isinstance(value, int) and value >= 0, "a whole number. 0 keeps every token"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: value > 0, "above 0"),
    "presence_penalty": (lambda value: -2 <= value <= 2, "from -2 to 2"),
    "frequency_penalty": (lambda value: -2 <= value <= 2, "from -2 to 2"),
}


def is_valid(name: str, value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and _LIMITS[name][0](value)


def _require_valid(values: Mapping[str, Any], prefix: str) -> None:
    for name, value in values.items():
        expected = _LIMITS[name][1] if isinstance(value, Real) else "a number"
        require(is_valid(name, value), f"{prefix}{name} must be {expected}")


def decoding_in_words(temperature: float | None, top_p: float | None, **others: Any) -> str:
    """An accuracy means little without it. None is left to a server, and `others` may hold further settings."""
    stated = {"temperature": temperature, "top-p": top_p} if temperature != 0 else {}
    for name, words in _FURTHER_DECODING.items():
        if name in others and (stated or "penalty" in name):
            stated[words] = others[name]
    parts = [f"the server's {name}" if value is None else f"{name} {value:g}" for name, value in stated.items()]
    *first, last = ["greedy decoding"] * (temperature == 0) + parts
    words = f"{', '.join(first)} and {last}" if first else last
    return words + ", except where a logged request sets its own" * bool(others.get(ROWS_DECODE))
