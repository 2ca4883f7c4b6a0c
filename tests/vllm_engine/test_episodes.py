"""Episodes in the engine, on a server that the run has to itself, and through vLLM's own parser of tool calls."""

from itertools import islice

import engines
import toys
from crt_lightning import evaluate
from crt_lightning.sampling import ModelSource, VLLMServer
from crt_lightning.testbed.tool_race import TOOL_RACE


def test_an_export_makes_the_same_calls_wherever_it_is_sampled(serve, run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(toys.TESTS.parent / ".pytest_cache" / "testbed"))
    base, rows = ModelSource("testbed:tool_race").location_with_weights(), islice(TOOL_RACE.rows("test"), 100)
    flags = [
        "--config=tool_race",
        f"--model.name={base}",
        "--model.sampler=VLLMSampler",
        "--model.sampler.cache_gib=0.3",
    ]
    flags += [f"--data.train_files={(rows := toys.write_rows(tmp_path / 'rows.jsonl', rows))}", "--data.val_size=0"]
    flags += ["--data.batch_size=4", "--trainer.max_steps=2", "--model.optimizer.lr=1e-5", "--export.dtype=float32"]
    flags += ["--model.episodes.workers=1", f"--trainer.default_root_dir={run}"]
    status, output = toys.finish(toys.start("fit", *flags, env=engines.ENVIRONMENT))
    assert status == 0, output
    assert all(row["policy/calls"] > 2 and row["train/sampler_gap"] < 1e-3 for row in toys.metrics(run))

    def episodes(name, **where):
        found = evaluate(export, tmp_path / name, benchmarks=rows, limit=24, temperature=0, max_tokens=64, **where)
        stored = toys.read_rows(found.path / "rows/responses.jsonl")
        return [(row["response"], [turn | {"text": ""} for turn in row["transcript"]["turns"]]) for row in stored]

    url = serve(export := run / "exports/step-2", "float32", "--enable-auto-tool-choice", "--tool-call-parser=hermes")
    local = episodes("local", dtype="float32")
    assert sum(len(turns) for _, turns in local) > 3 * 24
    assert episodes("served", url=f"{url}/v1") == local
    assert episodes("own server", sampler=VLLMServer(url), dtype="float32") == local
