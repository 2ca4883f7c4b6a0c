"""Loads no torch, because xdist's controller reads this file before any worker starts."""

import gc
import math
import os
from pathlib import Path

import pytest
from hypothesis import settings

from crt_lightning.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Rounding depends on the number of threads, and Lightning picks its own number unless the variable is set.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_testbed.py", "test_shipping.py", "test_smollm2.py"))


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all that the libraries made on import."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the public datasets in ../shared, which are not part of the repository")
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test meets what another has cached, or the seed that another has set."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)


@pytest.fixture(autouse=True)
def no_status_lines(monkeypatch):
    """They come after a silence, so what a test reads would depend on the machine's speed and on the test before."""
    monkeypatch.setattr("crt_lightning.base.console._SECONDS_BEFORE_A_LOGGED_STATUS", math.inf)


@pytest.fixture(scope="session")
def toy_config(tmp_path_factory):
    import toys

    return toys.write_config(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(capsys):
    """Runs a command in this process, checks its exit status and returns what it printed."""

    def command(*args, status=0):
        capsys.readouterr()
        try:
            code = main(list(map(str, args)))
        except SystemExit as stop:
            code = stop.code
        output = "".join(capsys.readouterr())
        assert code == status, output
        return output

    return command


@pytest.fixture
def fit(command, toy_config, run):
    def fit(*args, into=run, status=0):
        return command("fit", "--config", toy_config, f"--trainer.default_root_dir={into}", *args, status=status)

    return fit


@pytest.fixture(scope="session")
def unbroken(toy_config, tmp_path_factory):
    """The folder of a whole run of the toy config."""
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        assert main(["fit", "--config", str(toy_config), f"--trainer.default_root_dir={folder}"]) == 0
    return folder
