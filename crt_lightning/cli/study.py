"""Train methods over several seeds, evaluate each on held-out problems and write one report. It can be restarted."""

from argparse import ArgumentError
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import PositiveInt

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.text import printable
from crt_lightning.cli.errors import parser_flags
from crt_lightning.run.shipped import with_shipped_configs
from crt_lightning.settings.mistakes import explain
from crt_lightning.study.plan import Plan, Variant


def study(args: list[str]) -> None:
    given = _parse(args)
    plan = Plan(
        Path(given.out).expanduser(),
        given.config,
        _methods(given),
        given.seeds,
        given.tuning_seed,
        given.fit,
        given.evaluate,
    )
    # Imported here, so that --help is quick.
    from crt_lightning.reporting.page import as_text
    from crt_lightning.study.run import run_study

    page, files = run_study(plan, given.jobs, given.by)
    for section in page.sections:
        if section.title != "Tuning":
            print("", as_text(section.paragraphs, section.tables), sep="\n")
    print(printable(f"\nWrote {', '.join(map(str, files))}"))


def _methods(given: Namespace) -> dict[str, Variant]:
    methods = {}
    for entry in given.methods or given.variants:
        name = Path(entry).name.removesuffix(".yaml")
        require(name not in methods and name.strip("."), f"--methods: {entry} needs a name of its own")
        methods[name] = given.variants.get(entry) or Variant(entry)
    return methods


def _parse(args: list[str]) -> Namespace:
    parser = ArgumentParser(prog="crt-lightning study", description=__doc__, exit_on_error=False)
    add = parser.add_argument
    add("--plan", action="config", help="A YAML file of these settings, such as studies/testbed.")
    add("--out", type=str, required=True, help="The folder for the runs and the report.")
    add("--config", nargs="+", default=[], help="The base config, and any to put on it.")
    add("--methods", nargs="+", default=[], help="Shipped overlays, files, or variants. By default every variant.")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="Each method runs once with each.")
    add("--tuning_seed", type=int, default=0, help="The seed of the tuning trials.")
    add("--fit", type=dict[str, Any], default={}, help="Flags of fit for every run, as {trainer.max_steps: 60}.")
    add("--evaluate", type=dict[str, Any], default={}, help="Flags of evaluate, as {samples: 4}.")
    add("--variants", type=dict[str, Variant], default={}, help="For each method its own flags, and those to tune.")
    add("--by", type=str | None, help="Also give the change in accuracy by this data column.")
    add("--jobs", type=PositiveInt, default=1, help="Runs at once. They share the same devices.")
    try:
        given = parser.parse_args(with_shipped_configs(args, "--plan"))
    except ArgumentError as error:
        raise CRTError(explain(str(error), parser_flags(parser))) from error
    # As plain data: a class_path among the flags is for the trial to build.
    plain = yaml.safe_load(parser.dump(given, skip_unset=False))
    variants = {name: Variant(**variant) for name, variant in plain["variants"].items()}
    return Namespace(**plain | {"variants": variants})
