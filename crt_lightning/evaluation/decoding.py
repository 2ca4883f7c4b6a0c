"""Works out an evaluation's decoding from production's, the model's own and the user's flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.core.measure import Measure
from crt_lightning.settings.decoding import DECODING_FIELDS, ROWS_DECODE, Decoding, ServingSettings, decoding_in_words
from crt_lightning.settings.evaluation import DecodingFlags, EvaluationSettings
from crt_lightning.settings.production import Production

# The first two releases used this for every model, and their results can still be added to.
_FORMER_DEFAULT = ServingSettings(temperature=0.6, top_p=0.95)


@dataclass(frozen=True)
class EvaluationDecoding:
    """`recorded` is what the results store. A value that is None there is left to a server, or to the context.

    `recorded` leaves out neutral values, such as a top-k of 0. A server has defaults of its own, so it must still be
    sent the `neutral_flags` that the user gave, and the `neutral_overrides` with which production turns off a default
    of the model's. `of_run` is the decoding of the run that trained the model, if there is one.
    """

    recorded: dict[str, Any]
    neutral_flags: dict[str, Any]
    neutral_overrides: dict[str, Any]
    production_cap: int | None
    of_run: Decoding | None

    @classmethod
    def of(
        cls, settings: EvaluationSettings, production: Production, stored: Mapping[str, Mapping[str, Any]]
    ) -> "EvaluationDecoding":
        """`stored` are the settings of each benchmark that the results hold already."""
        served, training_cap, flags = production.decoding, production.training_cap, settings.decoding.given()
        require(training_cap or not settings.as_trained, "--as_trained needs a run, or one of its exports")
        cap = served.with_cap(training_cap).max_tokens if settings.as_trained and training_cap else None
        in_body = {name: value for name, value in (settings.extra_body or {}).items() if name in DECODING_FIELDS}
        departures = {"max_tokens": cap} | flags | in_body
        recorded, former = _recorded(served, departures), _recorded(_FORMER_DEFAULT, departures)
        if stored and not settings.as_trained and all(_is_at(former, each) for each in stored.values()):
            recorded = former
        own = production.own_decoding.given()
        overrides = {name: value for name, value in served.given().items() if own.get(name, value) != value}
        return cls(
            recorded,
            neutral_flags={name: value for name, value in flags.items() if name not in recorded},
            neutral_overrides={name: value for name, value in overrides.items() if name not in recorded},
            production_cap=served.max_tokens,
            of_run=Decoding(**served.given()) if training_cap else None,
        )

    def notice(self, measure: Measure, rows_decode: bool) -> str:
        used = f"Evaluating at {decoding_in_words(**self.recorded, **{ROWS_DECODE: rows_decode})}."
        if not self.of_run or str(self.of_run) == decoding_in_words(**self.recorded):
            return used
        return (
            f"{used} That differs from the run's {self.of_run}, and {measure} that is kept at one decoding can be lost "
            "at another."
        )


def _recorded(defaults: ServingSettings, departures: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {"temperature": None, "top_p": None, **defaults.given(), **departures}
    stated = Decoding(**DecodingFlags(**chosen).given()).stated()
    return stated | {name: None for name in chosen if chosen[name] is None}


def _is_at(decoding: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    return all(settings.get(name) == decoding.get(name) for name in DECODING_FIELDS if name != "max_tokens")
