"""The layout of a run's folder, and the rule that a new run never overwrites an old one."""

import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import yaml

from crt_lightning.base.errors import require
from crt_lightning.base.files import LOCK_FILE, locked_folder
from crt_lightning.run.trust import OWN_MARK, is_own, mark_as_own

_OF_STEPS = ("metrics.jsonl", "samples", "exports")
_CONTENTS = ("config.yaml", "summary.json", "held_out.json", "checkpoints", "from_python", *_OF_STEPS)
# A config that a run has written has these groups. One from --print_config has ckpt_path as well.
_GROUPS = {"seed_everything", "model", "data", "trainer", "checkpoints", "export", "samples", "progress"}
_EVENT_FILES = "events.out.tfevents.*"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of_export(cls, model: str) -> "RunFolder | None":
        """The run that exported this model, if it still lies there."""
        path = Path(model).expanduser().resolve()
        run = cls(path.parent.parent)
        # Another project may keep its models under exports/ too, beside a config.yaml of its own.
        return run if path in run.saved("exports").values() and run.config.is_file() and run.metrics.is_file() else None

    @property
    def from_python(self) -> Path:
        """Copies of the rows and functions that the run was given as objects."""
        return self.path / "from_python"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def held_out(self) -> Path:
        """The questions that were split from the training rows."""
        return self.path / "held_out.json"

    @property
    def is_a_run(self) -> bool:
        """A user's project may have a config.yaml too."""
        try:
            keys = set(yaml.safe_load(self.config.read_bytes()))
        except (OSError, TypeError, RecursionError, yaml.YAMLError):
            return False
        has_begun = (self.path / LOCK_FILE).exists() or self.metrics.exists() or self.last_checkpoint()
        return keys >= _GROUPS and "ckpt_path" not in keys and bool(has_begun)

    @property
    def ended_before_saving(self) -> bool:
        if self.last_checkpoint() or self.summary.exists():
            return False
        has_begun = (self.path / LOCK_FILE).exists() or any(self.path.glob(_EVENT_FILES))
        return self.is_a_run if self.config.exists() else has_begun and set(self._found()) <= {"from_python"}

    @property
    def how_to_resume(self) -> str:
        return f"To go on:\n  crt-lightning fit --config {shlex.quote(str(self.config))} --ckpt_path last"

    def samples(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step}.jsonl"

    def export(self, step: int) -> Path:
        return self.path / "exports" / f"step-{step}"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def saved(self, kind: str) -> dict[int, Path]:
        """The checkpoints, exports or samples that exist, by step, oldest first."""
        matches = ((re.fullmatch(r"step-(\d+)", path.stem), path) for path in (self.path / kind).glob("step-*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def unfinished(self) -> list[Path]:
        """Folders that were being written or removed when the run was killed."""
        return [path for kind in ("checkpoints", "exports") for path in (self.path / kind).glob(".step-*")]

    def last_checkpoint(self) -> Path | None:
        return next(reversed(self.saved("checkpoints").values()), None)

    def set_aside_after(self, step: int) -> None:
        """For the damaged checkpoints that a resume has passed over. A fault of the disk may pass, so they are kept."""
        for later, folder in self.saved("checkpoints").items():
            if later > step:
                folder.rename(_unused(folder.parent, f"damaged-{folder.name}"))

    @contextmanager
    def claimed(self, continuing: bool) -> Iterator[None]:
        """Hold the folder for one process. A new run that fails before its first step leaves nothing behind."""
        made_folder, restarts = not self.path.exists(), self.ended_before_saving
        had_config = self.config.exists()
        with locked_folder(self.path, "trainer.default_root_dir"):
            if restarts:
                self._set_aside_attempt()
            elif not continuing:
                self._require_unused()
            else:
                require(
                    self.is_a_run or not had_config,
                    f"{self.config} is not as a run writes it, and resuming would replace it. Give it another name",
                )
            older_events = set(self.path.glob(_EVENT_FILES))
            try:
                yield
            except BaseException:
                if not had_config and not continuing and not self.metrics.exists():
                    events = set(self.path.glob(_EVENT_FILES)) - older_events
                    for file in (self.config, self.held_out, self.path / LOCK_FILE, *events):
                        file.unlink(missing_ok=True)
                    for folder in (self.from_python, self.path / OWN_MARK):
                        shutil.rmtree(folder, ignore_errors=True)
                    if made_folder:
                        with suppress(OSError):
                            self.path.rmdir()
                raise

    def _set_aside_attempt(self) -> None:
        if self.metrics.exists():
            (attempt := _unused(self.path, "attempt")).mkdir()
            shutil.copy(self.config, attempt)
            if is_own(self.path):
                mark_as_own(attempt)
            for path in (*self.path.glob(_EVENT_FILES), *(self.path / name for name in reversed(_OF_STEPS))):
                if path.exists():
                    path.rename(attempt / path.name)

    def _found(self) -> list[str]:
        return [name for name in _CONTENTS if (self.path / name).exists()]

    def _require_unused(self) -> None:
        found = self._found()
        resume = ", or continue that run with --ckpt_path last" if self.last_checkpoint() else ""
        require(
            not found, f"{self.path} already holds {', '.join(found)}. Name another trainer.default_root_dir{resume}"
        )


def _unused(parent: Path, name: str) -> Path:
    return next(path for number in count(1) if not (path := parent / f"{name}-{number}").exists())
