"""A resumed run goes on in its tracker's run."""

import json

import pytest

import toys

pytestmark = pytest.mark.slow


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    """The flag for a logger, and a client of its store."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    store = f"file:{tmp_path}/mlruns"
    logger = toys.entry("lightning.pytorch.loggers.MLFlowLogger", tracking_uri=store)
    return f"--trainer.logger={json.dumps(logger)}", MlflowClient(store)


def runs_in(client):
    return client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])


def steps_of(client, tracked):
    return sorted(each.step for each in client.get_metric_history(tracked.info.run_id, "policy/length"))


def test_a_resume_continues_the_mlflow_run_and_a_branch_opens_another(mlflow, fit, run, tmp_path):
    flag, client = mlflow
    fit(flag, "--trainer.max_steps=1")
    fit(flag, "--trainer.max_steps=2", "--ckpt_path=last")
    assert [steps_of(client, each) for each in runs_in(client)] == [[1, 2]]

    fit(flag, "--trainer.max_steps=3", f"--ckpt_path={run}/checkpoints/step-2", into=tmp_path / "branch")
    assert sorted(steps_of(client, each) for each in runs_in(client)) == [[1, 2], [3]]


def test_a_resume_opens_a_new_mlflow_run_if_its_own_was_deleted(mlflow, fit):
    flag, client = mlflow
    fit(flag, "--trainer.max_steps=1")
    client.delete_run(runs_in(client)[0].info.run_id)
    assert "MLflow no longer has this run" in fit(flag, "--trainer.max_steps=2", "--ckpt_path=last")
    assert [steps_of(client, each) for each in runs_in(client)] == [[2]]
