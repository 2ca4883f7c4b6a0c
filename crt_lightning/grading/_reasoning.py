"""Tells a response's reasoning from the part in which an answer counts."""

from crt_lightning._errors import require
from crt_lightning.grading._protocol import Attempt, Grader

THINK_TAGS = ("<think>", "</think>")


class AfterReasoning(Grader):
    """The base of the graders that look for an answer only after the reasoning."""

    def __init__(self, allow_unclosed_reasoning: bool, reasoning_tags: tuple[str, str]) -> None:
        require(
            len(set(reasoning_tags) - {""}) == 2, "reasoning_tags must be two different tags, the opening one first"
        )
        self.allow_unclosed_reasoning, self.reasoning_tags = allow_unclosed_reasoning, reasoning_tags

    def _final_part(self, attempt: Attempt) -> str:
        """What follows the last closing tag, or the whole of a response that has none."""
        opening, closing = self.reasoning_tags
        _, closed, conclusion = attempt.response.rpartition(closing)
        # Only the prompt's end counts, since a system prompt may mention the tags.
        is_open = opening in conclusion or (attempt.prompt.rstrip().endswith(opening) and not closed)
        return "" if is_open and not self.allow_unclosed_reasoning else conclusion
