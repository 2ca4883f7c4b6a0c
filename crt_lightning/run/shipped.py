"""Finds config files: the user's own, and the shipped ones by their names."""

from importlib.resources import files
from pathlib import Path

import yaml

from crt_lightning.base.errors import CRTError, nearest, require

SHIPPED = Path(str(files("crt_lightning"))) / "configs"


def shipped_configs() -> dict[str, Path]:
    return {str(path.relative_to(SHIPPED).with_suffix("")): path for path in sorted(SHIPPED.rglob("*.yaml"))}


def with_shipped_configs(args: list[str], *flags: str) -> list[str]:
    """Replace the names after these flags, such as `demo` and `methods/crt`, with paths."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.partition("=")[0] in flags else [arg])]
    return [str(find_config(arg)) if index and args[index - 1] in flags else arg for index, arg in enumerate(args)]


def find_config(name: str) -> Path:
    if Path(name).exists() and not Path(name).is_dir():
        return _checked(Path(name))
    shipped = shipped_configs()
    if found := shipped.get(key := name.removeprefix("configs/").removesuffix(".yaml")):
        return found
    siblings = [Path(other).name for other in shipped if Path(other).parent == Path(key).parent]
    hint = f". The shipped configs are {', '.join(siblings)}" if siblings else ""
    if near := nearest(key, shipped, "/"):
        hint = f". Did you mean {near}?"
    raise CRTError(f"there is no file {name}{hint}")


def _checked(path: Path) -> Path:
    """jsonargparse would report a broken file without naming it."""
    if path.is_file():  # a pipe can be read only once
        try:
            with path.open(encoding="utf-8-sig") as file:
                contents = yaml.safe_load(file)
        except UnicodeDecodeError as error:
            raise CRTError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise CRTError(" ".join(str(error).split())) from error
        require(isinstance(contents, dict), f"{path} holds no settings: expected keys such as model, data and trainer")
    return path
