"""No command replaces a file that it did not write, and each replaces its own."""

import pytest

import saved
import served
from crt_lightning import CRTError, evaluate, report
from crt_lightning.base.files import write_text
from crt_lightning.compare.labels import Disagreement, Disagreements

MINE = '{"question": "1", "answer": "2"}\n'
STEPS = {0: (0.8, 100), 1: (0.8, 50)}


@pytest.fixture
def results(tmp_path):
    return saved.save_run(tmp_path / "results", STEPS)


@pytest.mark.parametrize("name", ["r.html", "r.md", "r.csv", "r.verdict.json"])
def test_a_report_keeps_the_users_file_and_writes_nothing(name, results, tmp_path):
    (tmp_path / name).write_text(MINE)
    with pytest.raises(CRTError, match=f"would replace .*{name}"):
        report(results, tmp_path / "r.html")
    assert (tmp_path / name).read_text() == MINE
    assert {path.name for path in tmp_path.iterdir()} == {name, "results"}


@pytest.mark.parametrize("has_list", [True, False], ids=["listed", "as earlier releases left it"])
def test_a_report_replaces_its_own_files(has_list, results, tmp_path):
    files = report(results, tmp_path / "r.html").files
    if not has_list:
        (tmp_path / ".r.written").unlink()
    report(saved.save_run(tmp_path / "other", STEPS), tmp_path / "r.html")
    assert all("other step 1" in file.read_text() for file in files)


def test_a_report_keeps_one_of_its_files_that_was_edited(results, tmp_path):
    report(results, tmp_path / "r.html")
    (tmp_path / "r.md").write_text(edited := (tmp_path / "r.md").read_text() + "My notes.\n")
    with pytest.raises(CRTError, match=r"r\.md, which"):
        report(results, tmp_path / "r.html")
    assert (tmp_path / "r.md").read_text() == edited


def test_a_report_that_was_stopped_between_its_files_runs_again(results, tmp_path, monkeypatch):
    def fail_at_the_table(path, text):
        if path.suffix == ".csv":
            raise OSError(28, "No space left on device")
        write_text(path, text)

    report(results, tmp_path / "r.html")
    other = saved.save_run(tmp_path / "other", STEPS)
    with monkeypatch.context() as patch, pytest.raises(CRTError, match="No space"):
        patch.setattr("crt_lightning.reporting.files.write_text", fail_at_the_table)
        report(other, tmp_path / "r.html")
    assert "other step 1" in report(other, tmp_path / "r.html").files[2].read_text()


def test_a_sheet_is_replaced_until_it_has_a_label(tmp_path):
    sheet = tmp_path / "sheet.csv"
    for answer in "12":
        Disagreements(9, [Disagreement("q", "p", answer, "3")]).write(sheet)
    assert ": 2" in sheet.read_text()
    for text in (sheet.read_text().replace(",,,", ",yes,no,"), MINE):
        sheet.write_text(text)
        with pytest.raises(CRTError, match="may hold labels"):
            Disagreements(9, []).write(sheet)
        assert sheet.read_text() == text


@pytest.mark.parametrize(
    "name", ["model.json", "q/questions.jsonl", "q/responses.jsonl", "q/settings.json", "q/unsaved.jsonl"]
)
def test_evaluate_keeps_the_users_file(name, tmp_path):
    write_text(tmp_path / name, MINE)
    with served.endpoint() as flags, pytest.raises(CRTError):
        evaluate("m", tmp_path, benchmarks=served.questions(tmp_path / "q.jsonl"), **flags)
    assert (tmp_path / name).read_text() == MINE


def test_evaluate_goes_on_after_a_crash_before_its_settings_were_written(tmp_path):
    with served.endpoint() as flags:
        flags["benchmarks"] = served.questions(tmp_path / "q.jsonl")
        evaluate("m", tmp_path / "out", **flags)
        (tmp_path / "out/q/settings.json").unlink()
        (tmp_path / "out/q/responses.jsonl").write_text("")
        assert evaluate("m", tmp_path / "out", **flags).scores[0].accuracy == 1


@pytest.mark.parametrize("name", ["judge.json", "judgements.jsonl"])
def test_judge_keeps_the_users_file(name, results, command):
    (mine := results / "base/gsm8k" / name).write_text(MINE)
    with served.endpoint() as flags:
        assert "not one of our files" in command("judge", results, "--url", flags["url"], "--model=m", status=1)
    assert mine.read_text() == MINE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run.json", "timeline.jsonl"])
def test_evaluating_a_run_keeps_the_users_file(name, unbroken, tmp_path):
    (tmp_path / name).write_text(MINE)
    with pytest.raises(CRTError, match="not one of our files"):
        evaluate(unbroken, tmp_path, samples=1, max_tokens=2)
    assert (tmp_path / name).read_text() == MINE


@pytest.mark.slow
def test_fit_keeps_the_users_files(fit, run):
    write_text(run / "held_out.json", MINE)
    assert "already holds held_out.json" in fit(status=1)
    (run / "held_out.json").rename(run / "mine.json")
    fit("--trainer.max_steps=1")
    (run / "config.yaml").write_text(MINE)
    assert "resuming would replace it" in fit("--ckpt_path=last", status=1)
    assert (run / "config.yaml").read_text() == MINE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.md", "crt/seed-1/trial.json", "crt/seed-1/run/notes.txt"])
def test_a_study_keeps_the_users_file(name, command, toy_config, tmp_path, monkeypatch):
    def fail(_, log, *__):
        log.write_text("stopped")
        return 1

    monkeypatch.setattr("crt_lightning.study.trials.run_command", fail)
    write_text(tmp_path / name, MINE)
    said = command("study", "--config", toy_config, "--methods=crt", "--seeds=1", "--out", tmp_path, status=1)
    assert (tmp_path / name).read_text() == MINE and ("stopped" in said) == ("run/" in name)
