"""The commands `report`, `select` and `judge`. Each does its slow imports once its flags have passed."""

import sys
from pathlib import Path

import crt_lightning
from crt_lightning.base.text import printable
from crt_lightning.cli.flags import parsed
from crt_lightning.settings.comparing import JudgeSettings, ReportSettings, SelectSettings

NONE_QUALIFIES = 3
_REPLIES_BETWEEN_LINES = 50


def report(args: list[str]) -> None:
    summary = "Compare evaluated models with a base. Prints tables, and writes them as HTML, Markdown and CSV."
    given = parsed(ReportSettings, "report", summary, args)
    written = crt_lightning.report(**given)
    print(printable(f"{written.text}\n\nWrote {', '.join(map(str, written.files))}"))


def select(args: list[str]) -> None:
    summary = (
        "Name the cheapest checkpoint or free setting that keeps the base's accuracy. Exits with 3 if there is none."
    )
    given = parsed(SelectSettings, "select", summary, args)
    from crt_lightning.reporting.page import as_text
    from crt_lightning.reporting.tables import candidates

    choice = crt_lightning.select(**given)
    title = f"Against {choice.base}, on {', '.join(choice.benchmarks)}, at {choice.decoding}"
    table = candidates(title, choice.candidates, choice.measure)
    print(as_text(choice.notes, [table]), as_text([choice.explanation]), sep="\n\n")
    if choice.chosen is None:
        sys.exit(NONE_QUALIFIES)
    print(printable(choice.chosen.location))


def judge(args: list[str]) -> None:
    summary = "Have a model at an OpenAI-compatible endpoint score evaluated responses. The same command again resumes."
    settings = JudgeSettings(**parsed(JudgeSettings, "judge", summary, args))
    from crt_lightning.evaluation.judge import judge_results

    def show(folder: Path, done: int, wanted: int) -> None:
        if done % _REPLIES_BETWEEN_LINES == 0:
            print(printable(f"{folder}: {done}/{wanted}"), file=sys.stderr)

    for judged in judge_results(settings, show):
        print(printable(f"{judged.path}: {judged.scored:,} responses scored, {judged.unusable:,} unusable replies"))
        if judged.unusable:
            print(printable(f"  The same command asks about those again. One of them: {judged.example:.200}"))
    print("These scores are model-labelled. `crt-lightning report` shows them.")
