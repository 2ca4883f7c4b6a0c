import csv
import itertools
import json
import re
import shutil

import pytest
import torch
from judges import completion, sound

import toys
from crt_lightning import CRTError, evaluate, report, select
from crt_lightning.grading import ExactGrader, MathGrader, ReferenceVote
from crt_lightning.results.store import BenchmarkFolder
from toys import Spy

pytestmark = pytest.mark.slow
INNER = {"class_path": "MathGrader", "init_args": {"answer_format": "last_number", "allow_unclosed_reasoning": True}}
VOTE = {"class_path": "ReferenceVote", "init_args": {"grader": INNER, "votes": 3}}
STEADY = toys.callbacks(*map(toys.entry, ("TokenPrice", "AccuracyGuard", "Rehearsal")))
JUDGED_RUN = [
    "--trainer.max_steps=16",
    "--model.optimizer.lr=0.01",
    "--model.group_size=8",
    "--data.val_size=8",
    "--checkpoints.every_n_steps=null",
]
# All that may be said of accuracy.
DISCLAIMER = "and not accuracy"


def grader(entry):
    return f"--model.grader={json.dumps(entry)}"


def changed(**arguments):
    return grader(VOTE | {"init_args": VOTE["init_args"] | arguments})


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    chats = [[("user", " ".join(digits)), ("assistant", digits[0])] for digits in itertools.product("123", repeat=4)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    path = toys.write_rows(tmp_path_factory.mktemp("logs") / "logs.jsonl", rows)
    return [f"--data.train_files={path}", "--data.val_files=null", "--data.val_fraction=0.5"]


@pytest.fixture(scope="module")
def whole(toy_config, logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vote") / "run"
    flags = [*logs, grader(VOTE), f"--trainer.default_root_dir={folder}", "--model.reference_cache=false"]
    assert toys.main(["fit", f"--config={toy_config}", *flags, "--trainer.val_check_interval=3"]) == 0
    return folder


def accuracy_in(text):
    return re.findall(r"(?i).{0,40}\b(?:accura|acc\b|correct).{0,20}", text.replace(DISCLAIMER, ""))


def test_the_vote_stays_the_originals_and_split_problems_are_not_trained_on(fit, logs, run):
    def standards(lr, into):
        flags = [f"--model.optimizer.lr={lr}", "--model.reference_cache=false", "--trainer.callbacks+=toys.Spy"]
        said = fit(*logs, grader(VOTE), *flags, into=into)
        return said, [[(each.id, each.gold) for each in batch.problems] for batch in Spy.batches]

    (_, at_rest), (said, moved) = standards(0, run.with_name("rest")), standards(0.1, run)
    assert at_rest == moved and "Switching to Stage II" in said
    rows = toys.metrics(run)
    assert 0 < sum(row["standard/split"] for row in rows) < 6
    assert [row["policy/responses"] for row in rows] == [
        4 * max(round(5 - 5 * row["standard/split"]), 1) for row in rows
    ]
    assert {row["standard/responses"] for row in rows} == {15}
    stored = (run / "metrics.jsonl").read_text() + (run / "summary.json").read_text()
    assert "agreement" in said and "policy/agreement" in stored and not accuracy_in(said + stored)


def test_a_step_with_only_split_problems_earns_no_length_reward(fit, logs, run, toy_config):
    said = fit(
        *logs, changed(votes=30, temperature=5), toys.callbacks(toys.entry("toys.Brevity")), "--trainer.max_steps=2"
    )
    assert [(row["standard/split"], row["train/no_signal"]) for row in toys.metrics(run)] == [(1, 1)] * 2
    original = toys.load_file(toy_config.parent / "model/model.safetensors")
    torch.testing.assert_close(toys.weights(run, 2), original, atol=1e-4, rtol=0)
    assert "no clear answer to any" in said


def test_a_logged_reply_is_a_free_vote_and_labelled_sources_keep_their_gold(fit, logs, run, toy_config):
    logged = VOTE | {"init_args": VOTE["init_args"] | {"votes": 1, "use_logged_reply": True}}
    mixed = {"class_path": "BySource", "init_args": {"graders": {"logs*": logged, "*": INNER}}}
    fit(
        *logs,
        f"--data.train_files+={toy_config.parent / 'train.jsonl'}",
        grader(mixed),
        STEADY,
        "--trainer.callbacks+=toys.Spy",
    )
    problems = [each for batch in Spy.batches for each in batch.problems]
    assert {each.source for each in problems} == {"logs.jsonl", "train.jsonl"}
    assert all(each.gold == each.question.replace("so ", "")[0] for each in problems)
    assert all("standard/responses" not in row and "policy/accuracy_agreement" in row for row in toys.metrics(run))


def test_the_original_is_no_favourite_of_its_own_vote(fit, logs, run):
    """With one vote, a reference that counted its own would be ahead by over 15 points."""
    sizes = ["--data.batch_size=40", "--model.group_size=4", "--trainer.max_steps=12", "--data.val_size=0"]
    fit(*logs, changed(votes=1), STEADY, "--model.optimizer.lr=0", *sizes)
    gaps = [row["policy/agreement"] - row["reference/agreement"] for row in toys.metrics(run)]
    assert abs(sum(gaps) / len(gaps)) < 0.05


def test_a_resume_in_stage_two_and_two_ranks_give_the_same_run(whole, run, command, toy_config, logs):
    flags = [f"--config={whole}/config.yaml", f"--trainer.default_root_dir={run}"]
    command("fit", *flags, f"--ckpt_path={whole}/checkpoints/step-4")
    assert toys.metrics(run) == toys.metrics(whole)[4:]
    assert (run / "summary.json").read_text() == (whole / "summary.json").read_text()
    status, output = toys.run_forked("fit", flags[0], f"{flags[1]}2", "--trainer.devices=2", ranks=2)
    assert status == 0, output
    shown = ("standard/split", "standard/tokens", "policy/agreement")
    first, second = (
        [[row[name] for name in shown] for row in toys.metrics(each)[:3]] for each in (whole, run.with_name("run2"))
    )
    assert first == second


def test_from_a_run_to_a_verdict_and_a_true_change(whole, tmp_path, command):
    results, sheet, page = tmp_path / "results", tmp_path / "sheet.csv", tmp_path / "page.html"
    said = command("evaluate", whole, "--as_trained", "--samples=2", "--free_baselines", f"--out={results}")
    said += command("select", results, status=3)
    written = report(results, page, price_in=1, price_out=1, disagreements=sheet)
    texts = said + "".join(re.sub(r'base64,[^"]*', "", each.read_text()) for each in written.files)
    assert "Agreement" in texts and not accuracy_in(texts)
    answers, base = (BenchmarkFolder(results / each / "held_out") for each in ("original-answers/1", "base"))
    assert (answers.settings["samples"], answers.settings["temperature"]) == (3, 0.6)
    assert {row.answer for row in base.responses()} <= {"", "1", "2", "3"}

    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with sheet.open("w", newline="") as file:
        right = [{f"{side} is right": str(row[side][3:] == row["question"][3]) for side in "AB"} for row in rows]
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(reversed([row | labels for row, labels in zip(rows, right, strict=True)]))
    label = re.search(r"answers of (.*) differ", written.verdict)[1]
    model = next(
        each
        for each in (*results.glob("step-*"), *results.glob("free-*/*"))
        if ("step" in label) == ("step" in each.name)
    )
    truths = [
        sum(row.extracted == base.questions[row.question].question[0] for row in each.responses() if not row.sample)
        for each in (base, BenchmarkFolder(model / "held_out"))
    ]
    change = 100 * (truths[1] - truths[0]) / len(base.questions)
    assert f"true accuracy changes by {change:+z.1f} [" in command(
        "report", results, f"--labels={sheet}", f"--out={page}"
    )
    assert "may hold labels" in command("report", results, f"--disagreements={sheet}", f"--out={page}", status=1)
    assert "another name" in command("report", results, f"--labels={sheet}", f"--out={tmp_path}/sheet.html", status=1)


def test_an_export_is_graded_against_the_originals_answers_and_never_its_own(whole, tmp_path, logs):
    export = whole / "exports/step-6"
    own = {"benchmarks": logs[0].partition("=")[2], "limit": 12, "samples": 2, "as_trained": True}
    with pytest.raises(CRTError, match="name its results as --original"):
        evaluate(export, tmp_path / "export", **own)
    scores = evaluate(whole, tmp_path / "run", **own).scores
    (again,) = evaluate(export, tmp_path / "export", original=tmp_path / "run", **own).scores
    assert (again.accuracy, again.measure) == (scores[1].accuracy, "agreement")
    assert select([tmp_path / "run", tmp_path / "export"]).measure == "agreement"

    vote = ReferenceVote(MathGrader(**INNER["init_args"]), votes=3)
    copied = own | {"as_trained": False, "grader": vote, "max_tokens": 12, "temperature": 0.8, "top_p": 1.0, "seed": 1}
    copied |= {"system_prompt": None, "user_prompt": "{question}"}
    with pytest.raises(CRTError, match="name its results as --original"):
        evaluate(copy := shutil.copytree(export, tmp_path / "copy"), tmp_path / "alone", **copied)
    evaluate(copy, tmp_path / "alone", **copied, original=tmp_path / "alone")
    with pytest.raises(CRTError, match="different answers of the original"):
        select([tmp_path / "run", tmp_path / "alone"])
    evaluate(copy, tmp_path / "alone", **copied, original=tmp_path / "run", regrade=True)
    select([tmp_path / "run", tmp_path / "alone"])
    exact = evaluate(whole, tmp_path / "run", **own, grader=ReferenceVote(ExactGrader(), votes=3), regrade=True).scores
    assert exact[0].accuracy < scores[0].accuracy


def judged(url):
    return grader({"class_path": "PairwiseJudge", "init_args": {"url": url, "model": "j", "retries": 1}})


def test_training_learns_what_a_judge_prefers(fit, logs, run, command):
    """There are no callbacks, since with those of crt_steady even a judge with no preference sometimes passes."""
    with toys.http_server(sound) as url:
        fit(*logs, judged(url), toys.callbacks(), *JUDGED_RUN)
        said = command("evaluate", run, "--as_trained", "--samples=4", f"--out={run}/results")
    base, trained = report(run / "results", run / "page.html").records
    assert trained["judged_preference"] > base["judged_preference"] + 0.1
    assert not accuracy_in(said)


def test_training_rides_out_a_judges_faults(fit, logs, run, command, toy_config):
    calls = itertools.count()

    def faulty(request):
        call = next(calls)
        if 200 <= call < 220 or (call > 60 and call % 97 == 0):
            return (503, {}) if call % 2 else (429, {})
        return completion("I cannot say") if call > 60 and call % 31 == 0 else sound(request)

    with toys.http_server(faulty) as url:
        said = fit(*logs, judged(url), STEADY, *JUDGED_RUN)
    with toys.http_server(sound) as url:
        said += command("evaluate", run, "--as_trained", "--samples=4", f"--grader.url={url}", f"--out={run}/results")
    rows = toys.metrics(run)
    assert len(rows) == 16
    assert sum(row["policy/grader_errors"] for row in rows) > 0 and sum(row["judge/calls"] for row in rows) > 200
    assert "The judge took" in said and not accuracy_in(said)
    with toys.http_server(lambda _: completion("Verdict: tie")) as url:
        for name in ("check", "fit"):
            flags = [f"--config={toy_config}", *logs, judged(url), f"--trainer.default_root_dir={run}2"]
            assert "Training for brevity would learn" in command(name, *flags, status=1)
