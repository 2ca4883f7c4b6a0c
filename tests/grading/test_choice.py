import pytest

from crt_lightning.grading import Attempt, ChoiceGrader, MathGrader, Verdict

LISTS = [
    "(B)(C)(D)", "(B) (C)", "[B][C]", "(b)(c)", "b) c)", "B. C. D.", "B.C", "B: C", "(B); (C)", "(B) & (C)",
    "(B) 4 (C) 5", "B) 4 C) 5", "B) 4;C) 5",
    "B. 42 C. 43 D. 44", "B. foo; C. bar", "B) c) d)", "B)CD",
    "B. Or maybe C", "(B) 4, or option C", r"\text{(B)}\quad\text{(D)}",
]  # fmt: skip


@pytest.mark.parametrize("box", ["B", "b", "(B)", r"\text{B}", r"\textbf{(B)}\ 42", "B. A cat or a dog", "Option B"])
def test_the_letter_is_read_however_it_is_dressed(box):
    verdicts = ChoiceGrader().grade([Attempt(gold, f"\\boxed{{A}}</think>\\boxed{{{box}}}") for gold in "BA"])
    assert verdicts == [Verdict.CORRECT, Verdict.WRONG]


@pytest.mark.parametrize("box", ["B or C", "B, C", "(B) and (C)", "B) 4 or C) 5", "BC", "Because", "2", *LISTS])
def test_a_hedge_or_a_word_is_no_letter(box):
    assert ChoiceGrader().grade([Attempt("B", f"\\boxed{{{box}}}")]) == [Verdict.WRONG]
    assert MathGrader().grade([Attempt("B", f"\\boxed{{{box}}}")]) != [Verdict.CORRECT]


@pytest.mark.parametrize(
    "wording",
    ["Vitamin C", "f(a) + g(b)", "e", "I and II", "P(A) = 1", "(B)", "(1, 2)", "5 (g)", "C++", "I", "John F. Kennedy"],
)
def test_letters_in_an_options_wording_are_no_hedge(wording):
    assert ChoiceGrader().grade([Attempt("B", f"\\boxed{{(B) {wording}}}")]) == [Verdict.CORRECT]


@pytest.mark.parametrize("wording", ["C", "Both (A) and (C)"])
def test_wording_that_looks_like_a_hedge_is_right_where_the_question_lists_it(wording):
    attempts = [Attempt("B", f"\\boxed{{B. {wording}}}", question=f"Which?\nA. No\nB. {b}") for b in (wording, "Yes")]
    assert ChoiceGrader().grade(attempts) == [Verdict.CORRECT, Verdict.WRONG]
