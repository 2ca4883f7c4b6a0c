"""The rules of an episode, whether its turns are sampled here or come from a server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from crt_lightning.base.errors import require
from crt_lightning.base.text import warn_on_any_rank
from crt_lightning.core.calls import Call
from crt_lightning.core.condition import LAST_RESULT
from crt_lightning.core.problem import Problem
from crt_lightning.core.transcript import Ending, ToolUse, Transcript, Turn
from crt_lightning.episodes import host
from crt_lightning.episodes.runner import Crashed, Session
from crt_lightning.episodes.toolset import ENVIRONMENT_COLUMN, ONLY, ToolSet
from crt_lightning.grading import EnvironmentGrader, Grader
from crt_lightning.grading.interface import attempt_at
from crt_lightning.settings.episodes import EpisodeSettings

# What chat formats are known to take for their own. A server's tokenizer is out of sight, so this is all that it gets.
_USUAL_MARKS = (
    r"<[|\uff5c][^<>\s]{1,60}>|<[^<>\s]{1,60}\|>|</?(?:s|think|tool_call|tool_response)>|<(?:start|end)_of_turn>"
    r"|\[/?(?:INST|THINK|SYSTEM_PROMPT|TOOL_[A-Z]+)\]"
)
_warn_once = cache(warn_on_any_rank)


@dataclass(frozen=True)
class Rules:
    """`marks` are the control tokens of the model's own chat format."""

    tools: ToolSet
    settings: EpisodeSettings
    grader: Grader
    marks: Sequence[str] = ()

    def defused(self, text: str) -> str:
        """With a space inside each control token, so that a tool's text cannot end a turn or begin one."""
        return self._marks.sub(lambda found: f"{found[0]} ", text)

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        """It matches the first character of each, so that marks which overlap are all found."""
        return re.compile(f"(?={'|'.join([_USUAL_MARKS, *map(re.escape, self.marks)])}).", re.DOTALL)


class Episode:
    """A method that reaches a tool or the environment may raise `Void`, and must be given to `session.submit`."""

    def __init__(self, rules: Rules, problem: Problem, session: Session) -> None:
        self._rules, self._problem, self.session = rules, problem, session
        self._factory = rules.tools.factories.get(rules.tools.environment_of(problem.columns))
        self._turns: list[Turn] = []
        self._opening = ""
        self.ending: Ending | None = None

    @property
    def has_environment(self) -> bool:
        return bool(self._factory)

    @property
    def is_scored(self) -> bool:
        return isinstance(self._grader, EnvironmentGrader)

    def begin(self) -> Problem:
        """The problem, with whatever the environment adds at the end of its last message."""
        problem = self._problem
        if not self._factory:
            return problem
        where = f"the environment's reset fails on the row that asks {problem.question!r:.80}"
        row = {"prompt": problem.messages} | problem.columns
        if ONLY not in self._rules.tools.factories:
            del row[ENVIRONMENT_COLUMN]
        try:
            outcome = self.session.take(host.Reset(self._factory, row))
        except Crashed:
            outcome = host.Outcome("it hangs, or ends its process", has_failed=True)
        require(not outcome.has_failed, f"{where}: {outcome.value}")
        self._opening, (*earlier, last) = self._rules.defused(outcome.value), problem.messages
        return replace(problem, messages=[*earlier, last | {"content": last["content"] + self._opening}])

    def note(self, turn: Turn, calls: Sequence[Call] | None, is_cut_off: bool) -> None:
        """Take the model's turn, whose `calls` are None if it is malformed. Unless that ends it, `run` comes next."""
        self._turns.append(turn)
        if is_cut_off:
            self.ending = Ending.CUT_OFF
        elif not calls:
            self.ending = Ending.MALFORMED if calls is None else Ending.ANSWERED
        elif len(self._turns) >= self._most_turns:
            self.ending = Ending.OUT_OF_TURNS

    def run(self, calls: Sequence[Call]) -> list[ToolUse]:
        uses: list[ToolUse] = []
        try:
            uses.extend(map(self._use, calls))
        except Crashed:
            self.ending = Ending.CRASHED
        if uses and len(self._turns) + 1 == self._problem.condition.max_turns:
            uses[-1] = replace(uses[-1], result=uses[-1].result + LAST_RESULT)
        self._turns[-1] = replace(self._turns[-1], uses=uses)
        return uses

    def cut_off(self) -> None:
        """The results leave no room for another turn."""
        self.ending = self.ending or Ending.CUT_OFF

    def transcript(self, token_ids: Sequence[int] = ()) -> Transcript:
        """Once it has an `ending`."""
        assert self.ending
        whole, grader = Transcript(self._turns, self.ending, self._opening), self._grader
        if not whole.is_finished or not isinstance(grader, EnvironmentGrader):
            return whole
        try:
            attempt = attempt_at(self._problem, whole.answer, token_ids, whole)
            outcome = self.session.take(host.Score(grader.function, attempt))
        except Crashed:
            return whole
        if outcome.has_failed:
            _warn_once(f"an episode has no reward: {outcome.value:.300}")
            return whole
        return replace(whole, reward=outcome.value)

    def _use(self, call: Call) -> ToolUse:
        """An error goes back to the model in TRL's form."""
        rules, names = self._rules, [each["function"]["name"] for each in self._problem.tools]
        outcome = host.Outcome(f"there is no tool {call.name:.80}", has_failed=True)
        if call.name in names:
            longest = rules.settings.max_result_length
            outcome = self.session.take(host.Use(call.name, call.arguments, tuple(rules.tools.functions), longest))
        text = str({"error": outcome.value}) if outcome.has_failed else outcome.value
        return ToolUse(call.name, call.arguments, rules.defused(text), outcome.has_failed, outcome.may_pass)

    @property
    def _most_turns(self) -> int:
        limit = self._rules.settings.max_turns
        return min(self._problem.condition.max_turns or limit, limit)

    @property
    def _grader(self) -> Grader:
        return self._rules.grader.for_source(self._problem.source)
