"""The command `shorten`. It does its slow imports once its flags have passed."""

import shlex
import sys

from crt_lightning.base.text import printable
from crt_lightning.cli.comparing import NONE_QUALIFIES
from crt_lightning.cli.flags import parsed
from crt_lightning.cli.help import training_flags
from crt_lightning.settings.fields import declarations
from crt_lightning.settings.mistakes import refuse_unknown_flags
from crt_lightning.settings.shortening import ShortenSettings

_SUMMARY = (
    "Shorten a model on your data, and say whether to ship it. It also takes --config and the other flags of fit. "
    "The same command again goes on where it stopped. Exits with 3 if there is nothing to ship."
)


def shorten(args: list[str]) -> None:
    own_flags = [each.name for each in declarations(ShortenSettings) if not each.rules.positional]
    own, of_fit = _apart(args, {"-h", "--help", *(f"--{name}" for name in own_flags)})
    refuse_unknown_flags(of_fit, [*training_flags(), *own_flags])
    options = ShortenSettings(**parsed(ShortenSettings, "shorten", _SUMMARY, own))
    from crt_lightning.shortening.job import PLANNED, shorten_with

    outcome = shorten_with(options, of_fit, {})
    lines = ["", outcome.explanation, *[f"The report is {outcome.report}"] * bool(outcome.report)]
    if outcome.model:
        lines.append(f"The model is ready to serve:\n  vllm serve {shlex.quote(str(outcome.model))}")
    print(printable("\n".join(lines)))
    if not (outcome.model or outcome.setting or outcome.decision == PLANNED):
        sys.exit(NONE_QUALIFIES)


def _apart(args: list[str], own_flags: set[str]) -> tuple[list[str], list[str]]:
    """This command's arguments, and the flags of `fit`, each with its value."""
    own: list[str] = []
    of_fit: list[str] = []
    awaits_value = False
    for arg in args:
        is_value = awaits_value and not arg.startswith("--")
        is_of_fit = not is_value and arg.startswith("-") and arg.partition("=")[0] not in own_flags
        (of_fit if is_value or is_of_fit else own).append(arg)
        awaits_value = is_of_fit and "=" not in arg
    return own, of_fit
