"""A model that says what its question tells it to, so that a test can choose every turn."""

import json
from contextlib import closing

import templates
import torch

import toys
from crt_lightning.collect.responder import Responder, request_for
from crt_lightning.core.condition import Condition
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.data.readers.table import Row
from crt_lightning.data.screening import Screening
from crt_lightning.episodes.environment import environment_for
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.grading import ExactGrader
from crt_lightning.grading.outages import Patience
from crt_lightning.sampling import Completion, Decoding, ModelSource, TorchSampler
from crt_lightning.settings.episodes import EpisodeSettings

TOOLBOX = str(toys.TESTS / "toolbox.py")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def save(folder):
    words = templates.tokenizer(templates.WITH_TOOLS)
    words.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    return toys.save(folder, toys.model(vocab_size=len(words), max_position_embeddings=8192), words)


class Scripted(TorchSampler):
    """`scripts` has the turns for each question, which is a number."""

    def __init__(self, tokenizer=None, scripts=()):
        super().__init__()
        self.tokenizer, self.scripts, self.prompts = tokenizer, scripts, []
        self._rope_threshold, self._rolls = None, False

    def sample(self, requests, decoding, progress):
        return [[self._turn(request.prompt_ids, decoding.max_tokens)] for request in requests]

    def _turn(self, ids, cap):
        self.prompts.append(prompt := self.tokenizer.decode(ids))
        _, *turns = prompt.split("<|im_start|>assistant\n")
        script = self.scripts[int(prompt.partition("user\nq")[2].partition("?")[0])]
        rest = self.tokenizer.encode(f"{script[len(turns) - 1]}<|im_end|>".removeprefix(turns[-1]))
        return Completion(torch.tensor(rest[:cap]), -torch.ones(len(rest[:cap])), len(rest) > cap)


class Stage:
    """Plays scripts with real tools, in real workers."""

    def __init__(self, folder, tools=(), factory=None, grader=None, patience=5, **limits):
        self.source, self.grader = ModelSource(str(folder)), grader or ExactGrader()
        tools = ToolSet.of([f"{TOOLBOX}:{name}" for name in tools], factory)
        self.prompts = PromptFormat(None, "{question}", {}, offered=tools.offered)
        limits = EpisodeSettings(**{"workers": 1} | limits)
        self.environment = environment_for(tools, limits, self.grader, Patience(patience), self.source, self.prompts)

    def play(self, *scripts, cap=6000, columns=None, condition=None):
        """One response to each. The gold answer is always "done"."""
        rows = [Row("test", "", f"q{place}?", "done", (columns or {}).get(place, {})) for place in range(len(scripts))]
        problems = list(Screening(self.prompts, self.source.tokenizer, self.grader, 1000).problems(rows))
        problems = self.prompts.under(condition or Condition(), problems, self.source.tokenizer)
        self.sampler, decoding = Scripted(self.source.tokenizer, scripts), Decoding(cap)
        responder = Responder(self.sampler, self.source.tokenizer, self.grader, environment=self.environment)
        groups, _ = responder.draw([request_for(each, 1, 0, decoding) for each in problems], decoding, "")
        self.rollouts = responder.graded(problems, groups)
        return [response for (response,) in self.rollouts.responses]

    def close(self):
        self.environment.close()


def stage(*args, **kwargs):
    return closing(Stage(*args, **kwargs))
