"""What a study runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from crt_lightning.base.errors import require
from crt_lightning.run.shipped import find_config
from crt_lightning.study.trials import Trial

_DECODING = {f"model.{group}.{name}" for group in ("sampling", "serving") for name in ("temperature", "top_p")}


@dataclass(frozen=True)
class Variant:
    """A method's settings in a study.

    Args:
        method: The overlay, if it is not the one that the entry is named after.
        fit: Flags of `fit`, without their dashes.
        tune: Further flags for each tuning trial. The best trial's are used.
    """

    method: str | None = None
    fit: dict[str, Any] = field(default_factory=dict)
    tune: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    out: Path
    configs: list[str]
    methods: dict[str, Variant]
    seeds: list[int]
    tuning_seed: int
    fit: dict[str, Any]
    evaluate: dict[str, Any]

    def __post_init__(self) -> None:
        require(self.configs, "give --config, the base that every method's overlay is put on, or a --plan")
        require(self.methods, "give --methods, or a --plan that has variants")
        require(len(set(self.seeds)) == len(self.seeds), "--seeds has a repeat")
        require("effort" not in self.evaluate, "a study scores one model for each run, so `evaluate` takes no effort")
        budgets = {len(variant.tune) for variant in self.methods.values()} - {0}
        require(len(budgets) <= 1, "every method that is tuned must have the same number of trials")
        require(not budgets or self.tuning_seed not in self.seeds, "--tuning_seed must not be among --seeds")
        self._require_equal_runs()
        for name, variant in self.methods.items():
            flags = {flag for settings in (variant.fit, *variant.tune) for flag in settings}
            require(not flags & {"trainer.max_steps", "trainer.max_epochs"}, f"{name}: all must run for as many steps")
            require(
                {"temperature", "top_p"} <= self.evaluate.keys() or not flags & _DECODING,
                f"{name} changes the decoding, so give the temperature and top_p to score all at in `evaluate`",
            )
            self._overlay(name)

    def _require_equal_runs(self) -> None:
        """The planner sizes a run by its method, which would make the comparison unfair."""
        given = set(self.fit)
        for config in (yaml.safe_load(find_config(name).read_bytes()) for name in self.configs):
            given |= {f"{key}.{name}" for key, group in config.items() if isinstance(group, dict) for name in group}
            given |= set(config)
        require(
            "data.batch_size" in given and given & {"trainer.max_steps", "trainer.max_epochs"},
            "all methods must run alike, so give data.batch_size, and trainer.max_steps or max_epochs, in --config or "
            "--fit",
        )

    def tuning_trials(self, name: str) -> list[Trial]:
        settings = enumerate(self.methods[name].tune, 1)
        return [self._trial(name, f"tuning-{place}", self.tuning_seed, flags) for place, flags in settings]

    def trials(self, name: str, tuned: dict[str, Any]) -> list[Trial]:
        return [self._trial(name, f"seed-{seed}", seed, tuned) for seed in self.seeds]

    def _trial(self, name: str, folder: str, seed: int, tuned: dict[str, Any]) -> Trial:
        configs = [*map(find_config, self.configs), self._overlay(name)]
        fit = self.fit | self.methods[name].fit | tuned | {"seed_everything": seed}
        return Trial(self.out / name / folder, configs, fit, self.evaluate)

    def _overlay(self, name: str) -> Path:
        method = self.methods[name].method or name
        return find_config(method if Path(method).is_file() or "/" in method else f"methods/{method}")
