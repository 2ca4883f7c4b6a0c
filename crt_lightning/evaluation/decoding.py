"""Works out an evaluation's decoding from production's, the model's own and the user's flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.core.measure import Measure
from crt_lightning.settings.decoding import DECODING_FIELDS, Decoding, ServingSettings, decoding_in_words
from crt_lightning.settings.evaluation import DecodingFlags, EvaluationSettings
from crt_lightning.settings.production import Production

# The first two releases used this for every model, and their results can still be added to.
_FORMER_DEFAULT = ServingSettings(temperature=0.6, top_p=0.95)


@dataclass(frozen=True)
class EvaluationDecoding:
    """`recorded` is what the results store. A value that is None there is left to a server, or to the context.

    `recorded` leaves out a neutral value, such as a top-k of 0, but a server has defaults of its own and must be told.
    So it is sent the `flagged` ones, which the user gave, and `neutral` ones where the model's own would differ.
    """

    recorded: dict[str, Any]
    flagged: dict[str, Any]
    neutral: dict[str, Any]
    production_cap: int | None
    of_production: str | None

    @classmethod
    def of(
        cls, settings: EvaluationSettings, production: Production, stored: Mapping[str, Mapping[str, Any]]
    ) -> "EvaluationDecoding":
        """`stored` are the settings of each benchmark that the results hold already."""
        require(production.training_cap or not settings.as_trained, "--as_trained needs a run, or one of its exports")
        given, usual = settings.decoding.given(), production.decoding
        cap = (
            usual.with_cap(production.training_cap).max_tokens
            if settings.as_trained and production.training_cap
            else None
        )
        extra = {name: value for name, value in (settings.extra_body or {}).items() if name in DECODING_FIELDS}

        def over(defaults: ServingSettings) -> dict[str, Any]:
            chosen = {"temperature": None, "top_p": None} | defaults.given() | {"max_tokens": cap} | given | extra
            stated = Decoding(**DecodingFlags(**chosen).given()).stated()
            unsaid = [name for name in chosen if chosen[name] is None]
            return stated | dict.fromkeys(unsaid)

        recorded, former = over(usual), over(_FORMER_DEFAULT)
        if stored and not settings.as_trained and all(_is_at(former, each) for each in stored.values()):
            recorded = former
        own = production.own_decoding.given()
        departing = {name: value for name, value in usual.given().items() if own.get(name, value) != value}
        return cls(
            recorded,
            flagged={name: value for name, value in given.items() if name not in recorded},
            neutral={name: value for name, value in departing.items() if name not in recorded},
            production_cap=usual.max_tokens,
            of_production=str(Decoding(**usual.given())) if production.training_cap else None,
        )

    def notice(self, measure: Measure) -> str:
        used = decoding_in_words(**self.recorded)
        if self.of_production in (None, used):
            return f"Evaluating at {used}."
        return (
            f"Evaluating at {used}. That differs from the run's {self.of_production}, and {measure} that is kept at "
            "one decoding can be lost at another."
        )


def _is_at(decoding: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    return all(settings.get(name) == decoding.get(name) for name in DECODING_FIELDS if name != "max_tokens")
