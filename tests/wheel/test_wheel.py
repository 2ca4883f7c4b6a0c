import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_trains_and_reports_outside_the_checkout(tmp_path):
    def call(*command):
        # The taught testbed model is shared with tests/test_testbed.py.
        environment = os.environ | {"XDG_CACHE_HOME": str(ROOT / ".pytest_cache" / "testbed")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    for name in ("crt_lightning", "callbacks", "configs"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    call(sys.executable, "-m", "build", "--outdir", "dist", "source")
    shutil.rmtree(tmp_path / "source")
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"crt_lightning"}

    venv.create(tmp_path / "env")
    python, program = tmp_path / "env/bin/python", tmp_path / "env/bin/crt-lightning"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # A plain path brings the dependencies, but not the hook of the editable install that lies among them.
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(site) in call(python, "-c", "import crt_lightning.callbacks as them; print(them.__file__)").stdout

    short = ["--trainer.max_steps=2", "--data.val_size=8", "--trainer.default_root_dir=run"]
    errors = call(program, "fit", "--config=tiny", "--config=methods/crt_1s", *short).stderr
    assert "warn" not in errors.lower()
    call(program, "evaluate", "run", "--limit=8", "--samples=2", "--max_tokens=64", "--out=results")
    call(program, "report", "results", "--out=report.html")
    assert "Verdict" in (tmp_path / "report.html").read_text()
