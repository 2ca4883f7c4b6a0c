"""A plain install: the wheel in a new environment, with no constraints, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*command, cwd):
    # The taught testbed model is shared with tests/testbed, and downloads stay where they are.
    downloads = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    environment = os.environ | {"XDG_CACHE_HOME": str(ROOT / ".pytest_cache" / "testbed"), "HF_HOME": downloads}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    # Nothing is compiled on installing, so without the bytecode of the first process each one would compile torch.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The new environment's bin folder."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("crt_lightning", "callbacks", "configs"):
        shutil.copytree(ROOT / name, folder / "source" / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    call(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=folder)
    shutil.rmtree(folder / "source")
    (wheel,) = (folder / "dist").glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"crt_lightning"}
    venv.create(folder / "env")
    install(folder / "env/bin", wheel)
    yield folder / "env/bin"
    shutil.rmtree(folder / "env")  # several gigabytes


def install(programs, *packages):
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    print(call(*pip, "install", "--no-compile", *packages, cwd=programs).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def testbed_report(programs, tmp_path_factory):
    """A future, so that the testbed takes one core while SmolLM2 takes the other."""
    folder = tmp_path_factory.mktemp("testbed")

    def program(*args):
        return call(programs / "crt-lightning", *args, cwd=folder)

    def train_evaluate_and_report():
        assert program("--version").stdout == f"crt-lightning {version('crt-lightning')}\n"
        short = ["--trainer.max_steps=2", "--data.val_size=8", "--trainer.default_root_dir=run"]
        assert "warn" not in program("fit", "--config=tiny", "--config=methods/crt_1s", *short).stderr.lower()
        program("evaluate", "run", "--limit=8", "--samples=2", "--max_tokens=64", "--out=results")
        program("report", "results", "--out=report.html")
        return (folder / "report.html").read_text()

    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(train_evaluate_and_report)


@pytest.mark.usefixtures("testbed_report")
def test_it_trains_smollm2_on_gsm8k_and_math_and_scores_the_export(programs, shared, tmp_path):
    def program(*args):
        return call(programs / "crt-lightning", *args, cwd=tmp_path)

    small = ["--data.batch_size=2", "--data.val_size=0", "--model.group_size=2", "--model.sampling.max_tokens=24"]
    model, data = "--model.name=HuggingFaceTB/SmolLM2-135M-Instruct", shared / "data"
    done = program(
        "fit", model, f"--data.root={data}", *small, "--trainer.max_steps=2", "--trainer.default_root_dir=run"
    )
    assert "step 2/2" in done.stdout and "plain path" not in done.stderr
    few = ["--limit=2", "--samples=1", "--max_tokens=24", "--out=results"]
    program("evaluate", "run/exports/step-2", "--benchmarks=gsm8k", f"--data_root={data}", *few)
    responses = map(json.loads, (tmp_path / "results/gsm8k/responses.jsonl").read_text().splitlines())
    assert [len(row["response"].split()) > 5 for row in responses] == [True, True]


def test_it_trains_evaluates_and_reports_on_the_testbed(testbed_report):
    assert "Verdict" in testbed_report.result()


def test_the_python_examples_the_model_families_and_the_released_run_work_with_these_versions(programs, tmp_path):
    """Last, because it adds packages that a plain install lacks."""
    install(programs, "peft", "pytest", "pytest-xdist", "hypothesis")
    names = ("test_manual.py::test_the_examples_of_the_python_page", "test_manual.py::test_the_commands_of_the_readme")
    names += ("models/test_families.py", "models/test_attention.py", "run/test_released.py")
    names += ("models/test_conventions.py", "data/test_published_data.py::test_a_dated_template_prints_the_runs_day")
    tests = [ROOT / "tests" / name for name in names]
    call(programs / "pytest", "-n2", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}", *tests, cwd=tmp_path)
