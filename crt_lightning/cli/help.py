"""The help of the commands that load torch. It needs only the settings, since importing Lightning takes seconds."""

import sys
from collections.abc import Callable, Sequence

from crt_lightning.cli.flags import flag_rows, help_table
from crt_lightning.run.shipped import shipped_configs
from crt_lightning.settings.evaluation import GROUPS, EvaluationSettings
from crt_lightning.settings.fields import Declaration, Rules, declarations
from crt_lightning.settings.run import FitOptions, RunSettings

_CONFIG = Declaration(
    "config",
    str,
    None,
    Rules("A YAML file of these settings, or a shipped config's name. A later one overrides an earlier."),
)
_MAIN_FLAGS = (
    "config", "model.name", "data.train_files", "data.val_files", "trainer.default_root_dir", "ckpt_path",
    "trainer.max_steps", "trainer.devices", "data.batch_size", "model.group_size", "model.sampling.max_tokens",
    "model.serving.temperature", "model.optimizer.lr", "model.lora.rank", "model.update.token_budget",
    "model.sampler", "model.grader", "data.system_prompt", "export.every_n_steps", "seed_everything",
)  # fmt: skip
_CLASS_ARGUMENTS = """\
A class's own arguments follow its flag, as in --model.grader Verifier --model.grader.function FILE.py:NAME.
--model.grader.help Verifier lists them. A callback's go by its class, as in --trainer.callbacks.StageSwitch.window 10.
--print_config prints every setting, in the form of a config file."""


def training_flags() -> dict[str, Declaration]:
    return {each.name: each for each in (_CONFIG, *declarations(FitOptions), *declarations(RunSettings))}


def evaluate_flags() -> list[str]:
    return ["config", *(each.name for each in declarations(EvaluationSettings) if not each.rules.positional)]


def exit_if_help_is_asked(args: Sequence[str], text: Callable[[], str]) -> None:
    if "--help" in args or "-h" in args:
        print(text())
        sys.exit(0)


def training_help(command: str, summary: str) -> str:
    flags = training_flags()
    # A config's first line is a comment that says what it is for.
    described = {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in shipped_configs().items()
    }
    methods = ", ".join(name.removeprefix("methods/") for name in described if name.startswith("methods/"))
    configs = [(name, text) for name, text in described.items() if "/" not in name]
    return "\n\n".join(
        [
            f"usage: crt-lightning {command} --config NAME [--config methods/NAME] [--FLAG VALUE ...]",
            summary,
            help_table("The main flags", flag_rows(flags[name] for name in _MAIN_FLAGS)),
            help_table(
                "Shipped configs", [*configs, ("methods/NAME", f"A method, to give after one of those: {methods}.")]
            ),
            help_table("The other flags", flag_rows(flag for flag in flags.values() if flag.name not in _MAIN_FLAGS)),
            _CLASS_ARGUMENTS,
        ]
    )


def evaluate_help() -> str:
    return "\n\n".join(
        [
            "usage: crt-lightning evaluate MODEL --out DIR [--FLAG VALUE ...]",
            "Sample and grade a model on benchmarks. The same command again resumes.",
            *(help_table(str(group.__doc__), flag_rows(declarations(group))) for group in GROUPS),
            "--config takes a YAML file of these settings.\n"
            "A class's own arguments follow its flag, as in --grader Verifier --grader.function FILE.py:NAME.",
        ]
    )
