"""The folder of a `shorten` job, and the record from which the same command goes on after a kill.

shorten.json is in format version 1. It has a hash of what was asked, the day, the seconds spent, the name of the
grader, the survey, the plan, and the time that the plan was made for.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import yaml

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import checksum, remove_folder, write_text
from crt_lightning.run.config import RunConfig, as_config
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.run import RunSettings
from crt_lightning.shortening.plan import Plan
from crt_lightning.shortening.survey import Survey

_FORMAT_VERSION = 1
_HEADING = "# The plan of `shorten`. To run it again, or with your own edits: crt-lightning fit --config plan.yaml\n"


@dataclass(frozen=True)
class Record:
    """What is None has not been done. `plan_file` is the checksum of plan.yaml as it was written."""

    asked: str
    date: str
    seconds_spent: float = 0.0
    grader: str | None = None
    survey: Survey | None = None
    plan: Plan | None = None
    planned_for: float | None = None
    plan_file: str | None = None


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def plan(self) -> Path:
        return self.path / "plan.yaml"

    @property
    def survey(self) -> Path:
        return self.path / "survey"

    @property
    def free_results(self) -> Path:
        return self.path / "free-setting"

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path / "run")

    @property
    def results(self) -> Path:
        return self.path / "results"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def has_trained(self) -> bool:
        return self.run.last_checkpoint() is not None

    @property
    def _record(self) -> Path:
        return self.path / "shorten.json"

    def read(self) -> Record | None:
        """With no record, anything that bears one of our names is someone else's."""
        if not self._record.exists():
            ours = self.plan, self.survey, self.free_results, self.run.path, self.results, self.report, self.model
            found = [each.name for each in (*ours, RunFolder(self.path).from_python) if each.exists()]
            require(not found, f"--out: {self.path} already holds {', '.join(found)}. Name another folder")
            return None
        try:
            stored = json.loads(self._record.read_bytes())
            version = stored.pop("format_version")
            require(version == _FORMAT_VERSION, f"{self._record} is in a format that this release does not read")
            survey, plan = stored["survey"], stored["plan"]
            return Record(
                **stored | {"survey": survey and Survey.from_stored(survey), "plan": plan and Plan.from_stored(plan)}
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CRTError(f"--out: {self._record} is damaged, or is not ours. Name another folder") from error

    def write(self, record: Record) -> Record:
        write_text(self._record, json.dumps({"format_version": _FORMAT_VERSION} | asdict(record), indent=2) + "\n")
        return record

    def require_unedited_plan(self, record: Record) -> None:
        require(
            not (record.plan_file and self.plan.exists()) or checksum(self.plan) == record.plan_file,
            f"{self.plan} has been edited, and shorten would replace it. Run it with `fit --config`, or move it away "
            "and give your changes to shorten as flags",
        )

    def write_plan(self, record: Record, settings: RunSettings) -> Record:
        """Rows and functions that came from Python are copied beside it."""
        self.write(replace(record, plan_file=None))  # a kill before the end must not look like an edit
        config = RunConfig.of(as_config(settings), RunFolder(self.path))
        config.write_copies()
        plain = config.settings | {"trainer": config.settings["trainer"] | {"default_root_dir": None}}
        write_text(self.plan, _HEADING + yaml.safe_dump(plain, sort_keys=False, allow_unicode=True))
        return self.write(replace(record, plan_file=checksum(self.plan)))

    def discard(self, *folders: Path) -> None:
        for folder in filter(Path.exists, folders):
            remove_folder(folder)
