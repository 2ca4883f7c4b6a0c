"""The shipped configs, and bad input."""

import inspect
import pkgutil
from pathlib import Path

import pytest
import yaml

import toys
from crt_lightning.run.folder import RunFolder
from crt_lightning.sampling import ModelSource
from toys import callbacks, entry

CONFIGS = Path(__file__).parents[2] / "configs"
CONTROLLER = entry("RectificationController")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--model.nmae=x", "unrecognized arguments: --model.nmae"),
        ('--model={"nmae": 1}', "'nmae'"),
        ("--trainer.precision=16", "Here that is model.compute_dtype"),
        ("--config=nope.yaml", "there is no file nope.yaml. The shipped configs are"),
        ("--model.sampling.top_p=0.9", "set model.loss.importance_cap to null"),
        ("--model.reference_sampler=VLLMSampler", "make it model.sampler"),
        ("--model.name=/no/model", "neither a folder nor a Hub id"),
        ("--data.train_files=nope.jsonl", "there is no file nope.jsonl"),
        ("--model.group_size=1", "group_size must be at least 2"),
        ("--model.reference_samples=few", "reference_samples: Expected a whole number"),
        ("--model.sampling.temperature=0", "temperature must be above 0"),
        ("--model.sampling.max_tokens=255", "exceed the model's context of 256"),
        ("--model.grader.timeout=0", "timeout must be above 0"),
        ("--data.batch_size=18", "there are only 17 problems"),
        ("--data.user_prompt=Go", "must hold {question}"),
        ("--trainer.callbacks.min_deviation=-1", "min_deviation must be 0 or more"),
        ("--trainer.callbacks.nope=1", "'nope' is not accepted"),
        (callbacks(entry("Nope")), "has no attribute 'Nope'"),
        (callbacks(CONTROLLER, entry("toys.Brevity")), "RectificationController and Brevity each set the rewards"),
        (callbacks(entry("toys.Brevity"), entry("StageSwitch")), "StageSwitch needs a RectificationController"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_loads(argument, message, fit, run, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", lambda *_: pytest.fail("the model was loaded"))
    _, _, error = fit(argument, status=1).partition("error: ")
    assert message in error
    assert error.count("\n") == 1 and len(error) < 260, error
    assert not run.exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"model: [x", "line 1"), (b"", "holds no settings"), (b"- a", "holds no settings"), (b"# \xe9", "not UTF-8")],
)
def test_a_broken_config_file_is_named(contents, message, fit, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(contents)
    output = fit("--config", tmp_path / "mine.yaml", status=1)
    assert "mine.yaml" in output and message in output


def test_a_config_saved_on_windows_is_read(toy_config, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfmodel:\r\n  optimizer:\r\n    lr: 3e-6\r\n")
    assert toys.config("-c", toy_config, "-c", tmp_path / "mine.yaml")["model"]["optimizer"]["lr"] == 3e-6


def test_a_reward_that_is_not_finite_is_refused(fit):
    assert "not finite" in fit(callbacks(entry("toys.Constant", value=1e400)).replace("Infinity", ".inf"), status=1)


def test_a_folder_takes_one_run_at_a_time(fit, run):
    with RunFolder(run).claimed(continuing=False):
        assert "another process is writing" in fit(status=1)


def test_a_run_too_short_to_switch_is_told_so(fit):
    output = fit("--config=methods/crt", "--trainer.max_steps=1")
    assert "too short for Stage II" in output and "The run ended in Stage I" in output


@pytest.mark.parametrize(
    "path", sorted([*CONFIGS.glob("*.yaml"), *CONFIGS.glob("methods/*.yaml")]), ids=lambda path: path.stem
)
def test_shipped_callbacks_state_every_argument(path):
    """Otherwise a value from an earlier config could carry over."""
    for callback in yaml.safe_load(path.read_text()).get("trainer", {}).get("callbacks", []):
        parameters = inspect.signature(pkgutil.resolve_name(callback["class_path"])).parameters
        assert set(callback.get("init_args", {})) == set(parameters)


@pytest.mark.parametrize(
    ("configs", "method"),
    [
        (["tiny"], "crt"),
        (["demo", "methods/crt"], "crt"),
        (["configs/demo.yaml", "methods/crt_1s"], "crt_1s"),
    ],
)
def test_shipped_configs_are_found_anywhere_and_an_overlay_replaces_the_method(configs, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = toys.config(*(f"--config={name}" for name in configs))
    expected = yaml.safe_load((CONFIGS / "methods" / f"{method}.yaml").read_text())
    assert settings["trainer"]["callbacks"] == expected["trainer"]["callbacks"]


@pytest.mark.slow
def test_the_command_itself_prints_nothing_stray(toy_config, run, unbroken):
    status, output = toys.finish(toys.start("fit", "--config", toy_config, "--trainer.default_root_dir", run))
    assert status == 0, output
    assert output.startswith("Training data: 17 problems") and "Warning" not in output
    toys.assert_same_run(run, unbroken)
