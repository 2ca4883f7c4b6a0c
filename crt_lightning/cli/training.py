"""The commands `fit`, `check`, `validate` and `export`. Each imports torch only once its flags have passed."""

import json
from typing import TYPE_CHECKING, Any

import crt_lightning
from crt_lightning.base.text import printable
from crt_lightning.cli.flags import parsed
from crt_lightning.cli.help import exit_if_help_is_asked, training_flags, training_help
from crt_lightning.run.shipped import with_shipped_configs
from crt_lightning.settings.exporting import ExportRequest
from crt_lightning.settings.mistakes import refuse_unknown_flags

if TYPE_CHECKING:
    from crt_lightning.training.configured import Parts


def fit(args: list[str]) -> None:
    summary = "Train a model to answer in fewer tokens. With no method named, it is crt_steady."
    (trainer, model, data), resuming = _parse(args, "fit", summary)
    trainer.fit(model, data, **resuming)


def check(args: list[str]) -> None:
    summary = (
        "Say whether a run is worth starting. It takes fit's flags, tries small steps and saving, and keeps nothing."
    )
    (trainer, model, data), _ = _parse(args, "check", summary)
    trainer.check(model, data)


def validate(args: list[str]) -> None:
    summary = "Score a run's last checkpoint, or the one at --ckpt_path, on the held-out problems of the run's config."
    (trainer, model, data), resuming = _parse(args, "validate", summary)
    (metrics,) = trainer.validate(model, data, **resuming)
    if trainer.is_global_zero:
        print(json.dumps({name: round(value, 6) for name, value in metrics.items()}, indent=2))


def export(args: list[str]) -> None:
    summary = "Write a model and its card for Transformers and vLLM. Shards are joined, and adapters merged."
    given = parsed(ExportRequest, "export", summary, args)
    print(printable(f"Exported step {crt_lightning.export(**given).step} to {given['out']}"))


def _parse(args: list[str], command: str, summary: str) -> tuple["Parts", dict[str, Any]]:
    exit_if_help_is_asked(args, lambda: training_help(command, summary))
    refuse_unknown_flags(args, list(training_flags()))
    args = with_shipped_configs(args, "--config", "-c")
    from crt_lightning.training.configured import Parts, parse

    settings, options = parse(args, command)
    return Parts.of(settings), {"ckpt_path": options.ckpt_path, "regrade": options.regrade}
