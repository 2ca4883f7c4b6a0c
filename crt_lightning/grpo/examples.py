"""One sequence as the loss sees it, and how rollouts become such sequences."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from crt_lightning.rollouts import Response, Rollouts


@dataclass(frozen=True)
class Example:
    """Each array has one entry for each token, the prompt's included. Any token but the first can be trained.

    The policy gradient acts on the tokens that `is_sampled` marks, which the policy drew itself, with `advantages`.
    The imitation term acts on those that have a weight in `imitation`. All others are only context.
    """

    token_ids: np.ndarray
    is_sampled: np.ndarray
    sampler_log_probs: np.ndarray
    advantages: np.ndarray
    imitation: np.ndarray

    @classmethod
    def sampled(cls, prompt_ids: np.ndarray, response: Response, advantage: float) -> "Example":
        token_ids, is_response = _joined(prompt_ids, response)
        log_probs, advantages, imitation = np.zeros((3, len(token_ids)), np.float32)
        log_probs[is_response], advantages[is_response] = response.log_probs.numpy(), advantage
        return cls(token_ids, is_response, log_probs, advantages, imitation)

    @classmethod
    def imitated(cls, prompt_ids: np.ndarray, response: Response, weight: float) -> "Example":
        token_ids, is_response = _joined(prompt_ids, response)
        log_probs, advantages, imitation = np.zeros((3, len(token_ids)), np.float32)
        imitation[is_response] = weight
        return cls(token_ids, np.zeros_like(is_response), log_probs, advantages, imitation)

    @property
    def input_ids(self) -> np.ndarray:
        """The last token is predicted but predicts nothing, so it is no input."""
        return self.token_ids[:-1]

    @property
    def width(self) -> int:
        return len(self.token_ids) - 1

    @cached_property
    def trained(self) -> np.ndarray:
        """The places of the tokens that the model must predict."""
        return np.flatnonzero(self.is_sampled | (self.imitation != 0))

    @property
    def targets(self) -> np.ndarray:
        return self.token_ids[self.trained]

    @property
    def has_signal(self) -> bool:
        return bool(self.advantages.any() or self.imitation.any())

    def cut_at(self, width: int) -> list["Example"]:
        """The tokens that are predicted from at most `width` others, and then the rest, each as an example."""
        if not self.trained[0] <= width < self.trained[-1]:
            return [self]
        arrays = self.is_sampled, self.sampler_log_probs, self.advantages, self.imitation
        is_later = np.arange(len(self.token_ids)) > width
        return [
            Example(self.token_ids[: width + 1], *(each[: width + 1] for each in arrays)),
            Example(self.token_ids, *(each * is_later for each in arrays)),
        ]


def examples_of(rollouts: Rollouts, advantages: Tensor) -> list[list[Example]]:
    """For each problem, the policy's responses and then any that it is to imitate."""
    prompts = [np.array(problem.prompt_ids, np.int64) for problem in rollouts.problems]
    groups = [
        [Example.sampled(prompt, *pair) for pair in zip(responses, weights, strict=True)]
        for prompt, responses, weights in zip(prompts, rollouts.responses, advantages.tolist(), strict=True)
    ]
    if (lessons := rollouts.rehearsed) and lessons.advantages is not None:
        taught = zip(groups, lessons.problems, lessons.responses, lessons.advantages.float().tolist(), strict=True)
        for group, problem, responses, weights in taught:
            prompt = np.array(problem.prompt_ids, np.int64)
            group += [Example.imitated(prompt, *pair) for pair in zip(responses, weights, strict=True) if pair[1]]
    return groups


def _joined(prompt_ids: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
    if response.episode:
        return response.episode.token_ids, response.episode.is_sampled
    token_ids = np.concatenate([prompt_ids, response.token_ids.numpy()])
    return token_ids, np.arange(len(token_ids)) >= len(prompt_ids)
