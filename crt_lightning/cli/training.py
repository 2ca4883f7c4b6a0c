"""The commands `fit`, `check`, `validate` and `export`. Each imports torch only once its flags have passed."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import crt_lightning
from crt_lightning.base.text import printable
from crt_lightning.cli.errors import Parser, refuse_unknown_flags
from crt_lightning.cli.help import exit_if_help_is_asked, training_flags, training_help
from crt_lightning.run.config import with_shipped_configs

if TYPE_CHECKING:
    from crt_lightning.cli.settings import Settings


def fit(args: list[str]) -> None:
    given = _parse(args, "fit", "Train a model to answer in fewer tokens. With no method named, it is CRT.")
    given.trainer.fit(given.model, given.datamodule, **given.resuming)


def check(args: list[str]) -> None:
    summary = (
        "Say whether a run is worth starting. It takes fit's flags, tries small steps and saving, and keeps nothing."
    )
    given = _parse(args, "check", summary)
    given.trainer.check(given.model, given.datamodule)


def validate(args: list[str]) -> None:
    summary = "Score a run's last checkpoint, or the one at --ckpt_path, on the held-out problems of the run's config."
    given = _parse(args, "validate", summary)
    (metrics,) = given.trainer.validate(given.model, given.datamodule, **given.resuming)
    if given.trainer.is_global_zero:
        print(json.dumps({name: round(value, 6) for name, value in metrics.items()}, indent=2))


def export(args: list[str]) -> None:
    summary = "Write a model and its card for Transformers and vLLM. Shards are joined, and adapters merged."
    parser = Parser("crt-lightning export", description=summary)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, an export, or a run for its last or chosen step")
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="default: bfloat16")
    parser.add_argument("--trust_remote_code", action="store_true", help="run the Python that comes with the model")
    parser.add_argument("--base_model", help="where the model under a LoRA checkpoint's adapters is, if it has moved")
    parser.add_argument("--report", type=Path, help="a report's page: it chooses a run's step, and goes into the card")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter alone, for PEFT and vLLM")
    given = parser.parse_args(args)
    print(printable(f"Exported step {crt_lightning.export(**vars(given)).step} to {given.out}"))


def _parse(args: list[str], command: str, summary: str) -> "Settings":
    exit_if_help_is_asked(args, lambda: training_help(command, summary))
    refuse_unknown_flags(args, [flag.name for flag in training_flags()])
    args = with_shipped_configs(args, "--config", "-c")
    from crt_lightning.cli.settings import Settings

    return Settings(args, command)
