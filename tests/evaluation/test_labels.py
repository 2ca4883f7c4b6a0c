"""Run it as a script for the whole simulation of coverage."""

import csv
import itertools

import numpy as np
import pytest

import saved
from crt_lightning import CRTError, report, select
from crt_lightning.compare.labels import Disagreement, Disagreements, true_change
from crt_lightning.results.store import ModelFolder

# The chances that a disagreement is a loss, neither, or a gain.
MIXES = [(0.45, 0.1, 0.45), (0.6, 0.2, 0.2), (0.9, 0.1, 0), (1, 0, 0), (0.05, 0.95, 0), (0.1, 0.1, 0.8)]


def coverage(questions, share, mix, labels, trials, seed=0):
    """The shares of intervals that hold the truth, and that lie wholly above it."""
    generator, truth, ends = np.random.default_rng(seed), share * (mix[2] - mix[0]), []
    for differing in generator.binomial(questions, share, trials):
        changes = generator.choice([-1, 0, 1], min(differing, labels), p=mix).tolist()
        ends.append(true_change(questions, differing, changes)[1])
    low, high = np.array(ends).T
    return np.mean((low <= truth) & (truth <= high)), np.mean(low > truth)


@pytest.mark.parametrize("setting", [(500, 0.1, MIXES[0], 500), (200, 0.03, MIXES[2], 20), (2000, 0.5, MIXES[3], 20)])
def test_the_interval_covers_the_true_change(setting):
    assert coverage(*setting, trials=200)[0] >= 0.92


def test_few_disagreements_give_a_narrow_interval_and_blank_rows_widen_it():
    change, (low, high) = true_change(1000, 20, [-1, 1] * 10)
    assert change == 0 and -0.011 < low < -0.007 and 0.007 < high < 0.011
    assert true_change(1000, 20, [-1, 1, None, None] * 5)[1][0] < -0.018
    low, high = true_change(100, 0, [])[1]
    assert -0.04 < low < -0.005 < 0.005 < high < 0.04


@pytest.fixture
def found():
    rows = [Disagreement(f"=cmd|{n}", f"\x1b{n}", "1/2", 'é,\n"') for n in range(40)]
    return Disagreements(100, sorted(rows, key=lambda each: each.id))


def test_the_sheet_is_blind_and_holds_only_text(found, tmp_path):
    found.write(sheet := tmp_path / "sheet.csv")
    text = sheet.read_text(encoding="utf-8-sig")
    assert 10 <= text.count("A: 1/2") <= 30 and text.count(",Q: =cmd") == 40 and "\x1b" not in text
    with pytest.raises(CRTError, match=r"no row of .* is filled in"):
        found.changes(sheet)


def test_labels_are_matched_by_id_and_mistakes_are_named(found, tmp_path):
    def read(*lines):
        (sheet := tmp_path / "sheet.csv").write_text("\n".join(["id,A is right,B is right", *lines]))
        return found.changes(sheet)

    first, _, third, *_ = found.rows
    assert read(f"{third.id},Yes,no", f"{first.id},0,FALSE") == [0, None, 1 if third.is_swapped else -1]
    for lines, message in [
        ([f"{first.id},yes,"], "line 2: .* each need yes or no"),
        (["v1-00,yes,no"], "not one of this report's"),
        ([f"{first.id},yes,no", f"{first.id},no,yes"], "labels this one otherwise"),
    ]:
        with pytest.raises(CRTError, match=message):
            read(*lines)


def results(folder, rows, unclear=0):
    """`rows` gives a model's verdict, length and answer on question n. The first `unclear` have no majority."""
    for name, row in rows.items():
        path = saved.save(folder / name, {}, name=name)
        benchmark = ModelFolder(path).benchmark("logs")
        settings = {
            "questions": 600,
            "questions_hash": "h",
            "samples": 1,
            "max_tokens": 999,
            "temperature": 1,
            "top_p": 1,
        }
        settings |= {"grader": {"class": "ReferenceVote", "measure": "agreement"}}
        benchmark.begin(settings, [saved.question(n, str(n), has_no_majority=n < unclear) for n in range(600)])
        benchmark.add(
            saved.response(n, 0, verdict, length, answer, extracted=answer)
            for n, (verdict, length, answer) in enumerate(map(row, range(600)))
        )
    return [folder / name for name in rows]


def test_a_graders_failures_on_the_base_cannot_hide_a_loss(tmp_path):
    rows = {
        "base": lambda n: ("error" if n < 50 else "correct", 100, "1"),
        "new": lambda n: ("wrong" if n % 25 == 0 else "correct", 50, "1"),
    }
    choice = select(results(tmp_path, rows))
    assert choice.decision == "cannot tell yet" and "The grader failed on 8.3% of the base's" in choice.explanation


@pytest.mark.parametrize(("right", "decision"), [("old", "do not ship"), ("", "ship this"), (None, "cannot tell yet")])
def test_a_saving_on_questions_with_no_majority_is_not_shipped_until_labels_allow_it(tmp_path, right, decision):
    rows = {
        "base": lambda n: ("wrong", 900, "old") if n < 300 else ("correct", 100, "1"),
        "new": lambda n: ("wrong", 5, "no idea") if n < 300 else ("correct", 100, "1"),
    }
    folders, sheet = results(tmp_path, rows, unclear=300), tmp_path / "sheet.csv"
    written = report(folders, tmp_path / "page.html", disagreements=sheet)
    if right is not None:
        header, *lines = csv.reader(sheet.read_text(encoding="utf-8-sig").splitlines())
        filled = [[*line[:4], *(text[3:] == right for text in line[2:4]), line[6]] for line in lines]
        with sheet.open("w", newline="") as file:
            csv.writer(file).writerows([header, *filled])
        written = report(folders, tmp_path / "page.html", labels=sheet)
    assert written.decision == decision and "100% of the saving" in written.verdict


if __name__ == "__main__":
    settings = list(itertools.product((200, 2000), (0.02, 0.1, 0.5), MIXES, (20, 100, 2000)))
    covered, flattering = np.array([coverage(*each, 400, seed) for seed, each in enumerate(settings, 2000)]).T
    print(f"{len(settings)} settings: coverage {covered.mean():.1%} on average, and {covered.min():.1%} at the least")
    print(f"wholly above the truth: {flattering.mean():.1%} on average, and {flattering.max():.1%} at the most")
