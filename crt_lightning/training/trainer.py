"""The Trainer: it puts a run together from the method, the upkeep callbacks and the run's folder."""

import inspect
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal
from warnings import filterwarnings
from weakref import WeakValueDictionary

import lightning
from lightning import Callback, LightningModule
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync, Precision
from lightning.pytorch.profilers import Profiler

from crt_lightning.base.arguments import Remembered, arguments_of, config_entry, plain_arguments
from crt_lightning.base.console import quieten_libraries, say, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.callbacks import Checkpoints, EffortLevels, Export, Progress, RewardCallback, Samples
from crt_lightning.callbacks.crt import missing_from_method
from crt_lightning.callbacks.upkeep.collapse import CollapseWatch
from crt_lightning.callbacks.upkeep.grading_record import GradingRecord
from crt_lightning.callbacks.upkeep.held_out import Summary, Validation
from crt_lightning.callbacks.upkeep.logs import ConfigRecord, Dashboard, MetricsLog
from crt_lightning.callbacks.upkeep.saving import Interruptions
from crt_lightning.collect.collector import PLAIN
from crt_lightning.core.effort import LEVELS_FILE
from crt_lightning.data import ProblemDataModule
from crt_lightning.module import GRPOModule
from crt_lightning.run.checkpoint import read_metadata
from crt_lightning.run.config import MOVED_TRAINER_KEYS, NOT_IN_CONFIG, RunConfig
from crt_lightning.run.folder import RunFolder
from crt_lightning.run.launch import (
    explaining_trainer_errors,
    fixed_trainer_arguments,
    require_rank_timeout,
    seeded,
    step_limit,
    supervising,
)
from crt_lightning.run.resume import allowed_changes, find_checkpoint, find_resumption, with_inherited
from crt_lightning.training.check import CheckResult, Preflight

__all__ = ["Trainer"]

Plugin = Precision | ClusterEnvironment | CheckpointIO | LayerSync
# Each has a config key of its own, so that it survives a swap of the method.
UPKEEP: dict[str, type[Callback]] = {
    "checkpoints": Checkpoints,
    "export": Export,
    "samples": Samples,
    "progress": Progress,
}
# How the first rank tells those that Lightning launches for it which folder it has named.
_FOLDER_VARIABLE = "CRT_LIGHTNING_RUN_FOLDER"
_HARDWARE_KEYS = ("accelerator", "devices", "num_nodes", "plugins", "deterministic")
_MEMORY_ADVICE = (
    "Lower model.update.token_budget or the sampler's cache_gib, or turn on model.update.activation_checkpointing"
)
_folders_named: Counter[str] = Counter()
_have_trained: WeakValueDictionary[int, Callback] = WeakValueDictionary()  # by id, since a dataclass has no hash


class Trainer(Remembered, lightning.Trainer):
    """Trains a GRPOModule and writes a run's folder. Lightning's other arguments are fixed by this way of training.

    Args:
        accelerator: cuda, cpu, or auto for a GPU if there is one.
        devices: How many to use on each node, a list of their numbers, or auto for all.
        num_nodes: The number of machines.
        logger: Further loggers beside TensorBoard, which get the metrics and the settings. false turns all off.
        callbacks: The method, and any others such as EarlyStopping. If none sets the rewards, the method is CRT.
        max_epochs: Stop after this many passes over the data. With no limit on steps either, it is 1.
        max_steps: Stop after this many steps. A step is one batch of problems. -1 is no limit.
        max_time: Stop and save after this long, as DD:HH:MM:SS.
        val_check_interval: Score the held-out problems after this many steps. null scores them only at both ends.
        deterministic: Make torch use deterministic kernels.
        profiler: One of Lightning's profilers, such as simple.
        detect_anomaly: Have autograd find the operation that gave a NaN. It is slow.
        plugins: Lightning's plugins, such as a cluster environment.
        default_root_dir: The run's folder. null is a new one under runs/.
        rank_timeout: Seconds that one rank waits for another before it stops the run.
        seed: Sets every random draw. None is the seed given to Lightning's `seed_everything`, or else 0.
        config: The parsed config that the arguments were built from. None reads the settings off the objects.
    """

    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        devices: list[int] | str | int = 1,
        num_nodes: int = 1,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        max_epochs: int | None = None,
        max_steps: int = -1,
        max_time: str | timedelta | dict[str, int] | None = None,
        val_check_interval: int | None = None,
        deterministic: bool | Literal["warn"] | None = None,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        plugins: Plugin | list[Plugin] | None = None,
        default_root_dir: str | Path | None = None,
        rank_timeout: float = 10800.0,
        seed: int | None = None,
        config: dict[str, Any] | None = None,
        **fixed: Any,
    ) -> None:
        for name in fixed:
            hint = f"Here that is {MOVED_TRAINER_KEYS[name]}" if name in MOVED_TRAINER_KEYS else "See help(Trainer)"
            raise CRTError(f"this Trainer takes no {name}. {hint}")
        interval = val_check_interval
        require(
            interval is None or (type(interval) is int and interval > 0),
            "trainer.val_check_interval is a number of steps",
        )
        require_rank_timeout(rank_timeout, "trainer.rank_timeout")
        self._rank_timeout = rank_timeout
        quieten_libraries()
        root = default_root_dir or os.environ.get(_FOLDER_VARIABLE)
        self._has_named_folder, self._config = bool(root), config
        self._folder = RunFolder(Path(root).expanduser().absolute() if root else _new_folder())
        self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self._method, self._upkeep = _sorted_out(as_list(callbacks))
        # Taken now, since another library's callback may change its attributes once it runs.
        self._entries = [_entry(callback) for callback in self._method]
        self._record, self._other_loggers = ConfigRecord(), as_list(logger)
        self._grading, self._summary, self._watch = GradingRecord(self._method), Summary(), CollapseWatch()
        with explaining_trainer_errors():
            super().__init__(
                **fixed_trainer_arguments(accelerator, rank_timeout),
                devices=devices,
                num_nodes=num_nodes,
                logger=logger is not False and [Dashboard(self._folder.path), *self._other_loggers],
                callbacks=self._in_order(),
                max_epochs=1 if max_epochs is None and max_steps == -1 else max_epochs,
                max_steps=max_steps,
                max_time=max_time,
                val_check_interval=interval,
                limit_val_batches=1.0 if interval else 0,
                check_val_every_n_epoch=None if interval else 1,
                deterministic=deterministic,
                profiler=profiler,
                detect_anomaly=detect_anomaly,
                plugins=plugins,
                default_root_dir=self._folder.path,
            )
        # Asked now, since once `check` has started the ranks, Lightning takes them for another launcher's.
        strategy: Any = self.strategy
        self._starts_its_ranks = self.num_nodes == 1 and not strategy.cluster_environment.creates_processes_externally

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
        config, defaults = self._settle(model, datamodule, checkpoint)
        resumption = None
        if checkpoint:
            is_newest = ckpt_path == "last"
            resumption = find_resumption(checkpoint, is_newest, self._folder, config.settings, defaults, regrade)
        else:
            self._require_fresh_start(model)
            if self._folder.ended_before_saving:
                say(f"The run in {self._folder.path} ended before its first checkpoint, so it begins again")
        regrade = regrade and checkpoint is not None
        self._grading.regrade = self._summary.needs_regrading = self._watch.has_new_grader = regrade
        self._record.config, self._record.resumption = config, resumption
        if resumption and self.loggers:
            self.loggers = [Dashboard(self._folder.path, resumption.step + 1), *self._other_loggers]
        continuing = resumption is not None and resumption.in_place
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
        config, defaults = self._settle(model, datamodule, checkpoint)
        if checkpoint:
            metadata = read_metadata(checkpoint)
            # With other settings the base's score would not be comparable.
            allowed_changes(metadata["config"], config.settings, defaults, regrade)
            summary.needs_regrading = regrade
            summary.load_state_dict(metadata["callbacks"][summary.state_key])
            # The checkpoint holds the state of the training callbacks too, which have no part here.
            filterwarnings("ignore", message="Be aware that when using `ckpt_path`")
        else:
            warn(f"there is no checkpoint, so this scores the base model, {model.source.name}. --ckpt_path names one")
        trainer = self._bare([GradingRecord(self._method, regrade), Validation(summary, log=None)])
        with self._running(trainer, model):
            trainer.validate(model, ckpt_path=checkpoint, datamodule=datamodule, verbose=False)
        return [{name: float(value) for name, value in trainer.callback_metrics.items()}]

    def check(self, model: GRPOModule, datamodule: ProblemDataModule) -> CheckResult:
        """Say whether the run is worth starting, and what it will cost. It keeps nothing, so `fit` can follow."""
        self._require_fresh_start(model)
        preflight = Preflight(self._settle(model, datamodule, None)[0].settings, self._method)
        trainer = self._bare(preflight.callbacks, max_epochs=1, limit_val_batches=0)
        with preflight.leaving_no_trace(model, datamodule), self._running(trainer, model):
            trainer.fit(model, datamodule=datamodule)
        return preflight.result

    def _in_order(self) -> list[Callback]:
        """The step's line comes before what the method says about it, and the files after, with all that it added."""
        upkeep, log, summary = self._upkeep, MetricsLog(), self._summary
        before = [Interruptions(), _EpochsAsSteps(), self._record, self._grading, upkeep["progress"]]
        after = [log, self._watch, upkeep["samples"], upkeep["export"], summary, Validation(summary, log)]
        return [*before, *self._method, *after, upkeep["checkpoints"]]

    def _checkpoint(self, ckpt_path: str | Path | None) -> Path | None:
        folder = self._folder if self._has_named_folder or self._folder.last_checkpoint() else None
        return find_checkpoint(str(ckpt_path), folder, self.is_global_zero) if ckpt_path else None

    def _settle(
        self, model: GRPOModule, data: ProblemDataModule, checkpoint: Path | None
    ) -> tuple[RunConfig, dict[str, Any]]:
        """The run's config, with what it inherits from the checkpoint, and the default of each of its settings."""
        require(
            isinstance(model, GRPOModule) and isinstance(data, ProblemDataModule),
            "this Trainer takes a GRPOModule and a ProblemDataModule",
        )
        settings = with_inherited(self._config or self._settings_of(model, data, at_defaults=False), checkpoint)
        inherited = settings["data"]
        data.read_as(inherited["date"], inherited["reading_version"], inherited["adapt_prompts"], model.source)
        # As it is sent, so that an evaluation and the model card have the same one.
        settings["data"]["system_prompt"] = data.prompts.system_prompt
        model.variants = PLAIN
        model.source.export_with(None, {LEVELS_FILE: None})  # an earlier run's promises do not hold of this one
        for each in self._method:
            if isinstance(each, EffortLevels):
                each.attach(model, data)
        return RunConfig.of(settings, self._folder), self._settings_of(model, data, at_defaults=True)

    def _settings_of(self, model: GRPOModule, data: ProblemDataModule, at_defaults: bool) -> dict[str, Any]:
        """The config that would build these objects."""
        parts = {"model": model, "data": data, "trainer": self, **self._upkeep}
        settings = {key: plain_arguments(part, at_defaults) for key, part in parts.items()}
        method = [config_entry(callback, at_defaults) for callback in self._method] if at_defaults else self._entries
        trainer, own = settings["trainer"] | {"callbacks": method}, inspect.signature(Trainer).parameters
        settings["trainer"] = {key: trainer[key] for key in own if key in trainer.keys() - NOT_IN_CONFIG}
        return {"seed_everything": 0 if at_defaults else self._seed} | settings

    def _require_fresh_start(self, model: GRPOModule) -> None:
        used = [type(each).__name__ for each in self._method if id(each) in _have_trained and each.state_dict()]
        require(
            not used, f"{', '.join(used)} would carry state over from an earlier run. Make new callbacks and a Trainer"
        )
        if model.warm_start:
            model.warm_start.check()
        elif run := RunFolder.of_export(model.source.name):
            warn(
                f"model.name is an export of the run {run.path}, so that trained model becomes the reference and the "
                "base of every comparison. To keep the original as both, name it, and give the export as "
                "model.warm_start"
            )

    def _bare(self, callbacks: list[Callback], **arguments: Any) -> lightning.Trainer:
        """One on the same devices that writes nothing."""
        hardware = {key: arguments_of(self)[key] for key in _HARDWARE_KEYS}
        hardware |= fixed_trainer_arguments(hardware["accelerator"], self._rank_timeout)
        return lightning.Trainer(**hardware, callbacks=callbacks, logger=False, enable_checkpointing=False, **arguments)

    @contextmanager
    def _running(self, trainer: lightning.Trainer, model: GRPOModule) -> Iterator[None]:
        model.check_samplers()
        if self.world_size > 1 and not self._has_named_folder:
            os.environ[_FOLDER_VARIABLE] = str(self._folder.path)
        try:
            timeout = "trainer.rank_timeout", self._rank_timeout
            with seeded(self._seed), supervising(trainer.strategy, model.close_samplers, _MEMORY_ADVICE, timeout):
                yield
        finally:
            os.environ.pop(_FOLDER_VARIABLE, None)
            model.grader.close()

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


class _EpochsAsSteps(Callback):
    """Lightning's count of epochs slips on resuming at the end of one. Its count of steps does not."""

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        limit = step_limit(trainer.max_steps, trainer.max_epochs, len(trainer.datamodule.train_dataloader()))
        if limit is not None:
            trainer.fit_loop.epoch_loop.max_steps = limit
        trainer.fit_loop.max_epochs = -1


def as_list(value: Any) -> list[Any]:
    """Lightning takes one callback or logger, several, or a switch."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _sorted_out(callbacks: list[Callback]) -> tuple[list[Callback], dict[str, Callback]]:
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
