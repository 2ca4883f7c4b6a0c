import json
import shutil

import pytest

import toys
from crt_lightning.evaluation.benchmarks import BENCHMARKS
from crt_lightning.sampling import TorchSampler

pytestmark = pytest.mark.slow

QUESTION = {"question": "1 2", "answer": "1"}
QUICK = ["--samples=4", "--max_tokens=16", "--accelerator=cpu", "--dtype=float32"]


@pytest.fixture
def evaluate(command, unbroken, tmp_path):
    def evaluate(*flags, model=unbroken, out="out", status=0):
        return command("evaluate", model, *QUICK, f"--out={tmp_path / out}", *flags, status=status)

    return evaluate


@pytest.fixture
def sampled(monkeypatch):
    """The number of questions in each call to the sampler."""
    counts, sample = [], TorchSampler.sample
    monkeypatch.setattr(
        TorchSampler, "sample", lambda s, asked, *more: counts.append(len(asked)) or sample(s, asked, *more)
    )
    return counts


def responses(folder):
    return toys.read_rows(folder / "held_out" / "responses.jsonl")


def test_a_runs_prompt_and_grader_carry_over_and_its_cap_does_not(command, unbroken, tmp_path):
    command("evaluate", unbroken, "--out", tmp_path / "out", "--accelerator=cpu")
    settings = json.loads((tmp_path / "out/step-6/held_out/settings.json").read_text())
    assert (settings["samples"], settings["temperature"], settings["top_p"]) == (16, 0.8, 1.0)
    assert settings["max_tokens"] == 256 - 8
    assert (settings["user_prompt"], settings["grader"]["answer_format"]) == ("{question}", "last_number")
    rows = responses(tmp_path / "out/step-6")
    assert len(rows) == 160 and max(row["length"] for row in rows) > 12 and any(row["correct"] for row in rows)
    assert rows != responses(tmp_path / "out/base")
    flags = ["--answer_format=last_number", "--allow_unclosed_reasoning"]
    regraded = command("grade", tmp_path / "out/step-6/held_out/responses.jsonl", *flags)
    assert f"{sum(row['correct'] for row in rows)} of 160 correct" in regraded
    assert "step 6" in command("report", tmp_path / "out", "--out", tmp_path / "r.html")
    assert "training batches" in (tmp_path / "r.html").read_text()


def test_an_export_alone_gives_what_it_gives_in_its_run(evaluate, unbroken, toy_config, tmp_path):
    evaluate()
    own = ["--benchmarks", toy_config.with_name("val.jsonl"), "--system_prompt=null", "--user_prompt={question}"]
    own += ["--grader.answer_format=last_number", "--grader.allow_unclosed_reasoning=true"]
    evaluate(*own, model=unbroken / "exports/step-6", out="alone")
    assert toys.read_rows(tmp_path / "alone/val/responses.jsonl") == responses(tmp_path / "out/step-6")


def test_it_resumes_after_a_torn_write_and_reuses_the_base(evaluate, tmp_path, sampled):
    evaluate()
    file = tmp_path / "out/step-6/held_out/responses.jsonl"
    whole = file.read_bytes()
    file.write_bytes(b"".join(whole.splitlines(keepends=True)[:16])[:-5])
    evaluate()
    assert file.read_bytes() == whole and sampled == [10, 10, 7]
    assert "(10 questions reused)" in evaluate(out="second")
    assert sampled == [10, 10, 7, 10] and responses(tmp_path / "second/base") == responses(tmp_path / "out/base")


def test_other_settings_or_weights_are_never_mixed_in(evaluate, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    evaluate(model=run)
    before = responses(tmp_path / "out/step-6")
    for flag in ("--temperature=1", "--seed=1", "--limit=3", "--samples=2", "--grader.answer_format=boxed"):
        assert "made under other settings" in evaluate(flag, model=run, status=1)
    toys.save(run / "exports/step-6", toys.model(seed=5))
    assert "results for other weights" in evaluate(model=run, status=1)
    assert responses(tmp_path / "out/step-6") == before


def test_two_devices_give_the_results_of_one(evaluate, unbroken, tmp_path):
    evaluate("--limit=5")
    flags = [*QUICK, "--limit=5", "--devices=2", f"--out={tmp_path / 'two'}"]
    status, output = toys.run_forked("evaluate", unbroken, *flags)
    assert status == 0 and output.count("step 6 on held_out: accuracy") == 1, output
    assert responses(tmp_path / "two/step-6") == responses(tmp_path / "out/step-6")


def test_all_nine_benchmarks_run_on_a_real_model(command, shared, tmp_path):
    flags = ["--data_root", shared / "data", "--limit=1", "--samples=2", "--max_tokens=4", "--allow_code_execution"]
    command("evaluate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--benchmarks", *BENCHMARKS, *flags, "--out", tmp_path)
    prompts = {name: toys.read_rows(tmp_path / name / "questions.jsonl")[0]["prompt"] for name in BENCHMARKS}
    assert "letter" in prompts["sat_math"] and "assert" in prompts["mbpp"] and "final answer" in prompts["aime24"]
    assert "maths without olympiadbench" in command("report", tmp_path, "--out", tmp_path / "r.html")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--benchmarks", "gsm9k"], "gsm9k is no file, and none of gsm8k"),
        (["--benchmarks", "mbpp"], "--allow_code_execution"),
        (["--benchmarks", "gsm8k", "--data_root=nowhere"], "cannot read nowhere/gsm8k/test.jsonl"),
        (["--steps", "3"], "no export 3. Choose from last, all, 6"),
        (["--max_tokens=255"], "leaves 248 tokens"),
        (["--limit=0"], "limit"),
        (["--colour=red"], "unrecognized arguments"),
    ],
)
def test_bad_input_writes_nothing(evaluate, tmp_path, flags, message):
    assert message in evaluate(*flags, status=1)
    assert not (tmp_path / "out").exists()


def test_it_says_when_its_decoding_is_not_the_runs_and_as_trained_takes_its_cap(command, fit, run, tmp_path):
    def decoding(model, out, *flags):
        output = command("evaluate", model, "--samples=1", f"--out={tmp_path / out}", *flags)
        settings = json.loads(next((tmp_path / out).rglob("settings.json")).read_text())
        return settings["temperature"], settings["top_p"], settings["max_tokens"], "differs from the run's" in output

    fit("--model.serving.top_p=0.9", "--trainer.max_steps=1", "--data.user_prompt=so {question}")
    export, own = run / "exports/step-1", f"--benchmarks={toys.write_rows(tmp_path / 'q.jsonl', [QUESTION])}"
    assert decoding(run, "default", "--max_tokens=9") == (0.8, 0.9, 9, False)
    assert decoding(run, "trained", "--as_trained") == (0.8, 0.9, 12, False)
    assert decoding(run, "mixed", "--as_trained", "--temperature=1") == (1, 0.9, 12, True)
    assert decoding(export, "export", "--as_trained", own) == (0.8, 0.9, 12, False)
    assert "at temperature 0.8 and top-p 0.9" in command("report", tmp_path / "trained", f"--out={tmp_path}/r.html")
    assert json.loads(next((tmp_path / "export").rglob("settings.json")).read_text())["user_prompt"] == "so {question}"
    elsewhere = shutil.copytree(export, tmp_path / "other_project/exports/step-1")
    (tmp_path / "other_project/config.yaml").write_text("theme: dark")
    assert decoding(elsewhere, "elsewhere", own, "--max_tokens=9") == (0.8, 0.9, 9, False)
    (elsewhere / "production.json").unlink()  # as in an export of an earlier release
    assert decoding(elsewhere, "undescribed", own, "--max_tokens=9") == (1, 1, 9, False)
    assert "needs a run" in command("evaluate", elsewhere, own, "--as_trained", "--out=x", status=1)
