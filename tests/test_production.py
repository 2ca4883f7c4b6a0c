"""The user says once how the model is called, and every command reads that."""

import json
import shutil

import pytest
import yaml
from transformers import GenerationConfig

import toys
from crt_lightning import CRTError, evaluate, export, select
from crt_lightning.cli import main
from crt_lightning.grading import ReferenceVote
from crt_lightning.run import production as stored
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.decoding import SamplingSettings, ServingSettings, settled

TEMPLATE = toys.TEMPLATE + "{{ ' so' * (pauses | default(0)) }}"
DECODING = {"temperature": 1.3, "top_p": 0.9, "top_k": 7, "repetition_penalty": 1.1}
IN_WORDS = "temperature 1.3, top-p 0.9, top-k 7 and repetition penalty 1.1"
VERIFIER = "def reward(response, gold):\n    return gold in response\n"


def rows(folder, file="responses.jsonl"):
    return toys.read_rows(next(folder.glob(f"*/{file}")))


def served(text="so 1"):
    """A server, and the requests that it has had."""
    requests = []

    def answer(request):
        if not request.body:
            return 200, {"data": [{"id": "shipped"}]}
        requests.append(request.body)
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}

    return toys.http_server(answer), requests


@pytest.fixture(scope="module")
def job(toy_config, tmp_path_factory):
    """A folder with an unusual config, its run, the run's results and report, and an export."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "checks.py").write_text(VERIFIER)
    config = yaml.safe_load(toy_config.read_text())
    config["model"] |= {
        "name": str(toys.save(folder / "model", words=toys.tokenizer(TEMPLATE))),
        "sampling": {},
        "serving": DECODING | {"max_tokens": 10},
        "grader": toys.entry("crt_lightning.grading.Verifier", function=f"{folder}/checks.py:reward", workers=1),
    }
    config["data"] |= {"system_prompt": "3 3", "user_prompt": "2 {question} 2", "chat_template_kwargs": {"pauses": 2}}
    config["trainer"] |= {
        "max_steps": 2,
        "default_root_dir": str(folder / "run"),
        "callbacks": [toys.entry("TokenPrice"), toys.entry("AccuracyGuard", epsilon=0.07)],
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(config))
    toys.write_rows(folder / "test.jsonl", [{"question": f"so {n} so", "answer": n} for n in "123"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.chdir(folder)
        for line in (
            "fit --config job.yaml",
            "evaluate run --benchmarks test.jsonl --samples 4 --out results",
            "report results --out report.html",
            "export run/exports/step-2 --report report.html --out shipped",
        ):
            assert main(line.split()) == 0
    return folder


@pytest.fixture
def as_its_owner(job, own_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(job / "cache"))


@pytest.mark.slow
def test_one_description_reaches_every_command_and_the_served_export(job, as_its_owner, command, tmp_path):
    checked = command("check", "--config", job / "job.yaml", f"--trainer.default_root_dir={tmp_path}/run")
    assert IN_WORDS in checked and "Raise model.serving.max_tokens" in checked
    assert json.loads((job / "run/summary.json").read_text())["promise"]["epsilon"] == 0.07

    for model in ("base", "step-2"):
        results = job / "results" / model
        settings = json.loads(next(results.glob("*/settings.json")).read_text())
        assert {name: settings[name] for name in DECODING} == DECODING
        assert rows(results, "questions.jsonl")[0]["prompt"] == "<s> 3 3 2 so 1 so 2 so so so"
        assert all(row["correct"] == (row["answer"] in row["response"]) for row in rows(results) if row["length"] < 10)
        assert max(row["length"] for row in rows(results)) == 10

    assert "The margin of 7 points is the most that the run promised" in (job / "report.md").read_text()
    assert IN_WORDS in (job / "shipped/README.md").read_text()

    server, requests = served("1 so 3")
    shutil.copytree(job / "shipped", tmp_path / "moved")
    with server as url:
        flags = f"--benchmarks={job}/test.jsonl", "--samples=1", "--concurrency=1", f"--out={tmp_path}/served"
        command("evaluate", tmp_path / "moved", "--url", f"{url}/v1", *flags)
    sent = requests[-1]
    assert sent["messages"] == [{"role": "system", "content": "3 3"}, {"role": "user", "content": "2 so 3 so 2"}]
    assert {name: sent[name] for name in DECODING} == DECODING
    assert (sent["max_tokens"], sent["chat_template_kwargs"]["pauses"]) == (10, 2)
    # The default grader would find no answer in these.
    assert [row["correct"] for row in rows(tmp_path / "served")] == [True, False, True]


@pytest.mark.slow
def test_a_strangers_export_has_the_prompts_and_nothing_of_the_verifier(job, tmp_path):
    assert "checks.py" not in (job / "shipped/production.json").read_text()
    asked = {"benchmarks": job / "test.jsonl", "samples": 1}
    with pytest.raises(CRTError, match=r"was made elsewhere.*Give --grader"):
        evaluate(job / "shipped", tmp_path / "refused", **asked)
    results = evaluate(job / "shipped", tmp_path / "results", grader=lambda response, gold: True, **asked).path
    assert rows(results, "questions.jsonl")[0]["prompt"] == "<s> 3 3 2 so 1 so 2 so so so"


@pytest.mark.slow
def test_a_flag_departs_from_production_and_the_command_says_so(job, as_its_owner, command, tmp_path):
    flags = f"--benchmarks={job}/test.jsonl", "--samples=1", f"--out={tmp_path}/out"
    said = command("evaluate", job / "shipped", "--temperature=0.5", "--system_prompt=null", *flags)
    assert f"differs from the run's {IN_WORDS}" in said
    assert rows(tmp_path / "out", "questions.jsonl")[0]["prompt"] == "<s> 2 so 1 so 2 so so so"


@pytest.mark.parametrize(
    ("sampling", "serving", "own", "trained_at", "served_at"),
    [
        ({}, {}, {}, (1.0, 1.0), (1.0, 1.0, 0)),
        ({}, {}, {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "do_sample": False}, (0.7, 1.0), (0.7, 0.8, 20)),
        ({}, {"top_k": 0}, {"temperature": 0.7, "top_k": 20}, (0.7, 1.0), (0.7, 1.0, 0)),
        ({"temperature": 0.9}, {}, {"temperature": 0.7, "top_k": -1}, (0.9, 1.0), (0.9, 1.0, 0)),
        ({"temperature": 0.9}, {"temperature": 0.2}, {}, (0.9, 1.0), (0.2, 1.0, 0)),
        ({}, {"temperature": 0}, {}, (0.6, 1.0), (0, 1.0, 0)),
        ({}, {"temperature": 0.2}, {}, (0.6, 1.0), (0.2, 1.0, 0)),
        ({}, {"top_p": 0.9}, {"top_p": 0.0}, (1.0, 1.0), (1.0, 0.9, 0)),
    ],
)
def test_what_is_left_unsaid_is_the_models_own(sampling, serving, own, trained_at, served_at):
    own = ServingSettings.of_generation_config(own)
    training, production = settled(SamplingSettings(**sampling), ServingSettings(**serving), own)
    assert (training.temperature, training.top_p) == trained_at
    assert (production.temperature, production.top_p, production.top_k) == served_at


@pytest.mark.slow
def test_a_run_is_guarded_at_the_models_own_decoding_and_keeps_it_on_a_resume(fit, command, run, tmp_path):
    model = toys.save(tmp_path / "model")
    GenerationConfig(do_sample=True, temperature=0.7, top_k=3, eos_token_id=toys.EOS).save_pretrained(model)
    steady = toys.callbacks(toys.entry("TokenPrice"), toys.entry("AccuracyGuard"))
    flags = f"--model.name={model}", "--model.sampling.temperature=null", steady
    assert "temperature 0.7, top-p 1 and top-k 3" in fit(*flags, "--trainer.max_steps=1")
    assert "served_reference/accuracy" in toys.metrics(run)[-1]

    GenerationConfig(do_sample=True, temperature=1.5, eos_token_id=toys.EOS).save_pretrained(model)
    assert "temperature 0.7, top-p 1 and top-k 3" in fit(*flags, "--trainer.max_steps=2", "--ckpt_path=last")
    said = command("evaluate", run, "--samples=1", "--max_tokens=4", f"--out={tmp_path}/results")
    assert "Evaluating at temperature 0.7, top-p 1 and top-k 3.\n" in said


def logged(question, **fields):
    return {"request": {"messages": [{"role": "user", "content": question}], **fields}}


def test_a_logged_requests_own_fields_win_for_that_row_in_a_local_model(tmp_path):
    model = toys.save(tmp_path / "model", words=toys.tokenizer(TEMPLATE))
    own = [logged("1 2"), logged("2 3", temperature=0), logged("3 1", max_tokens=2, chat_template_kwargs={"pauses": 3})]
    asked = {"benchmarks": toys.write_rows(tmp_path / "log.jsonl", own), "grader": ReferenceVote(votes=1)}
    results = evaluate(model, tmp_path / "out", samples=12, max_tokens=8, chat_template_kwargs={"pauses": 1}, **asked)

    prompts = [row["prompt"] for row in rows(results.path, "questions.jsonl")]
    assert prompts == ["<s> 1 2 so so", "<s> 2 3 so so", "<s> 3 1 so so so so"]
    usual, greedy, capped = ([row for row in rows(results.path) if row["question"] == place] for place in range(3))
    assert len({row["response"] for row in usual}) > len({row["response"] for row in greedy}) == 1
    assert max(row["length"] for row in usual) > max(row["length"] for row in capped) == 2


def test_a_logged_requests_own_fields_are_sent_to_a_server(tmp_path):
    fields = {"temperature": 0, "max_tokens": 64, "response_format": {"type": "json_object"}, "stop": ["so"]}
    log = toys.write_rows(tmp_path / "log.jsonl", [logged("usual"), logged("own", **fields)])
    server, requests = served("\\boxed{1}")
    with server as url:
        asked = {"url": f"{url}/v1", "benchmarks": log, "grader": ReferenceVote(votes=1), "samples": 1}
        evaluate("shipped", tmp_path / "out", temperature=0.9, max_tokens=100, concurrency=1, **asked)
    last = {each["messages"][-1]["content"]: each for each in requests}
    assert {name: last["own"].get(name) for name in fields} == fields
    assert [last["usual"].get(name) for name in fields] == [0.9, 100, None, None]


def test_a_models_own_cap_is_not_productions_and_an_unusable_value_is_named():
    own = ServingSettings.of_generation_config({"max_new_tokens": 5})
    training, production = settled(SamplingSettings(max_tokens=12), ServingSettings(), own)
    assert (training.max_tokens, production.max_tokens) == (12, None)
    with pytest.raises(CRTError, match=r"Give model\.serving\.top_p"):
        settled(SamplingSettings(), ServingSettings(), ServingSettings.of_generation_config({"top_p": 0.0}))


@pytest.mark.slow
def test_a_run_without_exports_or_of_an_earlier_release_still_has_its_promise(job, as_its_owner, tmp_path):
    run = RunFolder(
        shutil.copytree(job / "run", tmp_path / "run", ignore=shutil.ignore_patterns("exports", "summary*"))
    )
    assert stored.of_run(run).max_loss == 0.07
    for file in run.path.rglob("production.json"):
        file.unlink()
        file.with_name("generation_config.json").write_text('{"top_k": 20}')
    assert (stored.of_run(run).max_loss, stored.of_run(run).own_decoding.top_k) == (0.07, 20)


@pytest.mark.slow
def test_exporting_a_strangers_checkpoint_from_ones_own_run_does_not_trust_its_grader(job, fit, run, tmp_path):
    fit("--trainer.max_steps=1")
    export(shutil.copytree(job / "run/checkpoints/step-2", run / "received/step-2"), tmp_path / "model")
    with pytest.raises(CRTError, match="was made elsewhere"):
        evaluate(tmp_path / "model", tmp_path / "out", benchmarks=job / "test.jsonl", trust_run=True)


@pytest.mark.slow
def test_borrowing_a_description_makes_no_export_the_original_and_leaves_out_trained_questions(
    job, as_its_owner, toy_config, tmp_path
):
    asked = {"production": job / "run", "samples": 1, "benchmarks": toy_config.with_name("train.jsonl")}
    with pytest.raises(CRTError, match="name its results as --original"):
        evaluate(job / "shipped", tmp_path / "voted", grader=ReferenceVote(votes=1), **asked)
    with served()[0] as url:
        evaluate("its-name", tmp_path / "served", url=f"{url}/v1", **asked)
    assert all(row["was_trained_on"] for row in rows(tmp_path / "served", "questions.jsonl"))


def test_results_say_that_rows_set_their_decoding_and_what_only_a_server_followed(command, tmp_path):
    model, own = toys.save(tmp_path / "model"), {"temperature": 1.5, "stop": ["so"]}
    unusable = {"chat_template_kwargs": {"continue_final_message": True}}
    log = [logged(f"so {n}", **own, **unusable) | {"answer": n} for n in "123"]
    flags = f"--benchmarks={toys.write_rows(tmp_path / 'log.jsonl', log)}", "--temperature=0", "--max_tokens=4"
    said = command("evaluate", model, f"--out={tmp_path}/local", *flags)
    assert "at greedy decoding, except where a logged request sets its own." in said
    assert len(rows(tmp_path / "local")) == 3 * 16
    with served()[0] as url:
        command("evaluate", model, f"--url={url}/v1", f"--out={tmp_path}/served", "--samples=1", *flags)
    with pytest.raises(CRTError, match=r'server_followed: null against \["stop"\]'):
        select([tmp_path / "local", tmp_path / "served"])


def test_a_rows_reasoning_effort_beats_productions_switch_on_a_server_as_it_does_here(tmp_path):
    log = [logged("usual") | {"answer": "1"}, logged("own", reasoning_effort="low") | {"answer": "1"}]
    server, requests = served()
    with server as url:
        asked = {"url": f"{url}/v1", "benchmarks": toys.write_rows(tmp_path / "log.jsonl", log), "samples": 1}
        evaluate("shipped", tmp_path / "out", chat_template_kwargs={"enable_thinking": False}, **asked)
    thinks = {each["messages"][-1]["content"]: each["chat_template_kwargs"]["enable_thinking"] for each in requests}
    assert thinks == {"usual": False, "own": True}
