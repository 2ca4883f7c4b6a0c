import gzip
import json

import pytest
import torch

import toys
from crt_lightning import aes
from crt_lightning.evaluation.metrics import AES, Accuracy, GzipRatio, Stability

pytestmark = pytest.mark.slow

EVERY_TWO = "--trainer.val_check_interval=2"


def validation(row):
    return {name: value for name, value in row.items() if name.startswith("val/")}


def printed_json(output):
    """Lines from stderr may stand before or after it."""
    return json.JSONDecoder().raw_decode(output, output.index("{"))[0]


def test_the_metrics_add_up_over_batches():
    correct, lengths = torch.tensor([[1, 1], [1, 0], [0, 0]]).bool(), torch.tensor([[2, 4], [4, 4], [9, 9]])
    base = torch.tensor([0.5, 1.0, 0.5]), torch.tensor([10.0, 10.0, 9.0])
    texts = [["a" * 50, ""], ["a" * 50, "xyz"], ["xyz", "xyz"]]
    accuracy, score, stability, ratio = Accuracy(), AES(gamma=10), Stability(), GzipRatio()
    for part in (slice(0, 1), slice(1, 1), slice(1, 3)):
        accuracy.update(correct[part])
        ratio.update(texts[part], correct[part])
        for metric in (score, stability):
            metric.update(correct[part], lengths[part], base[0][part], base[1][part])
    assert accuracy.compute() == 0.5
    assert score.compute().item() == pytest.approx(aes(2, 29, 1.5, 16, gamma=10))
    assert stability.compute() == {"ad": 0.5, "ap": 0, "ai": 0.5}
    right, wrong = len(gzip.compress(b"a" * 50)) / 50, len(gzip.compress(b"xyz")) / 3
    assert [float(value) for value in ratio.compute().values()] == pytest.approx(
        [0.4 * right + 0.6 * wrong, right, wrong]
    )


def test_validation_changes_no_training_and_agrees_with_the_summary_and_validate(fit, command, run, unbroken, recwarn):
    fit(EVERY_TWO)
    rows, summary = toys.metrics(run), json.loads((run / "summary.json").read_text())
    assert [row["step"] for row in rows if validation(row)] == [2, 4, 6]
    assert all(row.items() >= plain.items() for row, plain in zip(rows, toys.metrics(unbroken), strict=True))
    last = validation(rows[-1])
    expected = [summary["after"]["accuracy"], summary["after"]["length"], summary["change"]["aes2"]]
    assert [last[f"val/{name}"] for name in ("accuracy", "length", "aes2")] == pytest.approx(expected)
    output = command("validate", "--config", run / "config.yaml", "--ckpt_path=last")
    assert printed_json(output) == pytest.approx(last, abs=1e-5)
    assert not [warning for warning in recwarn if "ckpt_path" in str(warning.message)]
    assert printed_json(command("validate", "--config", run / "config.yaml")) == pytest.approx(last, abs=1e-5)
    output = command("validate", "--config", run / "config.yaml", f"--trainer.default_root_dir={run}-empty")
    assert printed_json(output)["val/length"] == pytest.approx(summary["before"]["length"])


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_run_that_is_stopped_validates_at_the_same_steps(fit, run, tmp_path, monkeypatch, stop):
    settings = [EVERY_TWO, toys.callbacks(*toys.crt(window=2, at_latest=3), toys.entry("toys.Signal"))]
    fit(*settings, into=tmp_path / "whole")
    monkeypatch.setenv("SIGNAL", f"SIGTERM {stop}")
    fit(*settings, status=143)
    fit(*settings, "--ckpt_path=last")
    toys.assert_same_run(run, tmp_path / "whole")


def test_two_ranks_give_the_metrics_of_one_even_if_one_has_no_question(command, toy_config):
    for size, started_here in ((1, 2), (5, 1)):  # in the second, the command starts the other rank itself
        flags = ["validate", "--config", toy_config, f"--data.val_size={size}"]
        one, (status, two) = command(*flags), toys.run_forked(*flags, "--trainer.devices=2", ranks=started_here)
        assert status == 0 and "val/length" in two, two
        assert printed_json(two) == pytest.approx(printed_json(one))
