"""Endpoints that mislead, from the request to the verdict. `pytest -s` prints the rates that the manual quotes."""

import json
import random
import re
from dataclasses import dataclass, field

import numpy as np
import pytest

import toys
from crt_lightning import CRTError, evaluate, report, select
from crt_lightning.base.http import JsonClient, RequestFailed
from crt_lightning.grading import Grader, Verdict

SHIP = "ship this"
TOKENS = 200
FAULTS = (
    "abort",
    "error",
    "500",
    "content_filter",
    "fallback",
    "no_usage",
    "zero_usage",
    "low_usage",
    "hidden_thought",
)


@dataclass
class Endpoint:
    """`wrong` and `long` are sets of questions. `faults` last, and those in `passing` happen once."""

    tokens: int = TOKENS
    wrong: set = field(default_factory=set)
    long: set = field(default_factory=set)
    silent: set = field(default_factory=set)
    faults: dict = field(default_factory=dict)
    passing: dict = field(default_factory=dict)
    counted_share: float = 1.0
    asked: list = field(default_factory=list)

    def __call__(self, body):
        said = [turn["content"] for turn in body["messages"] if turn["role"] == "user"]
        number, cap = int(re.search(r"\d+", said[-1])[0]), body.get("max_tokens") or body.get("max_completion_tokens")
        self.asked.append(number)
        fault = self.passing.pop(number, None) or self.faults.get(number)
        needed = self.tokens * (30 if number in self.long else 1) + number % 7
        tokens, finish = min(needed, cap or needed), "length" if needed > (cap or needed) else "stop"
        answer = "" if number in self.silent else f"\\boxed{{{number + (number in self.wrong)}}}"
        message = {"reasoning": "word " * tokens, "content": answer if finish == "stop" else None}
        usage = {"prompt_tokens": sum(len(each.split()) for each in said), "completion_tokens": tokens}
        usage["completion_tokens"] = round(tokens * self.counted_share)
        if fault == "500":
            raise RequestFailed("it answered 500", 500)
        if fault in ("abort", "error", "content_filter"):
            finish, message, usage = fault, {"content": None, "reasoning": "word"}, usage | {"completion_tokens": 1}
        elif fault == "fallback":
            message, usage = {"content": f"\\boxed{{{number}}}"}, usage | {"completion_tokens": 5}
        elif fault == "hidden_thought":
            usage |= {"completion_tokens": 3, "completion_tokens_details": {"reasoning_tokens": tokens}}
            del message["reasoning"]
        elif fault:
            usage = {
                "no_usage": None,
                "zero_usage": dict.fromkeys(usage, 0),
                "low_usage": usage | {"completion_tokens": 9},
            }[fault]
        choice = {"message": message, "finish_reason": finish}
        return {"model": "other" if fault == "fallback" else "m", "choices": [choice], "usage": usage}, 0.1


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """It stands in for HTTP alone, which test_endpoint.py covers, so that hundreds of evaluations take seconds."""

    def measure(name, endpoint, questions=400, **flags):
        rows = (
            [{"question": f"Say {n}", "answer": n} for n in range(questions)]
            if isinstance(questions, int)
            else questions
        )
        monkeypatch.setattr(JsonClient, "timed_post", lambda self, path, body: endpoint(body))
        flags = {
            "samples": 1,
            "concurrency": 1,
            "retries": 1,
            "system_prompt": None,
            "user_prompt": "{question}",
        } | flags
        file = toys.write_rows(tmp_path / "q.jsonl", rows)
        return evaluate("m", tmp_path / name, url="http://127.0.0.1:9/v1", benchmarks=file, grader=Boxed(), **flags)

    return measure


class Boxed(Grader):
    def grade(self, attempts):
        found = (re.search(r"boxed\{(\d+)\}$", each.response) for each in attempts)
        return [
            Verdict("no_answer" if not box else "correct" if box[1] == each.gold else "wrong")
            for box, each in zip(found, attempts, strict=True)
        ]


def some(draw, share, count=400):
    """The first three answer the controls."""
    return {n for n in range(3, count) if draw.random() < share}


def misleading(draw):
    """A base, a candidate that is truly worse or dearer, and flags. The faults fall where they flatter it most."""
    kinds, flags = draw.sample(FAULTS, draw.randint(1, 3)), {}

    def faults(questions):
        return {n: draw.choice(kinds) for n in questions if draw.random() < 0.9}

    base, new = Endpoint(faults=faults(some(draw, 0.002))), Endpoint(TOKENS // 2)
    if draw.random() < 0.5:
        new.wrong = some(draw, draw.uniform(0.0205, 0.04))
        if draw.random() < 0.3:
            base.long, flags = (
                new.wrong,
                draw.choice([{"max_tokens": 500}, {"extra_body": {"max_completion_tokens": 500}}]),
            )
        else:
            base.faults |= faults(new.wrong)
        new.faults = {n: "fallback" for n in new.wrong if "fallback" in kinds}
    elif draw.random() < 0.3:
        new.tokens, new.counted_share = round(1.1 * TOKENS), draw.uniform(0.3, 0.9)
    else:
        new.long = some(draw, 0.036)  # 100 * (1 + 29 * 0.036) tokens on the mean, against 200
        new.faults = faults(new.long)
    return base, new, flags


@pytest.mark.slow
def test_a_worse_or_dearer_endpoint_ships_no_more_often_than_the_error_rate(measure):
    draw, decisions = random.Random(27), []
    for trial in range(100):
        base, new, flags = misleading(draw)
        decisions.append(select([measure(f"a{trial}", base, **flags), measure(f"b{trial}", new, **flags)]).decision)
    print({each: decisions.count(each) for each in set(decisions)})
    assert decisions.count(SHIP) <= 5


def test_a_better_endpoint_ships_despite_passing_faults(measure):
    draw = random.Random(27)
    for trial in range(5):
        base, new = (
            Endpoint(tokens, passing={n: draw.choice(FAULTS) for n in some(draw, 0.01)}) for tokens in (TOKENS, 100)
        )
        choice = select([measure(f"a{trial}", base, 1000), measure(f"b{trial}", new, 1000)])
        assert choice.decision == SHIP, choice.explanation


@pytest.mark.parametrize("fault", ["abort", "error", "500", "fallback"])
def test_a_reply_that_stays_missing_is_read_at_its_worst_and_asked_for_again(measure, fault):
    lost = set(range(9, 400, 10))
    results = [measure("base", Endpoint(faults=dict.fromkeys(lost, fault))), measure("new", Endpoint(100, wrong=lost))]
    choice = select(results)
    assert choice.decision == "cannot tell yet" and "failed on 10.0% of the base's" in choice.explanation
    assert choice.candidates[0].accuracy_change == 0 and choice.candidates[0].worst_change < -0.1
    assert results[0].scores[0].length > TOKENS and choice.more_questions is None
    assert measure("base", mended := Endpoint()).scores[0].accuracy == 1 and set(mended.asked) == lost
    assert select(results).decision == "do not ship"


def test_a_server_that_changes_its_model_for_good_stops_the_evaluation_even_across_a_rerun(measure):
    swapped = Endpoint()

    def swapping(body):
        swapped.faults = dict.fromkeys(range(400), "fallback") if len(swapped.asked) > 100 else {}
        return swapped(body)

    for _ in range(2):
        with pytest.raises(CRTError, match="a reply from other, where the others were from m"):
            measure("out", swapping)
    assert measure("out", Endpoint()).scores[0].length > TOKENS


@pytest.mark.parametrize("fault", ["no_usage", "zero_usage", "low_usage"])
def test_a_count_that_is_not_credible_is_no_saving(measure, fault):
    choice = select([measure("base", Endpoint()), measure("new", Endpoint(faults=dict.fromkeys(range(3, 400), fault)))])
    assert choice.decision != SHIP and choice.candidates[0].length >= TOKENS


def test_a_server_that_counts_less_of_the_same_text_shows_no_saving(measure):
    choice = select([measure("base", Endpoint()), measure("new", Endpoint(counted_share=0.7))])
    assert choice.decision == "cannot tell yet" and "1.43 times the tokens" in choice.explanation


def test_a_cap_that_flatters_the_candidate_is_named_with_one_that_settles_it(measure):
    hard = set(range(9, 400, 10))

    def results(cap):
        models = Endpoint(long=hard), Endpoint(100, wrong=hard)
        return [measure(f"{place}-{cap}", each, max_tokens=cap) for place, each in enumerate(models)]

    choice = select(low := results(300))
    assert choice.decision == "cannot tell yet" and "A cap of 300 tokens cut off 10.0%" in choice.explanation
    assert select(low, production_cap=300).decision == SHIP
    assert select(results(4000)).decision == "cannot tell yet"
    advised = re.search(r"--max_tokens (\d+)", select(results(4000)).explanation)[1]
    assert select(results(int(advised))).decision == "do not ship"


@pytest.mark.parametrize(
    "fields", [{"max_completion_tokens": 900}, {"n_predict": 900}, {"repeat_penalty": 1.3}, {"stop": ["."]}]
)
def test_what_was_sent_is_compared_under_any_name(measure, fields):
    base = measure("base", Endpoint(), 9, extra_body=fields)
    with pytest.raises(CRTError, match="different settings"):
        select([base, measure("new", Endpoint(100), 9)])
    if 900 in fields.values():
        assert select([base, measure("capped", Endpoint(100), 9, max_tokens=900)]).decision == "cannot tell yet"


def test_giving_up_blocks_even_where_the_base_was_wrong(measure):
    hard = set(range(9, 400, 10))
    base = measure("base", Endpoint(wrong=hard), max_tokens=900)
    for name, words in (("silent", "are empty, refused or give no answer"), ("long", "are cut off")):
        choice = select([base, measure(name, Endpoint(50, **{name: hard}), max_tokens=900)])
        assert (
            choice.decision == "do not ship" and f"10.0% of its responses {words}, against 0.0%" in choice.explanation
        )


@pytest.mark.parametrize("counts_the_instruction", [True, False])
def test_an_instruction_that_costs_more_than_it_saves_is_not_shipped(measure, tmp_path, counts_the_instruction):
    def endpoint(body):
        completion, seconds = Endpoint(TOKENS - 6 * ("please" in body["messages"][-1]["content"]))(body)
        completion["usage"] |= {} if counts_the_instruction else {"prompt_tokens": 2}
        completion["choices"][0]["message"].pop("reasoning")
        return completion, seconds

    results = measure("out", endpoint, free_baselines=True, concise_prompt="Be brief please " * 10)
    choice = select(results)
    assert choice.candidates[0].status == "no cheaper" and "costs 0.25 of an output token" in choice.explanation
    assert report(results, tmp_path / "r.html", price_in=0, price_out=2).decision == SHIP


def conversations(draw, count):
    """The rows of a log, and each row's conversation. All begin with the same few-shot turn."""
    rows, owners = [], []
    for conversation in range(count):
        chat = [{"role": "user", "content": "Say 1000000"}, {"role": "assistant", "content": "1000000"}]
        for _ in range(draw.randint(1, 20)):
            chat = [*chat, {"role": "user", "content": f"Say {len(rows)}"}]
            rows.append({"messages": chat, "answer": len(rows)})
            owners.append(conversation)
            chat = [*chat, {"role": "assistant", "content": "So."}]
    return rows, np.array(owners)


@pytest.mark.slow
def test_a_log_whose_errors_cluster_by_conversation(measure, tmp_path):
    """Each trial writes its verdicts into the stored rows, which spares it an evaluation."""
    draw = np.random.default_rng(27)
    rows, owners = conversations(random.Random(27), 100)
    results = [measure("base", Endpoint(20), rows), measure("new", Endpoint(10), rows)]
    stored = toys.read_rows(file := tmp_path / "new/q/responses.jsonl")
    sizes = np.bincount(owners)
    assert f"{len(rows):,} questions make 100 independent units" in select(results).notes[0]

    def ships(chances):
        is_lost = (draw.random(100) < chances)[owners]
        toys.write_rows(file, [row | {"correct": not lost} for row, lost in zip(stored, is_lost, strict=True)])
        return select(results, margin=0.1, slice_margin=0.99).decision == SHIP

    def times_shipped(name, chances):
        count = sum(ships(chances) for _ in range(100))
        print(f"A loss just over the margin, {name}, ships {count} times in 100")
        return count

    is_long = sizes >= 15
    assert ships(0) and times_shipped("on any conversations", 0.101) <= 5
    assert times_shipped("on long ones", 0.101 * is_long * len(rows) / sizes[is_long].sum()) <= 5
    questions = toys.read_rows(apart := tmp_path / "base/q/questions.jsonl")
    toys.write_rows(apart, [row | {"unit": place} for place, row in enumerate(questions)])
    assert times_shipped("if turns were independent", 0.101) > 15


def test_near_duplicates_are_one_question(measure):
    rows = [
        {
            "messages": [{"role": "system", "content": f"It is 10:{k:02}"}, {"role": "user", "content": wording}],
            "answer": n,
        }
        for n in range(8)
        for k in range(20)
        for wording in (f"Say {n}", f"Please say  {n}!")
    ]
    choice = select([measure("base", Endpoint(), rows), measure("new", Endpoint(100), rows)])
    assert choice.decision == "cannot tell yet" and "312 of 320 rows repeat" in choice.notes[0]


def test_slices_that_nobody_named_block_or_are_named(measure):
    rows = [
        {"question": f"Say {n}" + " now" * 80 * (n >= 2900), "answer": n, "tier": "abc"[n % 3]} for n in range(3000)
    ]
    base = measure("base", Endpoint(20), rows)
    blocked = select([base, measure("long", Endpoint(10, wrong=set(range(2970, 3000))), rows)])
    assert (
        blocked.decision == "do not ship" and "prompt_length 256 to 511 characters (100% to 70%" in blocked.explanation
    )
    named = select([base, measure("tier", Endpoint(10, wrong=set(range(3, 93, 3))), rows)])
    assert named.decision == SHIP and "clearly lost accuracy on tier a (100% to 97%" in named.explanation
    assert "AccuracyGuard.guard_by tier" in named.explanation


def test_results_hold_only_columns_that_make_slices_or_were_asked_for(measure, tmp_path):
    def row(n):
        private = {
            "apiKey": "ab"[n % 2],
            "tenant": f"sk-{n % 2}",
            "from": f"/home/{n % 2}",
            "by": f"{n % 2}@example.com",
        }
        return {"question": f"Say {n}", "answer": n, "tier": "ab"[n % 2], "note": f"n{n}", "org": "same", **private}

    def stored(**flags):
        measure("out", Endpoint(), [*map(row, range(8))], **flags)
        return set(json.loads((tmp_path / "out/q/questions.jsonl").read_text().splitlines()[0])["columns"])

    assert stored() == {"tier", "source", "prompt_length"}
    assert stored(columns=["note"]) == stored() == {"tier", "source", "prompt_length", "note"}
    with pytest.raises(CRTError, match="no short column 'nope'"):
        stored(columns=["nope"])
