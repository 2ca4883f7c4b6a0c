"""The Trainer: it puts a run together from the method, the upkeep callbacks and the run's folder."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any
from warnings import filterwarnings
from weakref import WeakValueDictionary

import lightning
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping

from crt_lightning.base.arguments import config_entry
from crt_lightning.base.console import quieten_libraries, say, warn
from crt_lightning.base.errors import require
from crt_lightning.base.ranks import world_size
from crt_lightning.callbacks import Checkpoints, Export, Progress, RewardCallback, Samples, StageSwitch
from crt_lightning.callbacks.default import missing_from_method
from crt_lightning.callbacks.reward import reward_callback
from crt_lightning.callbacks.upkeep.collapse import CollapseWatch
from crt_lightning.callbacks.upkeep.grading_record import GradingRecord
from crt_lightning.callbacks.upkeep.held_out import Summary, Validation
from crt_lightning.callbacks.upkeep.logs import ConfigRecord, Dashboard, MetricsLog
from crt_lightning.callbacks.upkeep.meters import PeakMemory, StepMeter
from crt_lightning.callbacks.upkeep.saving import Interruptions, ModelFiles, WarmStarting
from crt_lightning.callbacks.upkeep.trackers import Trackers
from crt_lightning.collect.models import samplers_of
from crt_lightning.data import ProblemDataModule
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.module import GRPOModule
from crt_lightning.run.checkpoint import read_metadata, settings_in
from crt_lightning.run.config import Config, RunConfig, as_config
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.job import Job, job_of, settle, source_of
from crt_lightning.run.launch import (
    FOLDER_VARIABLE,
    explaining_trainer_errors,
    fixed_trainer_arguments,
    seeded,
    supervising,
)
from crt_lightning.run.resume import allowed_changes, find_checkpoint, find_resumption
from crt_lightning.run.warm_start import WarmStart
from crt_lightning.settings.fields import AUTO, as_list, built_from
from crt_lightning.settings.run import RunSettings, TrainerArguments, TrainerSettings
from crt_lightning.training.check import CheckResult, Preflight
from crt_lightning.training.planner import choices, planned, with_rows_to_take
from crt_lightning.training.planning import announce, circumstances_of, guard_in, require_honest_guard
from crt_lightning.training.trial import Stopwatch, keeping_state

__all__ = ["Trainer"]

# Each has a config key of its own, so that it survives a swap of the method.
UPKEEP: dict[str, Any] = {"checkpoints": Checkpoints, "export": Export, "samples": Samples, "progress": Progress}
_MEMORY_ADVICE = (
    "Lower model.update.token_budget or the sampler's cache_gib, or turn on model.update.activation_checkpointing"
)
_folders_named: Counter[str] = Counter()
_have_trained: WeakValueDictionary[int, Callback] = WeakValueDictionary()  # by id, since a dataclass has no hash


class _JobTrainer(lightning.Trainer):
    job: Job

    def follow(self, job: Job) -> None:
        self.job = job


class Trainer(_JobTrainer):
    """Trains a GRPOModule and writes a run's folder. Lightning's other arguments are fixed by this way of training."""

    @built_from(TrainerArguments)
    def __init__(self, settings: TrainerArguments) -> None:
        quieten_libraries()
        root = settings.default_root_dir or (os.environ.get(FOLDER_VARIABLE) if world_size() == 1 else None)
        self._settings, self._has_named_folder = settings, bool(root)
        self._folder = RunFolder(Path(root).expanduser().absolute() if root else _new_folder())
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if settings.seed is None else settings.seed
        self._method, self._upkeep = _sorted_out(as_list(settings.callbacks))
        # Taken now, since another library's callback may change its attributes once it runs.
        self._entries = [_entry(callback) for callback in self._method]
        self._trackers, interval = Trackers(as_list(settings.logger)), settings.val_check_interval
        max_steps = -1 if settings.max_steps == AUTO else settings.max_steps
        with explaining_trainer_errors():
            super().__init__(
                **_hardware(settings),
                logger=settings.logger is not False and [Dashboard(self._folder.path), *self._trackers.loggers],
                callbacks=self._in_order(),
                max_epochs=1 if settings.max_epochs is None and max_steps == -1 else settings.max_epochs,
                max_steps=max_steps,
                max_time=settings.max_time,
                val_check_interval=interval,
                limit_val_batches=1.0 if interval else 0,
                check_val_every_n_epoch=None if interval else 1,
                profiler=settings.profiler,
                detect_anomaly=settings.detect_anomaly,
                default_root_dir=self._folder.path,
            )
        # Asked now, since once `check` has started the ranks, Lightning takes them for another launcher's.
        strategy: Any = self.strategy
        are_started = world_size() > 1 or strategy.cluster_environment.creates_processes_externally
        self._starts_its_ranks = self.num_nodes == 1 and not are_started

    def fit(  # type: ignore[override]
        self,
        model: GRPOModule,
        datamodule: ProblemDataModule,
        *,
        ckpt_path: str | Path | None = None,
        regrade: bool = False,
    ) -> None:
        """Train. `ckpt_path` is a checkpoint to resume from, or "last" for the newest in the run's folder.

        `regrade` accepts a grader that has changed since then, and scores the original model again with it.
        """
        checkpoint = self._checkpoint(ckpt_path)
        job = self._job_for(model, datamodule, checkpoint)
        if checkpoint:
            settings, defaults = job.config.settings, self._config(job.settings, plugins_at_defaults=True)
            resumption = find_resumption(checkpoint, ckpt_path == "last", self._folder, settings, defaults, regrade)
            job = replace(job, resumption=resumption, regrade=regrade)
            if resumption.in_place:
                self._trackers.continue_runs(read_metadata(checkpoint))
        else:
            self._require_fresh_start(job)
            if self._folder.ended_before_saving:
                say(f"The run in {self._folder.path} ended before its first checkpoint, so it begins again")
        self.job = job
        if self.loggers:
            self.loggers = [Dashboard.of(job, reward_callback(self)), *self._trackers.loggers]
        continuing = job.resumption is not None and job.resumption.in_place
        claim = self._folder.claimed(continuing) if self.is_global_zero else nullcontext()
        self._require_shared_folder()
        with claim, self._naming_last_checkpoint(), self._running(self, model):
            try:
                super().fit(model, datamodule=datamodule, ckpt_path=checkpoint)
            finally:
                _have_trained.update({id(each): each for each in self._method if self.global_step})

    def validate(  # type: ignore[override]
        self,
        model: GRPOModule,
        datamodule: ProblemDataModule,
        *,
        ckpt_path: str | Path | None = None,
        regrade: bool = False,
    ) -> list[dict[str, float]]:
        """Score a checkpoint on its run's held-out problems. As in Lightning, the metrics come in a list of one.

        By default it is the run's last checkpoint. If the run has none, this scores the base model.
        """
        ckpt_path = ckpt_path or ("last" if self._folder.last_checkpoint() else None)
        checkpoint, summary = self._checkpoint(ckpt_path), Summary()
        require(checkpoint or not ckpt_path, f"--ckpt_path last: there is no checkpoint in {self._folder.path}")
        job = replace(self._job_for(model, datamodule, checkpoint), regrade=regrade and checkpoint is not None)
        if checkpoint:
            metadata, defaults = read_metadata(checkpoint), self._config(job.settings, plugins_at_defaults=True)
            # With other settings the base's score would not be comparable.
            allowed_changes(metadata["config"], job.config.settings, defaults, regrade)
            summary.load_state_dict(metadata["callbacks"][summary.state_key])
            # The checkpoint holds the state of the training callbacks too, which have no part here.
            filterwarnings("ignore", message="Be aware that when using `ckpt_path`")
        else:
            warn(f"there is no checkpoint, so this scores the base model, {job.source.name}. --ckpt_path names one")
        scoring = [_Planning(self._planned), GradingRecord(self._method), Validation(summary, log=None)]
        trainer = _QuietTrainer(job, scoring)
        with self._running(trainer, model):
            trainer.validate(model, ckpt_path=checkpoint, datamodule=datamodule, verbose=False)
        return [{name: float(value) for name, value in trainer.callback_metrics.items()}]

    def check(self, model: GRPOModule, datamodule: ProblemDataModule) -> CheckResult:
        """Say whether the run is worth starting, and what it will cost. It keeps nothing, so `fit` can follow."""
        preflight = Preflight(self._method_in_trials)
        self._try(model, datamodule, preflight.trial_of, preflight.callbacks)
        return preflight.result

    def time_a_step(self, model: GRPOModule, datamodule: ProblemDataModule) -> float:
        """The seconds that one of the run's first steps would take. It keeps nothing, so `fit` can follow."""
        watch = Stopwatch()
        callbacks = [StepMeter(), *self._method_in_trials, WarmStarting(), watch]
        self._try(model, datamodule, lambda job, _: watch.trial_of(job), callbacks)
        return watch.seconds

    @property
    def _method_in_trials(self) -> list[Callback]:
        """Lightning's own callbacks watch the validation and the loggers, and a trial has neither."""
        kept = (each for each in self._method if not type(each).__module__.startswith("lightning."))
        return [each for each in kept if not isinstance(each, StageSwitch)]

    def _try(
        self, model: GRPOModule, data: ProblemDataModule, trial_of: Callable[[Job, Any], Job], callbacks: list[Callback]
    ) -> None:
        self._require_fresh_start(job := self._job_for(model, data, None))
        planning = _Planning(lambda trainer: trial_of(self._planned(trainer), trainer))
        trainer = _QuietTrainer(job, [planning, *callbacks], max_epochs=1, limit_val_batches=0)
        with keeping_state(self._method_in_trials), self._running(trainer, model):
            trainer.fit(model, datamodule=data)

    def _in_order(self) -> list[Callback]:
        """The step's line comes before what the method says about it, and the files after, with all that it added."""
        upkeep, log, summary = self._upkeep, MetricsLog(), Summary()
        starting = [Interruptions(), _Planning(self._planned), _EpochsAsSteps(), ConfigRecord(), self._trackers]
        before = [*starting, GradingRecord(self._method), ModelFiles(), StepMeter(), upkeep["progress"]]
        after = [PeakMemory(), log, CollapseWatch(), upkeep["samples"], upkeep["export"], summary]
        # The score from before training is the original model's, so a warm start comes after it.
        return [*before, *self._method, *after, Validation(summary, log), WarmStarting(), upkeep["checkpoints"]]

    def _checkpoint(self, ckpt_path: str | Path | None) -> Path | None:
        folder = self._folder if self._has_named_folder or self._folder.last_checkpoint() else None
        return find_checkpoint(str(ckpt_path), folder, self.is_global_zero) if ckpt_path else None

    def _job_for(self, model: GRPOModule, data: ProblemDataModule, checkpoint: Path | None) -> Job:
        require(
            isinstance(model, GRPOModule) and isinstance(data, ProblemDataModule),
            "this Trainer takes a GRPOModule and a ProblemDataModule",
        )
        own = {each.name: getattr(self._settings, each.name) for each in fields(TrainerSettings)}
        given = RunSettings(
            seed_everything=self._seed,
            model=model.settings,
            data=data.settings,
            trainer=replace(TrainerSettings(**own), callbacks=self._method),
            **{key: callback.settings for key, callback in self._upkeep.items()},
        )
        settings = settle(given, source := source_of(given), settings_in(checkpoint) if checkpoint else None)
        settings = with_rows_to_take(settings, (method := reward_callback(self)).own_batches)
        tools, warm_start = (
            ToolSet.of(settings.model.tools, settings.model.environment_factory),
            settings.model.warm_start,
        )
        prompts = PromptFormat.of(settings.production, tools.offered)
        require(not tools or method.suits_episodes, f"{type(method).__name__} cannot train episodes. Take crt_steady")
        return Job(
            settings,
            RunConfig.of(self._config(settings), self._folder),
            source,
            prompts,
            method.regimen(prompts, source),
            max_loss=guard.epsilon if (guard := guard_in(self._method)) else 0.0,
            warm_start=WarmStart(os.fspath(warm_start), source) if warm_start else None,
            tools=tools,
        )

    def _planned(self, trainer: Any) -> Job:
        """The running trainer's job with nothing left at auto. Its data has been read by now."""
        job, data, given = job_of(trainer), trainer.datamodule, job_of(trainer).settings
        hardware = trainer.strategy.root_device, trainer.world_size
        settings = given
        if choices(given, given):
            sizes = data.problems_read, data.repeated_share, data.longest_prompt
            case = circumstances_of(given, job.source, *sizes, *hardware)
            settings = planned(given, case)
        data.keep_for_guard(settings.data.guard_fraction)
        if trainer.state.fn == "fit":
            steps = settings.trainer.step_limit(data.steps_an_epoch(settings.data.batch_size))
            announce(given, settings, has_grpo=steps is None or job.regimen.steps_of_grpo(steps) > 0)
            require_honest_guard(settings, data.problems_read - len(data.guard_rows))
        return replace(job, settings=settings, config=RunConfig.of(self._config(settings), self._folder))

    def _config(self, settings: RunSettings, plugins_at_defaults: bool = False) -> Config:
        config = as_config(replace(settings, trainer=replace(settings.trainer, callbacks=None)), plugins_at_defaults)
        at_defaults = (config_entry(callback, at_defaults=True) for callback in self._method)
        config["trainer"]["callbacks"] = list(at_defaults if plugins_at_defaults else self._entries)
        return config

    def _require_fresh_start(self, job: Job) -> None:
        used = [type(each).__name__ for each in self._method if id(each) in _have_trained and each.state_dict()]
        require(
            not used, f"{', '.join(used)} would carry state over from an earlier run. Make new callbacks and a Trainer"
        )
        if job.warm_start:
            job.warm_start.check()
        elif run := RunFolder.of_export(job.source.name):
            warn(
                f"model.name is an export of the run {run.path}, so that trained model becomes the reference and the "
                "base of every comparison. To keep the original as both, name it, and give the export as "
                "model.warm_start"
            )

    @contextmanager
    def _running(self, trainer: lightning.Trainer, model: GRPOModule) -> Iterator[None]:
        for sampler in samplers_of(model.settings):
            sampler.check(job_of(trainer).source)
        timeout = "trainer.rank_timeout", self._settings.rank_timeout
        with seeded(self._seed), closing(model.settings.grader):
            if self.world_size > 1 and not self._has_named_folder:
                os.environ[FOLDER_VARIABLE] = str(self._folder.path)
            with supervising(trainer.strategy, model.close_samplers, _MEMORY_ADVICE, timeout):
                yield

    def _require_shared_folder(self) -> None:
        require(
            self.world_size == 1 or self._has_named_folder or self._starts_its_ranks,
            "give trainer.default_root_dir: ranks that start separately must be told one folder that all can reach",
        )

    @contextmanager
    def _naming_last_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if checkpoint := self._folder.last_checkpoint():
                error.add_note(f"The last checkpoint is {checkpoint.name}. {self._folder.how_to_resume}")
            raise


class _QuietTrainer(_JobTrainer):
    """One on the job's devices that writes nothing."""

    def __init__(self, job: Job, callbacks: list[Callback], **arguments: Any) -> None:
        hardware = _hardware(job.settings.trainer)
        super().__init__(**hardware, callbacks=callbacks, logger=False, enable_checkpointing=False, **arguments)
        self.job = job


class _Planning(Callback):
    """It comes before every callback that reads the job."""

    def __init__(self, plan: Callable[[Any], Job]) -> None:
        self._plan = plan

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        trainer.follow(self._plan(trainer))


class _EpochsAsSteps(Callback):
    """Lightning's count of epochs slips on resuming at the end of one. Its count of steps does not."""

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if (
            limit := job_of(trainer).settings.trainer.step_limit(len(trainer.datamodule.train_dataloader()))
        ) is not None:
            trainer.fit_loop.epoch_loop.max_steps = limit
        trainer.fit_loop.max_epochs = -1


def _hardware(settings: TrainerSettings) -> dict[str, Any]:
    given = {key: getattr(settings, key) for key in ("devices", "num_nodes", "plugins", "deterministic")}
    return given | fixed_trainer_arguments(settings.accelerator, settings.rank_timeout)


def _sorted_out(callbacks: list[Callback]) -> tuple[list[Callback], dict[str, Any]]:
    """The method, in which exactly one callback sets the rewards, and each upkeep callback by its config key."""
    for callback in callbacks:
        require(isinstance(callback, Callback), f"trainer.callbacks: {callback!r:.80} is not an instance of a Callback")
    upkeep = {}
    for key, kind in UPKEEP.items():
        given = [callback for callback in callbacks if isinstance(callback, kind)]
        require(
            len(given) <= 1, f"trainer.callbacks: give one {kind.__name__} at most. In a config it is the key {key}"
        )
        upkeep[key] = given[0] if given else kind()
    method = [callback for callback in callbacks if not isinstance(callback, tuple(UPKEEP.values()))]
    method = [*(kind() for kind in missing_from_method(map(type, method))), *method]
    names = [type(callback).__name__ for callback in method if isinstance(callback, RewardCallback)]
    require(len(names) == 1, f"trainer.callbacks: {' and '.join(names)} each set the rewards; keep one")
    return method, upkeep


def _entry(callback: Callback) -> dict[str, Any]:
    entry = config_entry(callback)
    if isinstance(callback, EarlyStopping) and "min_delta" in entry.get("init_args", {}):
        entry["init_args"]["min_delta"] = abs(callback.min_delta)  # it keeps that with the sign that its mode needs
    return entry


def _new_folder() -> Path:
    """One that no other Trainer of this process has, even if they are made within a second."""
    stamp = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    _folders_named[stamp] += 1
    return Path(stamp if _folders_named[stamp] == 1 else f"{stamp}_{_folders_named[stamp]}").absolute()
