"""The settings of the commands that only read results: `select`, `report` and `judge`."""

import math
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from crt_lightning.base.errors import require
from crt_lightning.settings.fields import Location, required, setting

# One folder that `evaluate` wrote, or several.
Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def paths_of(folders: Folders) -> list[Path]:
    paths = [Path(path).expanduser() for path in ([folders] if isinstance(folders, str | os.PathLike) else folders)]
    require(paths, "give at least one folder that `evaluate` wrote")
    return paths


@dataclass(frozen=True)
class SelectSettings:
    """`report` has all of these too, so that both choose the same candidate."""

    results: Folders = required(
        "One folder that `evaluate` wrote, or several. The first holds the base.", positional=True, takes_several=True
    )
    _: KW_ONLY
    benchmarks: str | Sequence[str] | None = setting(None, "Use only these.", takes_several=True)
    margin: float | None = setting(
        None,
        "The accuracy that may be lost: 0.02 is two points. By default the run's epsilon, but at least 0.01, or 0.02 "
        "if the results record none.",
    )
    confidence: float = setting(0.95, "The least chance of choosing nothing that is outside the margin.")
    reserve: float = setting(
        0.75, "The share of questions kept for the test. The others set the order in which candidates take it."
    )
    by: str | Sequence[str] = setting(
        (), "Data columns to slice by, beside the small ones and the prompt's length.", takes_several=True
    )
    slice_margin: float = setting(0.05, "The accuracy that a slice may lose. A clear loss of more blocks a candidate.")
    production_cap: int | None = setting(
        None,
        "The most tokens that production allows a response. One that was cut off there is wrong, and one that was cut "
        "off sooner might have been right. By default the cap that the results record, or else 32,768.",
    )
    price_in: float | None = setting(
        None, "The price of a million input tokens. By default a quarter of that of output."
    )
    price_out: float | None = setting(None, "The price of a million output tokens.")
    price_call: float | None = setting(None, "The price of one tool call. By default none.")
    allow_different_settings: bool = setting(False, "Compare results whose caps, prompts or graders differ.")

    def __post_init__(self) -> None:
        for name, margin in {"margin": self.margin or 0, "slice_margin": self.slice_margin}.items():
            require(0 <= margin < 1, f"--{name} is a fraction from 0 to under 1: 0.02 is two points")
        require(0.5 <= self.confidence < 1, "--confidence is a fraction from 0.5 to under 1, such as 0.95")
        require(0 <= self.reserve < 1, "--reserve is a fraction from 0 to under 1")
        require(self.production_cap is None or self.production_cap >= 1, "--production_cap must be at least 1")
        self._check_amount("price_in", needs="price_out")
        self._check_amount("price_out", needs="price_in")
        self._check_amount("price_call", needs="price_out")
        require(self.price_out != 0, "--price_out must be above 0")

    def _check_amount(self, name: str, needs: str) -> None:
        if (amount := getattr(self, name)) is not None:
            require(0 <= amount < math.inf, f"--{name} must be a number from 0 up")
            require(getattr(self, needs) is not None, f"--{name} needs --{needs} too")


@dataclass(frozen=True)
class ReportSettings(SelectSettings):
    out: Location = setting(
        "report.html", "The HTML page. A Markdown file, a CSV file and the verdict for `export` are written beside it."
    )
    _: KW_ONLY
    question: str | None = setting(None, "BENCHMARK:N shows each model's response to that question, counting from 0.")
    requests_per_day: float | None = setting(None, "Gives the saving in a month.")
    price_gpu_hour: float | None = setting(None, "Gives the days until training has paid for itself.")
    gpu_hours: float | None = setting(
        None, "What training took. By default the time of the run's steps on all its devices."
    )
    disagreements: Location | None = setting(
        None, "With no gold answers, write the answers that differ to this CSV file, to be labelled."
    )
    labels: Location | None = setting(None, "That file, filled in from the top. It gives the true change in accuracy.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_amount("requests_per_day", needs="price_out")
        self._check_amount("price_gpu_hour", needs="requests_per_day")
        self._check_amount("gpu_hours", needs="price_gpu_hour")
        require(
            not (self.disagreements and self.labels), "give --disagreements to write the sheet, or --labels to read it"
        )
        if sheet := self.sheet:
            figures = self.page.parent / f"{self.page.stem}.csv"
            require(
                figures.resolve() != sheet.resolve(),
                f"the report's own figures go to {figures}. Give the sheet or --out another name",
            )

    @property
    def page(self) -> Path:
        return Path(self.out).expanduser()

    @property
    def sheet(self) -> Path | None:
        """The file of disagreements, whether it is to be written or read."""
        return Path(given).expanduser() if (given := self.disagreements or self.labels) else None


@dataclass(frozen=True)
class JudgeSettings:
    results: Folders = required("Folders that `evaluate` wrote.", positional=True, takes_several=True)
    _: KW_ONLY
    url: str = required("An OpenAI-compatible chat endpoint, such as http://127.0.0.1:8000/v1.")
    model: str = required("The judge's name there.")
    key_env: str = setting("OPENAI_API_KEY", "The variable that holds any key for it.")
    benchmarks: str | Sequence[str] | None = setting(None, "Score only these.", takes_several=True)
    limit: int = setting(200, "Questions of each benchmark. They are the same for every model.")
    samples: int = setting(1, "Responses to each question.")
    concurrency: int = setting(8, "Requests at once.")
    max_reply_tokens: int = setting(8192, "The cap on a reply, with its reasoning.")
    timeout: float = setting(300.0, "Seconds to wait for a reply.")
    retries: int = setting(4, "Further tries after a request fails.")

    def __post_init__(self) -> None:
        for name in ("limit", "samples", "concurrency", "max_reply_tokens"):
            require(getattr(self, name) >= 1, f"--{name} must be at least 1")
