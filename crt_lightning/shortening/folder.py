"""The folder of a `shorten` job, and the record from which the same command goes on after a kill.

shorten.json is in format version 1. It holds the fields of `Record`.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import yaml

from crt_lightning.base.console import warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import checksum, remove_folder, write_text
from crt_lightning.base.seeds import digest
from crt_lightning.grading.fingerprint import without_folders
from crt_lightning.reporting.files import ReportFiles
from crt_lightning.run.config import RunConfig, as_config
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.resume import lasting_part
from crt_lightning.settings.fields import updated
from crt_lightning.settings.run import RunSettings
from crt_lightning.shortening.findings import Survey
from crt_lightning.shortening.plan import Plan
from crt_lightning.shortening.rows import Rows

_FORMAT_VERSION = 1
_HEADING = "# The plan of `shorten`. To run it again, or with your own edits: crt-lightning fit --config plan.yaml\n"


@dataclass(frozen=True)
class Record:
    """`asked` is a hash of the whole request, and `lasting` of the part that a resume cannot change.

    What is None has not been done. `plan_file` is the checksum of plan.yaml as it was written. `timed` has the
    seconds of the finished draws of a survey that is under way.
    """

    asked: str
    lasting: str
    date: str | None
    planned_for: float | None
    seconds_spent: float = 0.0
    grader: str | None = None
    survey: Survey | None = None
    plan: Plan | None = None
    plan_file: str | None = None
    timed: dict[str, float] = field(default_factory=dict)

    @classmethod
    def new(cls, settings: RunSettings, rows: Rows, seconds: float | None) -> "Record":
        """The rows stand for their files, which may move."""
        config = as_config(updated(settings, {"data": {"train_files": None, "val_files": None}}))
        model = Path(settings.model.name).expanduser()
        config["model"]["name"] = name = str(model.resolve() if model.exists() else model)
        asked, lasting = (json.dumps(each, sort_keys=True) for each in (without_folders(config), lasting_part(config)))
        return cls(
            digest(asked, rows.fingerprint), digest(lasting, name, rows.fingerprint), settings.data.date, seconds
        )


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
        return self.run.last_checkpoint() is not None or self.run.summary.exists()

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

    def begin(self, new: Record, earlier: Record | None) -> Record:
        """The record to go on from. Until training has begun, what no longer fits the request is done again."""
        if earlier and earlier.plan_file and self.plan.exists():
            require(
                checksum(self.plan) == earlier.plan_file,
                f"{self.plan} has been edited, and shorten would replace it. Run it with `fit --config`, or move it "
                "away and give your changes to shorten as flags",
            )
        if earlier and self.has_trained:
            self._require_same_job(new, earlier)
            return earlier
        found = [each.name for each in (self.results, self.model) if each.exists()]
        require(not found, f"--out: {self.path} holds the {' and '.join(found)} of a run that is gone. Name another")
        if earlier and (earlier.asked, earlier.planned_for) == (new.asked, new.planned_for):
            return earlier
        ReportFiles(self.report).remove()
        self.discard(self.free_results)
        self.plan.unlink(missing_ok=True)
        if earlier and earlier.survey and earlier.asked == new.asked:  # only the time is new, and it begins now
            new = replace(new, grader=earlier.grader, survey=replace(earlier.survey, seconds_taken=0))
        return self.write(new)

    def _require_same_job(self, new: Record, earlier: Record) -> None:
        require(
            new.lasting == earlier.lasting,
            f"--out: {self.path} holds a job with another model, other data or other settings, which has begun to "
            f"train. {self.plan.name} has those. Give them again, or name another folder",
        )
        if new.planned_for != earlier.planned_for:
            warn("training has begun, so the plan stays as it was, whatever --time is now")
        if new.asked != earlier.asked and self.run.summary.exists():
            warn("training has ended, so the settings that you have changed have no effect on it")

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
