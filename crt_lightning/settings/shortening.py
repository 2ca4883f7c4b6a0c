"""The settings of `shorten`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.settings.comparing import ReportSettings
from crt_lightning.settings.episodes import Tools
from crt_lightning.settings.fields import Location, Sources, required, setting

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) ?"
_OF_THE_REPORT = ("margin", "by", "price_in", "price_out", "price_call", "requests_per_day", "price_gpu_hour")


@dataclass(frozen=True)
class ShortenSettings:
    model: Location = required("A Hub id or a model's folder.", positional=True)
    data: Sources = required(
        "Questions, with answers or without, or chat logs: files, folders, globs, Hub ids, or any of data.datasets.",
        positional=True,
        takes_several=True,
    )
    out: Location = required("The folder for the plan, the run, the report and the model.")
    _: KW_ONLY
    time: str | timedelta | None = setting(
        None, "About how long the whole job may take, such as 45m, 2h or 1h30m. null is as long as a full run needs."
    )
    epsilon: float | None = setting(None, "The accuracy that may be given up: 0.02 is two points. null is none.")
    tools: Tools | None = setting(
        None,
        "Tools that the model may call: FILE.py, FILE.py:NAME or dotted paths. A class is an environment.",
        takes_several=True,
    )
    dry_run: bool = setting(False, "Measure the model and write the plan, but do not train.")
    train_anyway: bool = setting(False, "Train even if a free setting looks as good, or if the model is always right.")
    margin: float | None = setting(None, "The verdict's margin. By default epsilon, but at least 0.01.")
    by: str | Sequence[str] = setting((), "Data columns for the report to slice by.", takes_several=True)
    price_in: float | None = setting(None, "The price of a million input tokens.")
    price_out: float | None = setting(None, "The price of a million output tokens.")
    price_call: float | None = setting(None, "The price of one tool call.")
    requests_per_day: float | None = setting(None, "Gives the saving in a month.")
    price_gpu_hour: float | None = setting(None, "Gives the days until training has paid for itself.")

    def __post_init__(self) -> None:
        require(self.epsilon is None or 0 <= self.epsilon < 1, "--epsilon is a fraction: 0.02 is two points")
        require(self.margin != 0, "--margin must be above 0, since no sample can show a loss of exactly 0")
        require(self.seconds is None or self.seconds > 0, "--time must be above 0")
        ReportSettings([], **self.for_report)  # a mistake should show now, and not after training

    @property
    def seconds(self) -> float | None:
        if self.time is None or isinstance(self.time, timedelta):
            return None if self.time is None else self.time.total_seconds()
        text = str(self.time).strip().lower()
        require(re.fullmatch(f"(?:{_PART})+", text), f"--time needs its unit, as in 45m, 2h or 1h30m, not {text!r}")
        return sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(_PART, text))

    @property
    def for_report(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OF_THE_REPORT}


@dataclass(frozen=True)
class ShortenArguments(ShortenSettings):
    """On the command line, the flags of `fit` take the place of these two."""

    _: KW_ONLY
    config: Location | Sequence[Location] = setting((), "Config files, or the names of shipped ones.")
    changes: Mapping[str, Any] | None = setting(None, 'Settings by a config\'s keys, as in {"model": {"grader": ...}}.')
