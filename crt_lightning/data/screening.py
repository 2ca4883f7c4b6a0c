"""Makes problems of the rows that training can use, accounts for the rest, and holds out a share of them."""

import heapq
import math
import pickle
import random
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from tempfile import TemporaryFile

import numpy as np
from transformers import PreTrainedTokenizerBase

from crt_lightning.base.console import say, status
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.seeds import digest
from crt_lightning.core.problem import Problem
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.data.readers.own_fields import only_for_servers, template_arguments
from crt_lightning.data.readers.skipped import Tally, are_many
from crt_lightning.data.readers.table import Row
from crt_lightning.data.readers.text import Messages
from crt_lightning.data.units import Outline, Units
from crt_lightning.grading import GoldStatus, Grader
from crt_lightning.grading.by_source import gold_statuses
from crt_lightning.grading.comparing import LOGGED_REPLY
from crt_lightning.models.tool_calls import uses_tools

_CHUNK_ROWS = 1024
_SOURCES_SHOWN = 12


class Screening:
    """Counts as it goes: read `report` once `problems` is exhausted. `outlines` has each problem's."""

    def __init__(
        self,
        prompts: PromptFormat,
        tokenizer: PreTrainedTokenizerBase | None,
        grader: Grader,
        max_prompt_tokens: int,
        limit_name: str = "data.max_prompt_tokens",
    ) -> None:
        self._prompts, self._tokenizer, self._grader = prompts, tokenizer, grader
        self._max_prompt_tokens, self._limit_name = max_prompt_tokens, limit_name
        self._tally, self._refusal = Tally(), ""
        self.kept: Counter[str] = Counter()
        self.outlines: list[Outline] = []
        self._own_fields: Counter[str] = Counter()
        self.longest_prompt = 0
        self.chats = 0  # problems that bring their own messages

    def problems(self, rows: Iterable[Row]) -> Iterator[Problem]:
        remaining, refused, taken = iter(rows), 0, 0
        conventions = self._prompts.conventions(self._tokenizer) if self._tokenizer else None
        while chunk := [self._with_tools(row) for row in islice(remaining, _CHUNK_ROWS)]:
            status(f"reading {chunk[-1].where}")
            chats = self._prompts.chats(chunk, self._tokenizer)
            prompts = self._rendered(chunk, chats)
            rewrites_tool_turns = self._prompts.tool_form(chats, self._tokenizer).rewrites_turns
            golds = gold_statuses(self._grader, [(row.source, row.gold) for row in chunk])
            for row, messages, (prompt, prompt_ids), gold in zip(chunk, chats, prompts, golds, strict=True):
                if row.is_adaptable:
                    refused, taken = refused + (not prompt), taken + bool(prompt)
                if not row.question:
                    self._tally.note(f"skipped, with {row.flaw or 'no question'}", row)
                elif not prompt:
                    self._tally.note("skipped, with messages that the model's chat template refuses", row)
                elif gold is GoldStatus.UNUSABLE and not row.is_kept:
                    cause = f" (it has {row.flaw})" if row.flaw else ""
                    self._tally.note(f"skipped, with no usable gold answer{cause}", row)
                elif len(prompt_ids) > self._max_prompt_tokens:
                    self._tally.note(f"skipped, with a prompt over {self._limit_name} ({self._max_prompt_tokens})", row)
                else:
                    if gold is GoldStatus.TEXT:
                        self._tally.note("kept, with a gold answer that is compared as text, not as maths", row)
                    if row.tools and self._tokenizer and "tools" not in self._prompts.template(self._tokenizer):
                        self._tally.note("kept, with tools that the model's chat template never shows it", row)
                    if rewrites_tool_turns and uses_tools(messages):
                        self._tally.note(
                            "kept, with tool turns written as text, since the chat template drops them", row
                        )
                    if row.columns.get(LOGGED_REPLY) == "":
                        self._tally.note("kept, with no logged reply to use, so that the original is asked", row)
                    if self._tokenizer and (lost := only_for_servers(row.request)):
                        self._tally.note(f"kept without its {', '.join(lost)}, which only a server can follow", row)
                    if row.remark:
                        self._tally.note(f"kept, {row.remark}", row)
                    self.kept[row.source] += 1
                    self.chats += bool(row.messages)
                    self._own_fields.update(row.request.keys())
                    self.outlines.append(Outline.of(row))
                    self.longest_prompt = max(self.longest_prompt, len(prompt_ids))
                    texts = digest(row.asked, row.gold), row.source, row.question, row.gold, prompt
                    yield Problem(
                        *texts,
                        prompt_ids,
                        row.columns,
                        messages,
                        tools=row.tools,
                        reasoning_tags=conventions.reasoning_tags if conventions else None,
                        request=row.request,
                        response_template=conventions.response_template if conventions and row.tools else None,
                    )
        require(
            not are_many(refused, taken),
            f"{self._refusal}\nIt refuses {refused:,} of {refused + taken:,} logged chats, so the rest would not stand "
            "for the whole. Take those rows out if that is intended, or give another chat_template",
        )

    def _with_tools(self, row: Row) -> Row:
        """The tools that will be run take the place of any that the row lists."""
        offered = self._prompts.offered
        return replace(row, tools=offered(row.columns)) if offered and row.question else row

    def _rendered(self, rows: list[Row], chats: list[Messages]) -> list[tuple[str, list[int]]]:
        """A log may hold a few chats that this model's template refuses. Their prompts come back empty."""
        arguments = [template_arguments(row.request) for row in rows]
        try:
            return self._prompts.render(chats, self._tokenizer, [row.tools for row in rows], arguments)
        except CRTError as error:
            if not any(row.is_logged for row in rows):
                raise
            if len(rows) == 1:
                assert self._tokenizer
                self._prompts.template(self._tokenizer)  # a model that has none is no row's fault
                cause = f"{rows[0].where}: the model's chat template refuses the messages: {error.__cause__}"
                self._refusal = self._refusal or cause
                return [("", [])]
            return [
                self._rendered([row], [chat])[0] if row.question else ("", [])
                for row, chat in zip(rows, chats, strict=True)
            ]

    def report(self) -> str:
        """The count by source, then an indented line for each kind of row that deserves a look."""
        sources = ", ".join(f"{name} {count:,}" for name, count in islice(self.kept.items(), _SOURCES_SHOWN))
        sources += ", ..." if len(self.kept) > _SOURCES_SHOWN else ""
        count = f"{self.kept.total():,} problems ({sources})" if sources else "no usable problems"
        own = ", ".join(f"{name} ({rows:,})" for name, rows in self._own_fields.items())
        return count + self._tally.lines() + f"\n  Rows set these for themselves: {own}" * bool(own)


def at_most(count: int | None, rows: Iterable[Row]) -> Iterable[Row]:
    """A random sample of the training rows, in their order, or all if `count` is no number. No seed has a say."""
    if not isinstance(count, int):
        return rows
    generator, seen = random.Random(0), 0

    def luck(numbered: tuple[int, Row]) -> float:
        nonlocal seen
        seen, row = numbered
        status(f"reading {row.where}")
        return generator.random()

    taken = dict(heapq.nsmallest(count, enumerate(rows, 1), key=luck))
    if seen > count:
        say(f"Taking {count:,} of the {seen:,} training rows, at random. data.max_rows sets that")
    return [taken[number] for number in sorted(taken)]


def question_hash(row: Row) -> int:
    """The same for rows that ask the same, whatever their answers."""
    return int(digest(row.asked), 16)


@contextmanager
def split_rows(
    rows: Iterable[Row], share: float, by_units: bool
) -> Iterator[tuple[Iterator[Row], Iterator[Row], list[int]]]:
    """The rows to train on and those held out, to be read one after the other, and the held-out questions' hashes.

    Going by the hash keeps a question's repeats on one side, whatever the order of the rows. `by_units` does so for a
    whole unit. The dividing hash is known only at the end, so the rows wait in a file, which is far quicker than
    reading their source twice more.
    """
    with TemporaryFile() as file:
        asked, outlines = array("Q"), []
        for row in rows:
            status(f"reading {row.where}")
            pickle.dump(row, file)
            asked.append(question_hash(row))
            outlines += [Outline.of(row)] if by_units else []
        hashes = np.array(asked, np.uint64)
        keys = _hashes_of_units(hashes, Units.of(outlines).units) if outlines else hashes
        distinct = np.unique(keys)
        is_held_out = np.isin(keys, distinct[: math.ceil(share * len(distinct))])

        def side(held_out: bool) -> Iterator[Row]:
            file.seek(0)
            for own in is_held_out:
                row = pickle.load(file)
                if own == held_out:
                    yield row

        yield side(held_out=False), side(held_out=True), np.unique(hashes[is_held_out]).tolist()


def _hashes_of_units(hashes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """A unit's lowest hash is hashed again, or the longest conversations would be the likeliest to be held out."""
    lowest, highest = hashes.copy(), hashes.copy()
    np.minimum.at(lowest, units, hashes)
    np.maximum.at(highest, units, hashes)
    ends = zip(lowest[units].tolist(), highest[units].tolist(), strict=True)
    return np.array([low if low == high else int(digest(low), 16) for low, high in ends], np.uint64)
