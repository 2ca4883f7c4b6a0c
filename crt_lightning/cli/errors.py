"""A parser for the commands that have no config file, which suggests what a mistyped flag meant."""

import argparse
import re
from typing import NoReturn

from crt_lightning.settings.mistakes import hint_for


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(message + hint_for(message, parser_flags(self)))


def parser_flags(parser: argparse.ArgumentParser) -> list[str]:
    return list(dict.fromkeys(re.findall(r"--([\w.]+)", parser.format_usage())))
