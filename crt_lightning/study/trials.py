"""One training run and its evaluation, as the commands that a user would type."""

import hashlib
import json
import multiprocessing
import os
import runpy
import sys
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.files import require_replaceable
from crt_lightning.base.text import printable
from crt_lightning.grading.fingerprint import shareable
from crt_lightning.results.store import FORMAT_VERSION, differences, read_json, write_json
from crt_lightning.run.folder import RunFolder

_LOG_LINES_SHOWN = 8
_PRELOADED = ["crt_lightning.training.configured", "crt_lightning.evaluation.evaluate", "torch._dynamo"]


@dataclass(frozen=True)
class Trial:
    """`fit` and `evaluate` map flags to values."""

    folder: Path
    configs: list[Path]
    fit: Mapping[str, Any]
    evaluate: Mapping[str, Any]

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.folder / "run")

    @property
    def results(self) -> Path:
        return self.folder / "results"

    @property
    def finished(self) -> Path:
        return self.folder / "finished"

    def claim(self) -> None:
        """Refuse to take a run that was made in another way for this one."""
        contents = json.dumps([yaml.safe_load(config.read_bytes()) for config in self.configs], default=str)
        record = {"format_version": FORMAT_VERSION, "configs": hashlib.sha256(contents.encode()).hexdigest()[:16]}
        record |= {**self.fit, **{f"evaluate.{flag}": value for flag, value in self.evaluate.items()}}
        record = {flag: value for flag, value in record.items() if not flag.endswith("trust_run")}
        require_replaceable(file := self.folder / "trial.json", ("format_version", "configs"), "--out")
        if file.exists() and (self.run.last_checkpoint() or self.run.summary.exists()):
            changes = differences(read_json(file), record)
            advice = f"{self.folder} was run under other settings. Remove it, or name another --out"
            require(not changes, "\n  ".join([advice, *changes.values()]))
        write_json(file, shareable(record))

    def commands(self) -> list[list[str]]:
        evaluate = ["evaluate", str(self.run.path), f"--out={self.results}", *_flags(self.evaluate)]
        if self.run.summary.exists():
            return [evaluate]
        fit = ["fit", *(f"--config={config}" for config in self.configs), *_flags(self.fit)]
        resume = ["--ckpt_path=last"] if self.run.last_checkpoint() else []
        return [[*fit, f"--trainer.default_root_dir={self.run.path}", *resume], evaluate]


class Runner:
    """Runs `jobs` trials at a time. A failure lets those under way finish, and starts no more."""

    def __init__(self, jobs: int, environment: Mapping[str, str]) -> None:
        self._jobs, self._environment = jobs, environment
        self._stopping = threading.Event()

    def finish(self, trials: Iterable[Trial]) -> None:
        for trial in (trials := list(trials)):
            trial.claim()
        waiting = [trial for trial in trials if not trial.finished.exists()]
        print(f"{len(waiting)} to run, {len(trials) - len(waiting)} finished already", flush=True)
        with ThreadPoolExecutor(self._jobs) as threads:
            try:
                running = {threads.submit(self._run, trial): trial for trial in waiting}
                for count, done in enumerate(as_completed(running), 1):
                    done.result()
                    print(printable(f"{count}/{len(waiting)}: {running[done].folder}"), flush=True)
            except BaseException:
                self._stopping.set()
                raise

    def _run(self, trial: Trial) -> None:
        log = trial.folder / "log.txt"
        for command in trial.commands():
            if self._stopping.is_set():
                return
            if run_command(command, log, self._environment):
                self._stopping.set()
                ending = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
                raise CRTError("\n  ".join([f"{command[0]} failed. {log} ends:", *ending]))
        trial.finished.touch()


def _flags(settings: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in settings.items():
        if name in ("benchmarks", "steps") and isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        else:
            flags.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return flags


def run_command(command: list[str], log: Path, environment: Mapping[str, str]) -> int | None:
    """As `python -m crt_lightning COMMAND >> LOG 2>&1`. Returns the exit status.

    Each process is forked from one that has done the imports, which take seconds.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_become, args=(command, log, dict(environment)))
    process.start()
    process.join()
    return process.exitcode


def _become(command: list[str], log: Path, environment: dict[str, str]) -> None:
    import torch

    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    # Lightning starts further ranks with the command line that it finds here.
    sys.argv[1:] = command
    runpy.run_module("crt_lightning", run_name="__main__", alter_sys=True)
