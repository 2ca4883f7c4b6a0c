"""Someone else's run runs no code and asks no server until the user trusts it."""

import json
import os
import shutil
import tarfile

import pytest
import yaml

import toys
from crt_lightning import CRTError, evaluate
from crt_lightning.grading import MathGrader
from crt_lightning.run.shipped import shipped_configs
from crt_lightning.run.trust import OWN_MARK, is_own, mark_as_own, needing_trust

LAST = "--ckpt_path=last"
SMALL = ["--samples=1", "--max_tokens=2"]
CLASS = {"class_path": "theirs.Thing"}


def test_the_mark_survives_a_rename_and_no_kind_of_copy(tmp_path, monkeypatch):
    mark_as_own(tmp_path / "first")
    own = (tmp_path / "first").rename(tmp_path / "own")
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(own, "unpacked")
    shutil.unpack_archive(tmp_path / "run.tar", tmp_path, filter="fully_trusted")
    shutil.copytree(own, tmp_path / "copied")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / OWN_MARK).symlink_to(own / OWN_MARK)
    assert [path.name for path in tmp_path.iterdir() if is_own(path)] == ["own"]
    monkeypatch.setattr(os, "geteuid", lambda: own.stat().st_uid + 1)
    assert not is_own(own)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"grader": CLASS}},
        {"model": {"grader": "theirs.Thing"}},
        {"model": {"grader": json.dumps(CLASS)}},
        {"model": {"grader": {"init_args": {"function": "f.pkl:f"}}}},
        {"model": {"grader": {"class_path": "crt_lightning.grading.CodeGrader"}}},
        {"model": {"grader": {"init_args": {"graders": {"answer_format": "theirs.Thing"}}}}},
        {"model": {"grader": {"init_args": {"graders": {"x.init_args.marker": "theirs.Thing"}}}}},
        {"model": {"sampler": {"class_path": "crt_lightning.sampling.VLLMServer"}}},
        {"model": {"sampler": {"init_args": {"engine_args": {"anything": True}}}}},
        {"model": {"sampler": {"init_args": {"server_args": ["--trust-remote-code"]}}}},
        {"model": {"trust_remote_code": True}},
        {"model": {"sampling": "more.yaml"}},
        {"model": "more.yaml"},
        {"model.trust_remote_code": True},
        {"config": ["more.yaml"]},
        {"trust_run": True},
        {"trainer": {"callbacks+": [CLASS]}},
        {"trainer": {"callbacks": [toys.entry("Constraints")]}},
        {"trainer": {"callbacks": [{"class_path": "crt_lightning.callbacks.baselines.torch.Thing"}]}},
        {"trainer": {"logger": {"class_path": "lightning.pytorch.loggers.MLFlowLogger"}}},
        {"trainer": {"profiler": "theirs.Thing"}},
        {"data": {"chat_template_kwargs": "more.yaml"}},
        {"data": {"chat_template_kwargs": {"a": [CLASS]}}},
        {"data": {"chat_template_kwargs": {"a": r'{"class\x5fpath": "theirs.Thing"}'}}},
    ],
    ids=json.dumps,
)
def test_each_way_to_name_code_or_a_server_needs_trust(settings, tmp_path):
    assert needing_trust(tmp_path, settings)
    mark_as_own(tmp_path)
    assert not needing_trust(tmp_path, settings)


@pytest.mark.slow
def test_the_shipped_methods_and_the_released_runs_need_none(tmp_path):
    arguments = '--data.chat_template_kwargs={"enable_thinking": false, "chat_template": "{{ a }}: b"}'
    for name in (name for name in shipped_configs() if name.startswith(("methods/", "demo_logs"))):
        assert not needing_trust(tmp_path, toys.config("--config=tiny", f"--config={name}", arguments)), name
    for config in (toys.TESTS / "released").glob("*/run/config.yaml"):
        assert not needing_trust(tmp_path, yaml.safe_load(config.read_text()))


@pytest.fixture
def theirs(fit, run, tmp_path):
    """A copy of a run, whose verifier is a new file that leaves a trace when it is loaded."""
    code = "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\ndef score(response):\n    return 1\n"
    run.mkdir()
    (run / "check.py").write_text(code)
    grader = {"class_path": "Verifier", "init_args": {"function": f"{run}/check.py:score", "workers": 1}}
    fit("--trainer.max_steps=1", f"--model.grader={json.dumps(grader)}")
    return shutil.copytree(run, tmp_path / "theirs", ignore=shutil.ignore_patterns("ran"))


@pytest.mark.slow
def test_a_copy_runs_nothing_until_it_is_trusted_and_the_original_needs_no_flag(theirs, run, command, tmp_path):
    config, out = theirs / "config.yaml", f"--out={tmp_path}/out"
    for args in (
        ["fit", "--config", config, LAST],
        ["fit", f"--conf={config}", LAST, "--trust_run", "false"],
        ["check", "-c", config],
        ["validate", "--config", config],
        ["evaluate", theirs, out],
        ["evaluate", theirs / "exports/step-1", "--as_trained", out],
    ):
        assert "give --trust_run\n  model.grader: crt_lightning.grading.Verifier" in command(*args, status=1)
    with pytest.raises(CRTError, match="--trust_run"):
        evaluate(theirs, tmp_path / "out")
    evaluate(theirs, tmp_path / "with-mine", grader=MathGrader(), samples=1, max_tokens=2)
    command("evaluate", theirs, "--grader=ExactGrader", *SMALL, f"--out={tmp_path}/exact")
    command("export", theirs, f"--out={tmp_path}/exported")
    command("report", tmp_path / "exact", f"--out={tmp_path}/r.html")
    command("evaluate", run, *SMALL, f"--out={tmp_path}/own")
    assert not (theirs / "ran").exists()

    command("evaluate", theirs, *SMALL, out, "--trust_run")
    assert (theirs / "ran").exists()
    command("fit", "--config", config, LAST, "--trainer.max_steps=2", "--trust_run")
    assert "trust_run" not in config.read_text()
    assert "Resuming after step 2" in command("fit", "--config", config, LAST, "--trainer.max_steps=3")


@pytest.mark.slow
def test_a_config_that_no_longer_looks_like_a_runs_still_needs_trust(theirs, command):
    config = yaml.safe_load((theirs / "config.yaml").read_text())
    (theirs / "config.yaml").write_text(yaml.safe_dump(config | {"ckpt_path": "last"}))
    assert "--trust_run" in command("fit", "--config", theirs / "config.yaml", status=1)


@pytest.mark.slow
def test_no_key_goes_to_a_server_that_their_run_names(unbroken, command, tmp_path):
    asked, theirs = [], shutil.copytree(unbroken, tmp_path / "theirs")
    with toys.http_server(lambda request: asked.append(request) or (401, "no")) as url:
        config = yaml.safe_load((theirs / "config.yaml").read_text())
        arguments = {"url": url, "model": "m", "key_env": "PATH"}
        config["model"]["grader"] = {"class_path": "crt_lightning.grading.PairwiseJudge", "init_args": arguments}
        (theirs / "config.yaml").write_text(yaml.safe_dump(config))
        said = command("evaluate", theirs, *SMALL, f"--out={tmp_path}/out", status=1)
    assert f"url: {url}" in said and "key_env: PATH" in said and not asked


@pytest.mark.slow
def test_two_ranks_resume_a_trusted_copy_and_then_need_no_flag(theirs):
    for flags in (["--trainer.max_steps=2", "--trust_run"], ["--trainer.max_steps=3"]):
        status, output = toys.run_forked(
            "fit", "--config", theirs / "config.yaml", LAST, "--trainer.devices=2", *flags, ranks=2
        )
        assert status == 0, output
    assert len(toys.metrics(theirs)) == 3
