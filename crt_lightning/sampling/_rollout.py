"""Samples and grades groups of responses."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from crt_lightning._seeds import derive_seed
from crt_lightning.grading import Attempt, Grader, Verdict
from crt_lightning.rollouts import Problem, Response, Rollouts
from crt_lightning.sampling._protocol import Completion, Request


def requests_for(problems: Sequence[Problem], count: int, *purpose: int | str) -> list[Request]:
    """`purpose` keeps the draws of steps and roles independent, and the place those of a repeated problem."""
    return [Request(problem.prompt_ids, count, derive_seed(*purpose, place)) for place, problem in enumerate(problems)]


def grade_completions(
    problems: Sequence[Problem], groups: list[list[Completion]], tokenizer: PreTrainedTokenizerBase, grader: Grader
) -> Rollouts:
    texts = [[_decode(tokenizer, completion) for completion in group] for group in groups]
    attempts = [
        Attempt(problem.gold, text, problem.prompt)
        for problem, group in zip(problems, texts, strict=True)
        for text in group
    ]
    verdicts = iter(grader.grade(attempts))
    responses = [
        [
            Response(completion.token_ids, completion.log_probs, text, completion.truncated, next(verdicts))
            for completion, text in zip(group, group_texts, strict=True)
        ]
        for group, group_texts in zip(groups, texts, strict=True)
    ]
    return Rollouts(list(problems), responses)


def describe(rollouts: Rollouts, role: str) -> dict[str, float]:
    """The metrics that are logged for both the policy and the reference."""
    responses = [response for group in rollouts.responses for response in group]
    verdicts = [response.verdict for response in responses]
    tokens = sum(len(response.token_ids) for response in responses)
    values = {
        "accuracy": verdicts.count(Verdict.CORRECT) / len(responses),
        "length": tokens / len(responses),
        "truncated": sum(response.truncated for response in responses) / len(responses),
        "no_answer": verdicts.count(Verdict.NO_ANSWER) / len(responses),
        "grader_timeouts": verdicts.count(Verdict.TIMEOUT),
        "grader_errors": verdicts.count(Verdict.ERROR),
        "entropy": -sum(response.log_probs.sum().item() for response in responses) / tokens,
    }
    return {f"{role}/{name}": value for name, value in values.items()}


def _decode(tokenizer: PreTrainedTokenizerBase, completion: Completion) -> str:
    """Only the end token goes: some models mark `</think>` as special, and the grader must see it."""
    ids = completion.token_ids if completion.truncated else completion.token_ids[:-1]
    return str(tokenizer.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False))
