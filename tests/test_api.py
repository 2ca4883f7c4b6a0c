"""The Python API, against the commands."""

import json
import os
import re
import shutil
import threading
import weakref
from contextlib import closing

import datasets
import lightning
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger

import crt_lightning
import toys
from crt_lightning import (
    CRTError,
    GRPOModule,
    ProblemDataModule,
    Trainer,
    evaluate,
    export,
    from_config,
    report,
    select,
)
from crt_lightning.base.arguments import config_entry
from crt_lightning.callbacks import (
    Checkpoints,
    Constraints,
    CorrectFirst,
    Export,
    RectificationController,
    StageSwitch,
    TokenPrice,
)
from crt_lightning.core.usage import Cost
from crt_lightning.grading import Attempt, BySource, MathGrader, Verdict, Verifier
from crt_lightning.module import OptimizerSettings, UpdateSettings
from crt_lightning.sampling import SamplingSettings
from crt_lightning.sampling.memory_budget import plan_memory
from crt_lightning.training.configured import parse

pytestmark = pytest.mark.slow


@pytest.fixture
def model(toy_config):
    """Builds the toy config's module."""

    def model(**changes):
        settings = {
            "group_size": 4,
            "compute_dtype": "float32",
            "sampling": SamplingSettings(max_tokens=12, temperature=0.8),
            "optimizer": OptimizerSettings(lr=1e-3),
            "update": UpdateSettings(token_budget=64),
            "grader": MathGrader("last_number", allow_unclosed_reasoning=True),
        }
        return GRPOModule(toy_config.with_name("model"), **settings | changes)

    return model


@pytest.fixture
def data(toy_config):
    def data(read=lambda path: [path]):
        train, val = (read(toy_config.with_name(name)) for name in ("train.jsonl", "val.jsonl"))
        return ProblemDataModule(
            train_files=train,
            val_files=val,
            batch_size=5,
            guard_fraction=0,
            system_prompt=None,
            user_prompt="{question}",
        )

    return data


@pytest.fixture
def trainer(run):
    def trainer(*callbacks, **changes):
        usual = [StageSwitch(window=2, at_latest=3), Checkpoints(every_n_steps=1, keep=None), Export(dtype="float32")]
        settings = {"accelerator": "cpu", "max_steps": 6, "default_root_dir": run, "callbacks": [*usual, *callbacks]}
        return Trainer(**settings | changes)

    return trainer


def config_of(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["trainer"]["callbacks"].sort(key=lambda entry: entry["class_path"])
    del config["trainer"]["default_root_dir"]
    return config


def files_of(run):
    return {str(path.relative_to(run)) for path in run.rglob("*") if not path.name.startswith("events")}


def test_python_leaves_the_run_that_the_command_does_even_after_a_check(trainer, model, data, run, unbroken):
    made = trainer(), model(), data()
    checked = made[0].check(*made[1:])
    assert checked.steps == 6 and checked.has_tried_saving and not run.exists()
    made[0].fit(made[1], datamodule=made[2])
    toys.assert_same_run(run, unbroken)
    assert config_of(run) == config_of(unbroken)
    assert files_of(run) == files_of(unbroken)


def test_a_config_gives_python_the_run_that_it_gives_the_command(toy_config, run, unbroken):
    trainer, model, data = from_config(toy_config, trainer={"default_root_dir": run})
    trainer.fit(model, data)
    toys.assert_same_run(run, unbroken)
    assert config_of(run) == config_of(unbroken)


def test_a_shipped_config_is_found_by_its_name_and_a_wrong_guess_is_explained(toy_config):
    trainer, model, _ = from_config(toy_config, "methods/crt_steady", model={"group_size": 3})
    assert model.settings.group_size == 3 and any(isinstance(each, TokenPrice) for each in trainer.callbacks)
    with pytest.raises(CRTError, match="from_config"):
        Trainer(config="methods/crt_steady")


def test_a_run_leaves_the_environment_as_it_was_even_if_it_fails(trainer, model, data, tmp_path):
    before = dict(os.environ)
    trainer(max_steps=1).fit(model(), data())
    assert os.environ == before
    with pytest.raises(CRTError, match="non-finite gradient"):
        trainer(callbacks=[toys.Brevity(), toys.PoisonGradient()], default_root_dir=tmp_path / "b").fit(model(), data())
    assert os.environ == before


def test_a_callback_gives_the_token_price_another_cost(trainer, model, data):
    class WithInput(lightning.Callback):
        def setup(self, trainer, pl_module, stage):
            price.cost.claim(self, Cost(input_token=0.25))

    price = TokenPrice(0.5)
    trainer(callbacks=[price, WithInput(), toys.Spy()], max_steps=1).fit(model(), data())
    (batch,) = toys.Spy.batches
    costs = batch.lengths + torch.tensor([[0.25 * len(each.prompt_ids)] for each in batch.problems])
    torch.testing.assert_close(batch.rewards.float(), batch.correct.float() - 0.5 * costs / costs.mean())


def test_the_last_model_and_its_optimiser_state_are_gone_before_memory_is_planned(trainer, model, data, monkeypatch):
    fitting, module, alive = trainer(max_steps=1), model(), []
    fitting.fit(module, datamodule=(problems := data()))
    moments = next(iter(fitting.optimizers[0].state.values()))["exp_avg"]
    held, moments = [weakref.ref(module.policy), weakref.ref(moments)], None

    def planning(*given, **named):
        alive.extend(each() is not None for each in held)
        return plan_memory(*given, **named)

    monkeypatch.setattr("crt_lightning.collect.models.plan_memory", planning)
    fitting.validate(module, datamodule=problems)
    assert alive == [False, False]


def test_python_and_the_command_resume_each_other(trainer, model, data, command, run, unbroken):
    trainer(max_steps=2).fit(model(), data())
    command("fit", "--config", run / "config.yaml", "--ckpt_path=last", "--trainer.max_steps=4")
    with pytest.raises(CRTError, match=r"model\.group_size: 4 -> 3"):
        trainer().fit(model(group_size=3), data(), ckpt_path="last")
    trainer().fit(model(), data(), ckpt_path="last")
    toys.assert_same_run(run, unbroken)


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_rows_in_memory_train_resume_and_evaluate(kind, trainer, model, data, command, run, unbroken, tmp_path):
    trainer(max_steps=5).fit(model(), data(lambda path: kind(toys.read_rows(path))))
    assert all(str(run / "from_python") in path for path in config_of(run)["data"]["train_files"])
    command("fit", "--config", run / "config.yaml", "--ckpt_path=last", "--trainer.max_steps=6")
    toys.assert_same_run(run, unbroken)
    assert [score.questions for score in evaluate(run, tmp_path / "out", samples=1, max_tokens=4).scores] == [10, 10]


def test_rows_in_memory_keep_their_numbers_and_are_located():
    rows = [{"question": "a", "answer": np.float32(0.1)}, {"question": "b", "answer": np.int64(4)}]
    data = toys.loaded(train_files=rows, batch_size=2)
    assert sorted(problem.gold for problem in data.train_dataloader().batch(0)) == ["0.1", "4"]
    with pytest.raises(CRTError, match=r"^train_files, line 1: .*question"):
        toys.loaded(train_files=[{"text": "a", "answer": 1}])
    with pytest.raises(CRTError, match="item 2 is a str"):
        ProblemDataModule(train_files=[rows[0], "b"])
    with pytest.raises(CRTError, match="give one split"):
        ProblemDataModule(train_files=datasets.DatasetDict(train=datasets.Dataset.from_list(rows[:1])))


def test_a_closure_grades_the_run_its_resume_and_its_evaluation(trainer, model, data, command, run, tmp_path):
    def verifier(word):
        return lambda response: word in response.split()

    trainer(max_steps=1).fit(model(grader=verifier("so")), data())
    trainer(max_steps=2).fit(model(grader=verifier("so")), data(), ckpt_path="last")
    command("evaluate", run, f"--out={tmp_path / 'out'}", "--samples=2", "--max_tokens=6")
    # The function itself is the same grader as its stored copy, so the results can be added to.
    evaluate(run, tmp_path / "out", samples=2, max_tokens=6, grader=verifier("so"))
    for path in (run / "samples/step-2.jsonl", tmp_path / "out/base/held_out/responses.jsonl"):
        pairs = {("so" in row["response"].split(), row["verdict"]) for row in toys.read_rows(path)}
        assert pairs == {(True, "correct"), (False, "wrong")}


def is_short(response):
    return len(response) < 3


def test_functions_are_named_where_they_can_be_imported_and_refused_where_they_cannot_be_sent(tmp_path):
    with closing(BySource({"*": is_short})) as grader:
        assert grader.graders["*"].function == f"{__file__}:is_short"
        assert grader.grade([Attempt("", "a"), Attempt("", "aaa")]) == [Verdict.CORRECT, Verdict.WRONG]
    lock = threading.Lock()
    with pytest.raises(CRTError, match="cannot be sent to the grading processes"):
        Verifier(lambda response: lock.locked())
    file, _, name = Verifier(lambda response: True).function.rpartition(":")
    old = shutil.copy(file, tmp_path / "old.pkl")
    old.write_bytes(re.sub(rb"Python 3\.\d+", b"Python 3.2", old.read_bytes(), count=1))
    with pytest.raises(CRTError, match=r"saved as .*Python 3\.2"):
        Verifier(f"{old}:{name}")


def test_early_stopping_keeps_the_method_and_loggers_get_the_settings(trainer, model, data, command, run, tmp_path):
    stopping = EarlyStopping("val/length", min_delta=100.0, patience=1)
    callbacks = [stopping, Constraints({"short": lambda response: -len(response)})]
    trainer(callbacks=callbacks, val_check_interval=1, logger=CSVLogger(tmp_path, name="csv")).fit(model(), data())
    assert [row["crt/stage"] for row in toys.metrics(run)] == [1, 1]
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-2"]
    logged = yaml.safe_load((tmp_path / "csv/version_0/hparams.yaml").read_text())
    assert logged["model"]["group_size"] == 4 and "logger" not in logged["trainer"]
    (recorded,) = (each for each in logged["trainer"]["callbacks"] if each["class_path"].endswith(".EarlyStopping"))
    assert recorded["init_args"].items() >= {"monitor": "val/length", "min_delta": 100.0, "patience": 1}.items()


def test_the_seed_is_the_trainers_or_lightnings_and_does_not_leak(trainer, model, data, tmp_path):
    def first_step(name, **changes):
        trainer(max_steps=1, default_root_dir=tmp_path / name, **changes).fit(model(), data())
        return config_of(tmp_path / name)["seed_everything"], toys.metrics(tmp_path / name)

    given, default = first_step("given", seed=7), first_step("default")
    lightning.seed_everything(7)
    assert first_step("global") == given
    assert (given[0], default[0]) == (7, 0) and given[1] != default[1]


def test_callbacks_that_hold_a_runs_state_are_not_used_for_another(trainer, model, data, tmp_path):
    method = [RectificationController()]
    trainer(callbacks=method, max_steps=1).fit(model(), data())
    with pytest.raises(CRTError, match="RectificationController would carry state over"):
        trainer(callbacks=method, default_root_dir=tmp_path / "other").fit(model(), data())


def test_the_wrong_trainer_and_wrong_arguments_are_explained(trainer, model, data):
    with pytest.raises(CRTError, match="from crt_lightning import Trainer"):
        lightning.Trainer(accelerator="cpu", logger=False).fit(model(), datamodule=data())
    with pytest.raises(CRTError, match=r"Here that is model\.compute_dtype"):
        Trainer(precision=16)
    with pytest.raises(CRTError, match="not an instance of a Callback"):
        Trainer(callbacks=[CorrectFirst])
    with pytest.raises(CRTError, match="must be bfloat16 or float32"):
        Export(dtype="bf16")
    with pytest.raises(CRTError, match="must be a Grader"):
        model(grader=MathGrader)


def test_the_manuals_callback_claims_a_slot_and_a_second_claimant_is_refused(trainer, model, data, run):
    exec(toys.blocks_of("docs/python.md", "python")[-1], manual := {})
    with pytest.raises(CRTError, match="BelowTheMean and CorrectFirst each replace the controller's length_reward"):
        trainer(manual["BelowTheMean"](), CorrectFirst()).fit(model(), data())
    trainer(manual["BelowTheMean"](), RectificationController(epsilon=1), max_steps=1).fit(model(), data())
    assert min(row["reward"] for row in toys.read_rows(run / "samples/step-1.jsonl")) == -0.5


def test_the_functions_return_what_the_commands_print(unbroken, command, tmp_path):
    evaluation = evaluate(unbroken, tmp_path / "python", samples=2, max_tokens=8)
    printed = command("evaluate", unbroken, f"--out={tmp_path / 'cli'}", "--samples=2", "--max_tokens=8")
    assert [(score.step, score.benchmark) for score in evaluation.scores] == [(None, "held_out"), (6, "held_out")]
    assert all(f"accuracy {score.accuracy:.1%}, length {score.length:.1f}" in printed for score in evaluation.scores)
    for name in ("settings.json", "responses.jsonl"):
        assert len({(tmp_path / side / "step-6/held_out" / name).read_text() for side in ("python", "cli")}) == 1
    written = report(evaluation, tmp_path / "page.html")
    assert [path.suffix for path in written.files if path.is_file()] == [".html", ".md", ".csv"]
    assert written.text in command("report", tmp_path / "cli", f"--out={tmp_path / 'other.html'}")
    assert written.verdict.split() == written.text.split()[: len(written.verdict.split())]
    choice = select(evaluation, margin=0)
    assert choice.chosen is None and choice.candidates[0].location == str(unbroken / "exports/step-6")
    exported = export(unbroken / "checkpoints/step-2", tmp_path / "model")
    assert exported.step == 2 and json.loads((exported.path / "config.json").read_text())["dtype"] == "bfloat16"


def test_trainers_made_at_once_name_different_folders():
    assert len({Trainer(accelerator="cpu").default_root_dir for _ in range(3)}) == 3


def test_numpy_numbers_reach_the_config():
    entry = config_entry(EarlyStopping("policy/length", patience=np.int64(7)))
    assert json.dumps(entry["init_args"]["patience"]) == "7"


def test_every_public_name_exists():
    assert all(hasattr(crt_lightning, name) for name in crt_lightning.__all__)


def test_a_script_on_two_ranks_trains_evaluates_and_exports_and_a_lone_read_of_the_reference_fails(
    toy_config, tmp_path
):
    (tmp_path / "script.py").write_text(f"""
import os
from lightning import Callback
from crt_lightning import GRPOModule, ProblemDataModule, Trainer, evaluate, export, report
from crt_lightning.callbacks.baselines import LengthOnly
from crt_lightning.sampling import SamplingSettings

class Peek(Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if trainer.is_global_zero:
            batch.reference

def fit(folder, *callbacks):
    model = GRPOModule("{toy_config.with_name("model")}", 2, sampling=SamplingSettings(6), grader=lambda response: "1" in response)
    data = ProblemDataModule(train_files=[{{"question": "so " * n}} for n in range(1, 9)], val_fraction=0.5, batch_size=2)
    trainer = Trainer(accelerator="cpu", devices=2, max_steps=1, default_root_dir=folder, callbacks=[*callbacks])
    if folder is None:
        trainer.check(model, data)
    trainer.fit(model, data)
    return trainer.default_root_dir

os.chdir("{tmp_path}")
port = os.environ.get("MASTER_PORT")
run = fit(None)
report(evaluate(run, "results", samples=2, max_tokens=6, accelerator="cpu"))
export(run, "model")
assert os.environ.get("MASTER_PORT") == port
fit("peeking", LengthOnly(), Peek())
""")  # noqa: E501
    status, output = toys.finish(toys.start_script(tmp_path / "script.py"))
    assert status == 1 and output.count("CRTError: only rank 0 of 2 read batch.reference") == 1, output
    assert output.count(" step 1 on held_out") == 1 and len(list((tmp_path / "runs").iterdir())) == 1
    assert len(toys.read_rows(tmp_path / "results/step-1/held_out/responses.jsonl")) == 8
    assert (tmp_path / "report.html").is_file() and (tmp_path / "model/model.safetensors").is_file()


class Lucky(lightning.Callback):
    def __init__(self):
        self.number = torch.rand(()).item()


def test_the_seed_reaches_a_plugin_that_draws_as_it_is_built(toy_config):
    def number(seed):
        flags = [f"--config={toy_config}", f"--seed_everything={seed}", f"--trainer.callbacks+={__name__}.Lucky"]
        return parse(flags)[0].trainer.callbacks[-1].number

    assert number(3) == number(3) != number(4)
