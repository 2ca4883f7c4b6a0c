"""What the MODEL of `evaluate` comes with: how it is called in production, and any run that trained it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crt_lightning.base.errors import require
from crt_lightning.base.files import as_lines, require_replaceable, sound_rows, write_text
from crt_lightning.base.redaction import is_redacted
from crt_lightning.models.source import ModelSource
from crt_lightning.results.store import FORMAT_VERSION, RUN, TIMELINE, write_json
from crt_lightning.run import production as stored
from crt_lightning.run.checkpoint import ranks_that_wrote
from crt_lightning.run.config import read_settings
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.trust import is_own, require_trusted
from crt_lightning.settings.evaluation import EvaluationSettings
from crt_lightning.settings.fields import Location
from crt_lightning.settings.production import PRODUCTION_FILE, Production
from crt_lightning.settings.run import DataSettings


@dataclass(frozen=True)
class Origin:
    """`run` is MODEL itself, if that is a run. `home` is that, or the run in which an export still lies.

    `production` was read from the folder `described_in`. Where that is None, it has only the defaults. It
    `is_borrowed` if `--production` named that folder.
    """

    run: RunFolder | None
    home: RunFolder | None
    production: Production
    described_in: Path | None = None
    is_own: bool = True
    is_borrowed: bool = False

    @classmethod
    def of(cls, model: Location, described_by: Location | None, is_served: bool) -> "Origin":
        run = run_at(model)
        home = run or RunFolder.of_export(str(model))
        folder = Path(described_by or model).expanduser()
        if described := run_at(folder) or RunFolder.of_export(str(folder)):
            return cls(run, home, stored.of_run(described), described.path, is_own(described.path), bool(described_by))
        if not (folder.is_dir() or described_by or is_served):  # an export may have been put on the Hub
            folder = ModelSource(str(model)).side_folder
        if found := stored.in_folder(folder):
            return cls(run, home, found[0], folder, found[1], bool(described_by))
        require(not described_by, f"--production: {described_by} is no run, and no export that describes production")
        return cls(run, home, Production())

    def is_trained(self, model: Location) -> bool:
        """Whether MODEL is known to be the result of a run. `--production` does not say that."""
        is_described = self.described_in and not self.is_borrowed
        return bool(self.home or is_described or (Path(model).expanduser() / PRODUCTION_FILE).is_file())

    def asked_as(self, settings: EvaluationSettings) -> Production:
        """With the user's departures, but for the decoding."""
        production = settings.applied_to(self.production)
        if not (self.is_own or settings.replaces_tools):
            self._require_trusted_tools(settings.trust_run)
        require(
            not is_redacted(str(production.chat_template_kwargs)),
            f"{self.described_in} leaves out a part of its chat_template_kwargs. Give them as --chat_template_kwargs",
        )
        return production

    def _require_trusted_tools(self, trust_run: bool) -> None:
        named = {"tools": self.production.tools, "environment_factory": self.production.environment_factory}
        if self.described_in and any(named.values()):
            require(
                run_at(self.described_in),
                f"{self.described_in} was made elsewhere, and does not carry the code of its tools. Give --tools",
            )
            require_trusted(self.described_in, None if trust_run else {"model": named})

    def grader_entry(self, trust_run: bool) -> dict[str, Any] | None:
        """None is the default grader."""
        entry = self.production.grader
        if self.is_own or not stored.needs_trust(entry):
            return entry
        assert self.described_in
        require(
            run_at(self.described_in),
            f"{self.described_in} was made elsewhere, and does not carry its grader, {entry['class_path']!s:.200}, "
            "which could run code or reach a server. Give --grader",
        )
        require_trusted(self.described_in, None if trust_run else {"model": {"grader": entry}})
        return entry

    def sampler_entry(self, trust_run: bool) -> dict[str, Any] | None:
        """Only a run has one, since it says nothing of how the model is called."""
        if not self.run:
            return None
        entry = read_settings(self.run).model.sampler
        require_trusted(self.run.path, None if trust_run else {"model": {"sampler": entry}})
        return entry

    def data(self, settings: EvaluationSettings) -> DataSettings | None:
        """The run's data settings, with its files where they now are."""
        moved: dict[str, Any] = {"train_files": settings.train_files, "val_files": settings.val_files}
        if not self.run:
            require(
                not (settings.base_model or any(moved.values())), "only a run has a base model and data that can move"
            )
            return None
        data = read_settings(self.run).data
        for key, files in moved.items():
            require(getattr(data, key) or not files, f"--{key}: the run had none. Give other problems as --benchmarks")
        data = replace(data, **{key: files for key, files in moved.items() if files})
        if data.val_files and data.train_files:  # the training files are then not read, and need not be there
            data = replace(data, train_files=data.val_files)
        has_moved = settings.data_root and data.root and not Path(data.root).exists()
        return replace(data, root=str(settings.data_root)) if has_moved else data

    def require_room(self, out: Path) -> None:
        if self.home:
            require_replaceable(out / TIMELINE, ("step", "policy/length"), "--out")
            require_replaceable(out / RUN, ("format_version", "decoding", "device_hours"), "--out")

    def record_run(self, out: Path) -> None:
        """What a report needs of the run, which may be elsewhere by then."""
        if not ((run := self.home) and run.metrics.exists()):
            return
        write_text(out / TIMELINE, as_lines(rows := list(sound_rows(run.metrics))))
        seconds, checkpoint = sum(row.get("time/step", 0) for row in rows), run.last_checkpoint()
        hours = seconds * ranks_that_wrote(checkpoint) / 3600 if checkpoint else None
        decoding = read_settings(run).model.served_decoding.stated()
        write_json(out / RUN, {"format_version": FORMAT_VERSION, "decoding": decoding, "device_hours": hours})


def run_at(model: Location) -> RunFolder | None:
    run = RunFolder(Path(model).expanduser())
    return run if run.config.is_file() and not (run.path / "config.json").exists() else None
