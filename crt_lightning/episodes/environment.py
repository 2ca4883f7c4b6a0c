"""What a model's responses are drawn in. One turn is the simplest environment, and `WithTools` has several."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice

from crt_lightning.base.console import warn
from crt_lightning.base.errors import require
from crt_lightning.core.problem import Problem
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.episodes.episode import Episode, Rules
from crt_lightning.episodes.runner import AnyPlayed, Runner, Void
from crt_lightning.episodes.sampled import SampledEpisodes, Tokens
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.grading import EnvironmentGrader, Grader
from crt_lightning.grading.by_source import graders_within
from crt_lightning.grading.outages import Patience
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Progress, Request, Sampler
from crt_lightning.settings.decoding import Decoding
from crt_lightning.settings.episodes import EpisodeSettings


class Environment(ABC):
    """It runs no collective, so ranks may take unequal numbers of turns. Only what `is_repeatable` is cached."""

    is_repeatable = True

    @abstractmethod
    def play(
        self, sampler: Sampler, requests: Sequence[Request], decoding: Decoding, progress: Progress
    ) -> list[list[Completion]]: ...

    def close(self) -> None:  # noqa: B027
        """Release any worker processes. A later call starts new ones."""


class OneTurn(Environment):
    def play(
        self, sampler: Sampler, requests: Sequence[Request], decoding: Decoding, progress: Progress
    ) -> list[list[Completion]]:
        return sampler.sample(requests, decoding, progress)


class WithTools(Environment):
    """`model` is None where a server gives the turns."""

    is_repeatable = False  # a tool's answers may change with the day

    def __init__(
        self,
        tools: ToolSet,
        settings: EpisodeSettings,
        grader: Grader,
        patience: Patience,
        model: ModelSource | None,
        prompts: PromptFormat,
    ) -> None:
        self._tokens = Tokens(model, prompts) if model else None
        self._rules = Rules(tools, settings, grader, self._tokens.marks if self._tokens else ())
        self._runner = Runner(tools, settings, patience.of_tools())

    def play(
        self, sampler: Sampler, requests: Sequence[Request], decoding: Decoding, progress: Progress
    ) -> list[list[Completion]]:
        def play_once(some: list[tuple[Request, int]], is_first_try: bool) -> list[Completion | None]:
            assert self._tokens
            episodes = [self._episode(request.problem, is_first_try) for request, _ in some]
            with closing(turns := SampledEpisodes(self._tokens, episodes, some, decoding.max_tokens)):
                sampler.take_turns(turns, decoding, lambda _, tokens: progress(turns.finished, tokens))
            return turns.completions

        wanted = [(request, sample) for request in requests for sample in range(request.count)]
        played = iter(self._runner.until_played(wanted, play_once))
        return [list(islice(played, request.count)) for request in requests]

    def play_by(self, problem: Problem, converse: Callable[[Episode], AnyPlayed]) -> AnyPlayed:
        """One episode, whose turns `converse` gets from a server. Any thread may call it."""

        def play_once(_: list[Problem], is_first_try: bool) -> list[AnyPlayed | None]:
            episode = self._episode(problem, is_first_try)
            try:
                return [converse(episode)]
            except Void:
                return [None]
            finally:
                episode.session.close()

        return self._runner.until_played([problem], play_once)[0]

    def close(self) -> None:
        self._runner.close()

    def _episode(self, problem: Problem | None, is_first_try: bool) -> Episode:
        assert problem
        return Episode(self._rules, problem, self._runner.session(is_first_try))


def environment_for(
    tools: ToolSet,
    settings: EpisodeSettings,
    grader: Grader,
    patience: Patience,
    model: ModelSource | None,
    prompts: PromptFormat,
) -> Environment:
    scoring = [each for each in graders_within(grader) if isinstance(each, EnvironmentGrader)]
    if tools.has_rewards and not scoring:
        warn(f"{type(grader).__name__} does not use the environment's get_reward. The grader EnvironmentGrader does")
    for each in scoring:
        require(
            tools.factories and (each.function or tools.has_rewards),
            "EnvironmentGrader needs an environment_factory, and either its get_reward or a function",
        )
        require(
            each.threshold is not None or not (each.function and tools.has_rewards),
            "EnvironmentGrader adds the function's score to get_reward, so give the threshold of a correct episode",
        )
    return WithTools(tools, settings, grader, patience, model, prompts) if tools else OneTurn()
