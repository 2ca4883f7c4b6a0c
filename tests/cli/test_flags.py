"""The help, near misses, and settings that would otherwise do nothing in silence."""

import json
import re
import subprocess
import sys

import pytest
import yaml

import toys
from crt_lightning.base.arguments import arguments_of
from crt_lightning.cli.evaluation import evaluate_parser
from crt_lightning.cli.help import evaluate_flags, training_flags
from crt_lightning.data.prompts import PromptFormat
from crt_lightning.evaluation.benchmarks import BENCHMARKS
from crt_lightning.settings.production import DEFAULT_SYSTEM_PROMPT, DEFAULT_USER_PROMPT
from crt_lightning.training.configured import _parser


def test_the_help_lists_every_flag_of_the_parsers():
    for parser, flags in ((_parser("fit"), training_flags()), (evaluate_parser(), evaluate_flags())):
        options = {
            re.split("[+:]", option[2:])[0] for option in parser._option_string_actions if option.startswith("--")
        }
        leaves = {name for name in options if not name.endswith("help") and not name.startswith("print_")}
        leaves -= {name.rpartition(".")[0] for name in leaves}
        assert set(flags) == leaves


def test_the_help_opens_with_the_main_flags_and_the_configs(command):
    main, configs, others = re.split("Shipped configs:|The other flags:", command("fit", "--help"))
    assert len(re.findall("(?m)^  --", main)) == 20 and "--model.name" in main
    assert "deepseek-1.5b-lora" in configs and "crt_plus" in configs
    assert "--model.optimizer.warmup_steps" in others and "1000" not in others  # Lightning's default for max_epochs
    assert set(BENCHMARKS) <= set(re.findall(r"\w+", command("evaluate", "-h")))


def test_help_and_mistyped_flags_load_no_torch():
    script = """
import contextlib, sys
from crt_lightning.cli import main
for command in "check fit validate evaluate report select judge study export grade".split():
    for args in (["--help"], ["--nope"], ["--config", "nope"] * (command == "fit")):
        with contextlib.suppress(SystemExit):
            assert not args or main([command, *args]) == 1
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        ("fit --max_steps 3", "Did you mean --trainer.max_steps?"),
        ("fit --trainer.max-steps=3", "Did you mean --trainer.max_steps?"),
        ("fit --model.lr 1", "Did you mean --model.optimizer.lr?"),
        ("check --trainer.batch_size 3", "Did you mean --data.batch_size?"),
        ("fit --model.gruop_size 3", "Did you mean --model.group_size?"),
        ("fit --every_n_steps 3", "--checkpoints.every_n_steps or --export.every_n_steps"),
        ("fit --learning_rate 1", "Here that is model.optimizer.lr"),
        ("fit --zebra", "--help lists the settings"),
        ('fit --config tiny --model={"gruop_size":3}', "Did you mean --model.group_size?"),
        ("fit --config crt_plus", "Did you mean methods/crt_plus"),
        ("fit --config tinny", "Did you mean tiny?"),
        ("evaluate m --out o --sampels 3", "Did you mean --samples?"),
        ("report r --margn 0.1", "Did you mean --margin?"),
        ("grade f --respons_colum x", "Did you mean --response_column?"),
        ("study --out o --sedes 1", "Did you mean --seeds?"),
    ],
)
def test_a_near_miss_gets_a_suggestion(args, hint, command):
    assert hint in command(*args.split(), status=2 if args.startswith("report") else 1)


def test_a_further_callback_keeps_the_default_method_within_reach_of_flags():
    stopping = ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=policy/length"]
    entries = toys.config("--config=tiny", *stopping, "--trainer.callbacks.StageSwitch.window=7")
    by_name = {each["class_path"].rpartition(".")[2]: each["init_args"] for each in entries["trainer"]["callbacks"]}
    assert list(by_name) == ["RectificationController", "StageSwitch", "FreezeLengthStats", "EarlyStopping"]
    assert by_name["StageSwitch"]["window"] == 7


def test_print_config_gives_a_config(command):
    assert yaml.safe_load(command("fit", "--config=tiny", "--print_config"))["trainer"]["max_steps"] == 116


def test_settings_that_do_not_do_what_they_seem_to_are_warned_about(command, toy_config):
    assert command("validate", "-c", toy_config, "--model.reference_samples=1").count("warning") == 1
    flags = ["--model.reference_samples=1.0", "--data.user_prompt={question} {context}"]
    output = command("validate", "-c", toy_config, *flags, '--data.chat_template_kwargs={"thinking": false}')
    for warning in (
        "this scores the base model",
        "1.0 draws one response",
        "with {context} as",
        "never reads thinking",
    ):
        assert re.search(f"warning: .*{re.escape(warning)}", output)


@pytest.mark.parametrize(
    ("system", "user", "arguments", "warning"),
    [
        (DEFAULT_SYSTEM_PROMPT, DEFAULT_USER_PROMPT, {"enable_thinking": False, "chat_template": None}, ""),
        (None, r'{question} \boxed{answer} \frac{a}{b} x^{n} x_{i} {"key": 1}', {}, ""),
        ("Answer {question}", "{question}", {}, "the system_prompt is sent with {question}"),
        (None, "{question}", {"enable_thinkng": False}, "Did you mean enable_thinking?"),
        (None, "{question}", {"effort": "low"}, "never reads effort"),
        (None, "{question}", {"tools": []}, "never reads tools"),
    ],
)
def test_only_what_is_truly_unused_is_warned_about(system, user, arguments, warning, capsys):
    tokenizer = toys.tokenizer("{% generation %}Make an effort{% endgeneration %}{{ enable_thinking }}")
    PromptFormat(system, user, arguments).warn_of_unused_parts(tokenizer)
    printed = capsys.readouterr().err
    assert warning in printed and bool(printed) == bool(warning)


def test_a_system_prompt_for_chat_rows_is_warned_about(command, toy_config, tmp_path):
    chats = tmp_path / "chats.jsonl"
    chats.write_text(json.dumps({"prompt": [{"role": "user", "content": "1 2"}], "answer": "1"}))
    args = ["evaluate", toy_config.with_name("model"), "--benchmarks", chats, "--samples=1", "--max_tokens=2"]
    assert "warning" not in command(*args, f"--out={tmp_path / 'plain'}")
    assert "ignore the system_prompt" in command(*args, f"--out={tmp_path / 'brief'}", "--system_prompt=Be brief.")


def test_a_grader_does_not_inherit_the_defaults_of_the_one_that_it_replaces(toy_config, unbroken, command, monkeypatch):
    flags = ["grader=CodeGrader", "grader.allow_code_execution=true"]
    for start in ("--model.name=any", f"--config={toy_config}"):
        assert (
            toys.config(start, *(f"--model.{flag}" for flag in flags))["model"]["grader"]["init_args"]["timeout"] == 20
        )

    graders = []
    monkeypatch.setattr("crt_lightning.evaluate", lambda model, grader, **others: graders.append(grader))
    for model in (toy_config.with_name("model"), unbroken):
        command("evaluate", model, "--out=unused", *(f"--{flag}" for flag in flags))
    chosen = [(each["timeout"], each["allow_unclosed_reasoning"]) for each in map(arguments_of, graders)]
    assert chosen == [(20, False), (20, True)]
