"""A run ends early only where nothing more is being gained."""

import json
import random

import pytest

import toys
from crt_lightning.callbacks.plateau import why_finished

LEVEL, FALLING = [0.5] * 20, [0.7 - step / 100 for step in range(20)]
NOISY = [0.5 + random.Random(step).gauss(0, 0.1) * (-1) ** step for step in range(10)] * 2


@pytest.mark.parametrize(
    ("price", "ratios", "reason"),
    [
        (1.0, LEVEL, "even the highest price made responses no shorter"),
        (0.01, [1.1] * 20, "the guard could spare no tokens"),
        (1.0, FALLING, None),
        (1.0, NOISY, None),
        (0.3, LEVEL, None),
        (0.01, LEVEL, None),  # it is shorter, and is winning accuracy back
    ],
)
def test_when_it_ends(price, ratios, reason):
    assert why_finished([price] * 20, ratios) == reason


@pytest.mark.slow
def test_an_ended_run_is_saved_and_exported_and_takes_no_step_on_a_resume(fit, run, monkeypatch):
    monkeypatch.setattr("crt_lightning.callbacks.plateau.why_finished", lambda *_: "nothing happened")
    flags = ["--config=methods/crt_steady", f"--trainer.callbacks+={json.dumps(toys.entry('Plateau', window=4))}"]
    assert "Ending early, since in the last 4 steps nothing happened" in fit(*flags, "--checkpoints.every_n_steps=null")
    (run / "summary.json").unlink()
    fit(*flags, "--ckpt_path=last")
    assert len(toys.metrics(run)) == json.loads((run / "summary.json").read_text())["steps"] == 4
    assert toys.weights(run, 4)
