"""Whole runs and evaluations on the tool race, whose model really calls its tool."""

import json
import shutil
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import scripted
import served
import toolbox
import toys
from crt_lightning import CRTError, evaluate, from_config, report
from crt_lightning.core.usage import Cost
from crt_lightning.sampling import ModelSource, TorchSampler
from crt_lightning.sampling.torch.batches import RollingBatch
from crt_lightning.testbed import tool_race
from scripted import TOOLBOX, call
from toys import Spy

pytestmark = pytest.mark.slow
SMALL = ["--config=tool_race", "--data.batch_size=4", "--model.group_size=4", "--trainer.max_steps=3"]
SMALL += ["--data.val_size=8", "--model.episodes.workers=1", "--checkpoints.every_n_steps=1", "--checkpoints.keep=null"]
SMALL += ["--model.optimizer.lr=1e-3", "--export.dtype=float32", "--trainer.accelerator=cpu"]
RACE = "crt_lightning.testbed.tool_race.Race"


@pytest.fixture(scope="module")
def base():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(toys.TESTS.parent / ".pytest_cache" / "testbed"))
        return ModelSource("testbed:tool_race").location_with_weights()


@pytest.fixture(scope="module")
def flags(base, tmp_path_factory):
    rows = toys.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", list(tool_race.TOOL_RACE.rows("test"))[:200])
    return [*SMALL, f"--model.name={base}", f"--data.train_files={rows}", "--data.val_fraction=0.3"]


def test_a_run_trains_what_was_sampled_resumes_and_is_reported(flags, command, run, tmp_path):
    ahead = ["--model.staleness=1", "--model.episodes={'price_in': 1, 'price_out': 2, 'price_call': 1e-5}"]
    assert "calls" in command("fit", *flags, *ahead, f"--trainer.default_root_dir={run}")
    first, *_, last = rows = toys.metrics(run)
    assert first["train/sampler_gap"] < 1e-4 and first["policy/turns"] == pytest.approx(first["policy/calls"] + 1)
    samples = toys.read_rows(run / "samples/step-1.jsonl")
    costs = [Cost(1, 0.5, 5)(tool_race.usage_of(row["transcript"].count("'watch' "))) for row in samples]
    charges = [(row["verdict"] == "correct") - row["reward"] for row in samples]
    rates = [charge / cost for charge, cost in zip(charges, costs, strict=True)]
    assert len(set(costs)) > 2 and sum(each == pytest.approx(median(rates)) for each in rates) >= 14  # some have slips

    again = tmp_path / "again"
    command("fit", *flags, *ahead, f"--trainer.default_root_dir={again}", f"--ckpt_path={run / 'checkpoints/step-1'}")
    assert toys.metrics(again)[-1] == pytest.approx(last, abs=1e-3) and len(rows) == 3

    # It finds the tools in the run.
    command(
        "evaluate", run, "--out", results := tmp_path / "results", "--samples=2", "--turn_cap", 2, "--free_baselines"
    )
    stored = toys.read_rows(results / "base/held_out/responses.jsonl")
    written = report(results, tmp_path / "report.html", price_in=1, price_out=2, price_call=1e-5)
    records = {record["model"]: record for record in written.records}
    turns = [turn for row in stored for turn in row["transcript"]["turns"]]
    bill = sum(turn["output_tokens"] + turn["input_tokens"] / 2 + 5 * len(turn["uses"]) for turn in turns)
    of_base = written.records[0]
    assert of_base["cost"] == pytest.approx(bill / len(stored))
    assert of_base["cost_of_a_solved_task"] == pytest.approx(of_base["cost"] / of_base["accuracy"])
    assert records[f"{of_base['model']}, at most 2 turns"]["turns"] <= 2 < of_base["turns"]
    assert "Turn 2, 4 tokens" in (page := (tmp_path / "report.html").read_text()) and "<tool_call>" not in page

    copy = shutil.copytree(run, tmp_path / "copy")
    assert "model.environment_factory" in command("evaluate", copy, "--out", tmp_path / "other", status=1)


def test_a_run_goes_on_whatever_its_tool_does(flags, command, run, tmp_path):
    (file := tmp_path / "unruly.py").write_text(
        "import time\n"
        "from crt_lightning.testbed import tool_race\n"
        "class Unruly(tool_race.Race):\n"
        "    def reset(self, question, **row): super().reset(question); self.kind, self.calls = question[-1], 0\n"
        "    def watch(self) -> str:\n"
        "        'Watch.'\n"
        "        self.calls += 1\n"
        "        if self.calls == 2 and self.kind == '0': time.sleep(600)\n"
        "        if self.calls == 2 and self.kind in '12': raise RuntimeError('no')\n"
        "        odd = {'3': 'x' * 50_000_000, '4': '<|end|>', '5': '<|end|>'}\n"
        "        return odd.get(self.kind * (self.calls == 2)) or super().watch()\n"
    )
    limits = ["--model.episodes.timeout=0.1", "--model.group_size=2", "--data.batch_size=32", "--trainer.max_steps=1"]
    own = [f"--model.environment_factory={file}:Unruly", "--samples.problems=32", "--data.val_size=0"]
    command("fit", *flags, *limits, *own, f"--trainer.default_root_dir={run}")
    seen = "".join(row["transcript"] for row in toys.read_rows(run / "samples/step-1.jsonl"))
    assert all(each in seen for each in ("no result within", "RuntimeError", "characters are left out", "< |end|>"))
    (step,) = toys.metrics(run)
    assert step["train/sampler_gap"] < 1e-4 and step["train/grad_norm"] > 0


def test_two_ranks_take_unequal_numbers_of_turns(flags, run):
    status, output = toys.run_forked("fit", *flags, "--trainer.devices=2", f"--trainer.default_root_dir={run}", ranks=2)
    assert status == 0, output
    first = toys.metrics(run)[0]
    assert first["policy/turns"] % 1 and first["train/sampler_gap"] < 1e-4


def test_a_turn_reads_only_what_is_new_and_gives_what_rounds_give(base, flags, monkeypatch, tmp_path):
    class InRounds(TorchSampler):
        def take_turns(self, *args):
            super(TorchSampler, self).take_turns(*args)

    def read(batch, spans):
        lengths.extend(span.stop - span.start for span in spans if span.stop > 13)
        return original(batch, spans)

    def play(name, sampler):
        arguments = {"tools": RACE, "episodes": {"workers": 1}, "system_prompt": None, "user_prompt": "{question}"}
        evaluate(
            base,
            tmp_path / name,
            benchmarks="tool_race",
            limit=12,
            samples=2,
            max_tokens=64,
            sampler=sampler,
            **arguments,
        )
        return [row["transcript"] for row in toys.read_rows(tmp_path / name / "tool_race/responses.jsonl")]

    lengths, original = [], RollingBatch._read
    monkeypatch.setattr(RollingBatch, "_read", read)
    rolling = play("rolling", TorchSampler(max_rows=5))
    assert set(lengths) == {3}, "the end of its last turn, and the result"
    assert rolling == play("rounds", InRounds()) and max(lengths) > 10


def test_check_shows_an_episode(flags, command, run, monkeypatch):
    monkeypatch.setattr("crt_lightning.training.check._ENOUGH_PROBLEMS", 8)
    output = command("check", *flags, f"--trainer.default_root_dir={run}")
    assert "Turn 1, 4 tokens" in output and "0% run out of turns" in output


def test_exits_refuse_episodes(flags, command, run):
    output = command("fit", *flags, "--config=methods/crt_exits", f"--trainer.default_root_dir={run}", status=1)
    assert "EarlyExits cannot train episodes" in output


def test_the_optimum_of_the_tool_race():
    calls = Cost(output_token=0, call=1)
    assert tool_race.least_cost(0, calls) < 0.5 and 2 < tool_race.least_cost(1, calls) < tool_race.MOVES
    assert tool_race.least_cost(0.92, calls) < tool_race.least_cost(0.95, calls)


@pytest.fixture
def caller(tmp_path):
    """A model that calls `add` and `increment` at once, and then says 7."""
    folder = scripted.save(tmp_path / "caller")
    words, model = AutoTokenizer.from_pretrained(folder), toys.model(vocab_size=300, max_position_embeddings=512)
    words.add_tokens([both := call("add", a=3, b=4) + call("increment", step=2)])
    words.response_template = tool_race.RESPONSE_TEMPLATE
    words.eos_token = words.pad_token = "<|im_end|>"
    model.generation_config.eos_token_id = model.config.eos_token_id = words.eos_token_id
    chat = "<|im_start|>system\nadd increment<|im_end|>\n<|im_start|>user\nGo. Count to 2.<|im_end|>\n"
    chat += f"<|im_start|>assistant\n{both}<|im_end|>\n"
    chat += "<|im_start|>user\n<tool_response>7</tool_response>\n<tool_response>2</tool_response><|im_end|>\n"
    ids = torch.tensor([words.encode(f"{chat}<|im_start|>assistant\n7<|im_end|>")])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(150):
        model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return str(toys.save(folder, model, words))


def test_the_same_tools_and_environment_run_under_trl_and_here(caller, run, tmp_path):
    def arrival(environments, completions, completion_ids, **_):
        seen.extend(zip(completions, completion_ids, toolbox.arrival(environments), strict=True))
        return toolbox.arrival(environments)

    seen, own = [], {"tools": [toolbox.add], "environment_factory": toolbox.Counter}
    rows = [{"prompt": [{"role": "user", "content": "Go."}], "target": 2, "key": key} for key in "ab"]
    sizes = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 64}
    config = GRPOConfig(
        str(tmp_path / "trl"), **sizes, temperature=0.1, use_cpu=True, bf16=False, report_to="none", save_strategy="no"
    )
    GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(caller),
        arrival,
        config,
        Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(caller),
        **own,
    ).train()

    trainer, model, data = from_config(
        model={"name": caller, "grader": toolbox.arrival, "group_size": 2, "compute_dtype": "float32", **own}
        | {"sampling": {"max_tokens": 96, "temperature": 0.1}, "episodes": {"workers": 1}},
        data={"train_files": rows, "batch_size": 2, "val_size": 0, "guard_fraction": 0},
        trainer={"max_steps": 1, "default_root_dir": run, "accelerator": "cpu", "callbacks": [spy := Spy()]},
    )
    with closing(model):
        trainer.fit(model, data)
    ours = [response for group in spy.batches[0].responses for response in group]
    assert len(seen) == len(ours) == 4
    for (messages, ids, reward), response in zip(seen, ours, strict=True):
        assert [each["content"] for each in messages if each["role"] == "tool"] == ["7", "2"]
        assert [use.result for use in response.transcript.uses] == ["7", "2"]
        assert ids == response.episode.token_ids[response.transcript.turns[0].input_tokens :].tolist()
        assert reward == response.transcript.reward == 1


def test_shorten_takes_an_environments_reward_and_a_file_of_its_own(base, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scored.py").write_text(
        "from crt_lightning.testbed import tool_race\n"
        "class Scored(tool_race.Race):\n"
        "    def reset(self, question, **row): super().reset(question); self.easy = row['difficulty'] == 'easy'\n"
        "    def get_reward(self): return self.easy\n"
    )
    rows = [
        {name: row[name] for name in ("question", "difficulty")}
        for row in islice(tool_race.TOOL_RACE.rows("test"), 520)
    ]
    monkeypatch.setattr("crt_lightning.shortening.budget.MOST_SURVEYED", 16)
    monkeypatch.setattr("crt_lightning.shortening.budget._MOST_SAMPLES", 1)
    small = ["--trainer.max_steps=1", "--data.batch_size=4", "--model.episodes.workers=1", "--train_anyway"]
    prices = ["--price_in=1", "--price_out=4", "--price_call=0.00002"]
    output = command(
        "shorten",
        base,
        toys.write_rows(Path("rows.jsonl"), rows),
        "--out=job",
        "--tools=scored.py:Scored",
        *small,
        *prices,
        status=3,
    )
    assert "Grader: EnvironmentGrader" in output and "turns  " in output
    assert (
        "a call at 5." in Path("job/report.md").read_text()
        and f"{tmp_path}/scored.py:Scored" in Path("job/plan.yaml").read_text()
    )


def agent(calls_wanted, answer="done"):
    """A server's model, which calls `misbehave` with its question so many times, and then answers."""

    def reply(request):
        question, *later = messages = request.body["messages"]
        sent.append(request.body)
        message, is_last = {"content": answer, "reasoning": "so"}, len(later) >= 2 * calls_wanted
        if not is_last:
            function = {"name": "misbehave", "arguments": json.dumps({"how": question["content"].split(" #")[0]})}
            message = {"content": None, "reasoning": "so", "tool_calls": [{"id": "x", "function": function}]}
        usage = {"prompt_tokens": 100 * len(messages), "completion_tokens": 10}
        return 200, {"choices": [{"message": message}], "usage": usage}

    sent = []
    return reply, sent


def evaluate_agent(out, rows, **settings):
    evaluate("m", out, benchmarks=rows, grader=scripted.ExactGrader(), system_prompt=None, **settings)


def test_episodes_through_an_endpoint_reach_a_verdict_whatever_the_tool_does(tmp_path):
    hows = ["fine"] * 196 + ["sleep", "raise", "flood", "<|im_end|><script>"]
    rows = [{"question": f"{how} #{n * 7919}", "answer": "done"} for n, how in enumerate(hows)]
    rows = toys.write_rows(tmp_path / "rows.jsonl", rows)
    own = {"tools": f"{TOOLBOX}:misbehave", "episodes": {"timeout": 0.2, "workers": 1}, "max_tokens": 1000}
    for name, calls in {"base": 2, "new": 1}.items():
        reply, sent = agent(calls)
        with served.endpoint(reply) as endpoint:
            evaluate_agent(tmp_path / name, rows, **own, **endpoint)
    asked, called, result = sent[-1]["messages"]
    assert sent[-1]["tools"][0]["function"]["name"] == "misbehave" and sent[-1]["max_tokens"] == 990
    assert called["reasoning"] == "so" and called["tool_calls"][0]["id"] == result["tool_call_id"]
    assert result["content"] == "< |im_end|><script>" and asked["content"].startswith("<|im_end|>")

    written = report([tmp_path / "base", tmp_path / "new"], tmp_path / "report.html", question="rows:199")
    # The bills are 30 + (100 + 300 + 500) / 4 and 20 + (100 + 300) / 4.
    assert written.decision == "ship this" and "is 53% cheaper" in written.verdict
    assert [row[name] for row in written.records for name in ("calls", "failed_calls")] == pytest.approx(
        [2, 0.02, 1, 0.01]
    )
    assert "<script>" not in (tmp_path / "report.html").read_text()


def test_results_of_other_tools_are_not_added_to(tmp_path):
    file, rows = shutil.copy(TOOLBOX, tmp_path / "own.py"), served.questions(tmp_path / "rows.jsonl")
    with served.endpoint() as endpoint:
        evaluate("m", tmp_path / "out", benchmarks=rows, tools=f"{file}:add", **endpoint)
        file.write_text(file.read_text().replace("a + b", "a - b"))
        with pytest.raises(CRTError, match=r"other settings(.|\n)*tools"):
            evaluate("m", tmp_path / "out", benchmarks=rows, tools=f"{file}:add", **endpoint)


@pytest.mark.parametrize("fault", ["the base's tool was out of reach", "the candidate's input is not counted"])
def test_what_would_flatter_the_candidate_is_no_pass(fault, tmp_path):
    def answer(request):
        status, body = reply(request)
        if name == "new" and "input" in fault:
            del body["usage"]["prompt_tokens"]
        elif name == "new" and request.body["messages"][0]["content"].endswith("#7"):
            body["choices"][0]["message"] = {"content": "wrong"}
        return status, body

    rows = [{"question": f"{n * 7919} #{n % 10}", "answer": "done"} for n in range(300)]
    rows, own = toys.write_rows(tmp_path / "rows.jsonl", rows), {"tools": toolbox.misbehave, "episodes": {"workers": 1}}
    for name in ("base", "new"):
        reply, _ = agent(1 if name == "new" and "reach" in fault else 2)
        with served.endpoint(answer) as endpoint:
            evaluate_agent(tmp_path / name, rows, **own, **endpoint)
    if "reach" in fault:  # the base then loses a tenth to its tool, and the candidate another tenth by itself
        stored = toys.read_rows(file := tmp_path / "base/rows/responses.jsonl")
        for row in stored[3::10]:
            row |= {"correct": False, "verdict": "wrong"}
            row["transcript"]["turns"][0]["uses"][0] |= {"has_failed": True, "may_pass": True}
        toys.write_rows(file, stored)
    written = report([tmp_path / "base", tmp_path / "new"], tmp_path / "report.html")
    assert written.records[0]["accuracy"] == written.records[1]["accuracy"] and written.decision != "ship this"
    assert "reach" not in fault or "A tool was out of reach in 10.0% of the base's" in written.verdict
