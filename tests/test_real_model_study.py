"""The script of `make study-smollm3`, on a toy."""

import re
import runpy
import shutil
from argparse import Namespace

import pytest

import toys

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(toys.TESTS.parent / "benchmarks" / "smollm3.py"))


def write_table(folder, arm, rows):
    lines = [f"q{number},{','.join(map(str, row))},s" for number, row in enumerate(rows)]
    (folder / f"{arm}.csv").write_text("\n".join(["question,correct,tokens,thinking,cut_off,setup", *lines]))


def test_the_report_and_the_budget_follow_from_the_tables(script, tmp_path):
    write_table(tmp_path, "base", [(1, 100, 80, 0)] * 45 + [(1, 300, 280, 0)] * 45 + [(0, 200, 200, 1)] * 10)
    write_table(tmp_path, "trained", [(1, 120, 100, 0)] * 90 + [(0, 120, 100, 0)] * 10 + [(0, 999, 0, 0)])
    write_table(tmp_path, "concise", [(1, 80, 60, 0)] * 90 + [(0, 80, 60, 0)] * 10)
    write_table(tmp_path, "trained-concise", [(1, 60, 40, 0)] * 80 + [(0, 60, 40, 0)] * 20)
    report = script["report"](tmp_path)
    assert re.search(r"to trained, accuracy changes by \+0.0 .* tokens by \+50.0 ", report)
    assert re.search(r"to trained-concise, accuracy changes by -10.0 .* tokens by -25.0 ", report)
    assert "| trained | 100 | 90.0 | +0.0 [-3.6, +3.6] | 120 | -40.0 [" in report
    assert "rules out a loss of over 18.0 points" in report and "flatters the others" in report
    # The 55 long thoughts end 15 tokens after the budget: (45 * 100 + 55 * (121 + 15)) / 100 is 119.8.
    assert script["budget_of_the_same_length"](*(script["Table"](tmp_path, arm) for arm in ("base", "trained"))) == 121


def test_the_tables_alone_carry_it_on_and_never_mix_two_models(script, tmp_path):
    words = toys.tokenizer(toys.TEMPLATE + " <think>")
    base, other = (toys.save(tmp_path / str(seed), toys.model(seed=seed), words) for seed in (0, 1))
    rows = toys.write_rows(tmp_path / "test.jsonl", [{"question": "so " * n + "1", "answer": "1"} for n in range(8)])
    study = script["Study"](str(base), str(rows), None, cap=16)

    def run(tables, *flags):
        script["main"](study, [str(tmp_path / "work"), f"--tables={tmp_path / tables}", "--piece=2", *flags])
        shutil.rmtree(tmp_path / "work")
        return {file.stem: file.read_text() for file in (tmp_path / tables).glob("*.csv")}

    arms = f"--trained={other}", "--arms", "base", "trained"
    run("in-parts", "--questions=2", *arms)
    with pytest.raises(SystemExit, match="finish those first"):
        run("in-parts", "--questions=6", "--arms", "budget")
    with pytest.raises(SystemExit, match="other weights or settings"):
        run("in-parts", "--questions=6", f"--trained={base}", "--arms", "trained")
    whole = run("whole", "--questions=6", *arms, "budget")
    assert run("in-parts", "--questions=6", *arms, "budget") == whole
    assert [len(text.splitlines()) for text in whole.values()] == [7] * 3 and whole["base"] != whole["budget"]


def test_it_trains_its_own_model_and_resumes_that_run(script, toy_config, tmp_path):
    base, small = toys.save_thinker(tmp_path / "base"), tmp_path / "small.yaml"
    small.write_text("model: {sampling: {max_tokens: 32}}\ndata: {batch_size: 4, guard_fraction: 0.5}")
    configs = toy_config, "methods/crt_exits", *script["Study"]().configs, small
    study = script["Study"](str(base), str(toy_config.with_name("train.jsonl")), None, cap=16, configs=configs)
    given = Namespace(trained=None, folder=tmp_path, data_root=None)
    export = script["trained_model"](study, given)
    weights = (export / "model.safetensors").read_bytes()
    assert [row["policy/responses"] for row in toys.metrics(tmp_path / "run")] == [8, 4, 4]
    shutil.rmtree(export)
    assert script["trained_model"](study, given) == export and (export / "model.safetensors").read_bytes() == weights
