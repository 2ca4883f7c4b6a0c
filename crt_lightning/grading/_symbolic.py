"""What the workers run."""

from math_verify import parse, verify


def is_correct(gold: str, answer: str) -> bool:
    gold_value, value = (parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (gold, answer))
    return verify(gold_value, value, timeout_seconds=None)
