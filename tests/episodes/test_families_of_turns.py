"""What is appended between two turns, and how a call is read, against a full render by each family's own template."""

import re
from pathlib import Path

import pytest
import templates
import trl
from transformers import AutoTokenizer

import toolbox
from crt_lightning.core.calls import Call, calls_in
from crt_lightning.episodes.toolset import ToolSet
from crt_lightning.models.conventions import Conventions
from crt_lightning.models.turns import Bridge

TOOLS = ToolSet.of([toolbox.add, toolbox.misbehave], None).offered({})
CALLS = [Call("add", {"a": 1, "b": -2}), Call("misbehave", {"how": "7"})]
# TRL ships each family's template. Beside each are the tokens that end its turns, and whether we can read its calls
# with no response_template in its tokenizer.
FAMILIES = {
    "qwen2_5": (["<|im_end|>"], True),
    "qwen3": (["<|im_end|>"], True),
    "qwen3_thinking_2507": (["<|im_end|>"], True),
    "qwen3_5_think": (["<|im_end|>"], True),
    "qwen3_coder": (["<|im_end|>"], True),
    "nemotron_3_nano": (["<|im_end|>"], True),
    "llama3_1": (["<|eot_id|>", "<|eom_id|>"], True),
    "gptoss": (["<|return|>", "<|call|>"], False),
    "glm4moe": (["<|user|>", "<|observation|>"], False),
    "gemma4": (["<turn|>", "<|tool_response>"], False),
    "mistral_medium_3_5": (["</s>"], False),
}
ONE_CALL_A_TURN = ("llama3_1", "gptoss")


def chat_of(calls, system="Be brief."):
    listed = [{"id": f"zq{at:07}", "type": "function", "function": vars(each)} for at, each in enumerate(calls)]
    uses = [(each.name, f'result "{at}"') for at, each in enumerate(calls)]
    results = [
        {"role": "tool", "name": name, "tool_call_id": each["id"], "content": result}
        for (name, result), each in zip(uses, listed, strict=True)
    ]
    opening = [{"role": "system", "content": system}, {"role": "user", "content": "What is it?"}]
    return [*opening, {"role": "assistant", "content": "", "tool_calls": listed}, *results], uses


def assert_bridges(tokenizer, endings, calls, system="Be brief."):
    """Gives the model's turn, as the template writes it."""
    conventions, (chat, uses) = Conventions(tokenizer), chat_of(calls, system)
    whole = conventions.template.prompt(conventions.tool_form.applied_to(chat), tools=TOOLS)
    end_tokens = tokenizer.convert_tokens_to_ids(endings)
    text, bridge = Bridge(conventions.template, conventions.tool_form, end_tokens).after(uses, chat[:2], TOOLS)
    ids = tokenizer.encode(whole, add_special_tokens=False)
    assert ids[-len(bridge) :] == bridge and ids[-len(bridge) - 1] in end_tokens
    turn = whole.removesuffix(text).rpartition("What is it?")[2]
    assert (
        calls[-1].name in turn
        and "result" not in turn
        and text.count("result \\" if "\\" in text else 'result "') == len(calls)
    )
    return re.split(r"assistant(?:<\|end_header_id\|>)?", tokenizer.decode(ids[: -len(bridge) - 1]))[-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family):
    template = (Path(trl.__file__).with_name("chat_templates") / f"{family}.jinja").read_text(encoding="utf-8")
    (endings, is_known), calls = FAMILIES[family], CALLS[: 1 if family in ONE_CALL_A_TURN else 2]
    tokenizer = templates.tokenizer(template, *endings)
    turn, reader = assert_bridges(tokenizer, endings, calls), Conventions(tokenizer).response_template
    assert bool(reader) == is_known, "a form that is not known must be refused, and not misread"
    assert not reader or calls_in(turn, "", reader, TOOLS) == calls


def test_a_tokenizers_own_response_template_is_the_one_that_counts():
    tokenizer = templates.tokenizer(templates.WITH_TOOLS)
    own = {"start_anchor": "model:", "fields": {"tool_calls": {"open": "CALL", "content": "json"}}}
    tokenizer.response_template = own
    response = 'CALL {"name": "add", "arguments": {}}'
    assert calls_in(response, "model:", Conventions(tokenizer).response_template) == [Call("add", {})]


@pytest.mark.parametrize("system", ["Be brief.", "/no_think"])
def test_smollm3_whose_template_drops_calls(system):
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    except OSError:
        pytest.skip("needs SmolLM3's tokenizer, from the Hub")
    turn, conventions = assert_bridges(tokenizer, ["<|im_end|>"], CALLS, system), Conventions(tokenizer)
    assert calls_in(turn, "", conventions.response_template) == CALLS

    # An export's template, which a server gives the chat as it is, shows what training did.
    form, chat = conventions.tool_form, chat_of(CALLS, system)[0]
    served = conventions.template.prompt(chat, tools=TOOLS, chat_template=form.prelude() + tokenizer.chat_template)
    assert (
        served
        == conventions.template.prompt(form.applied_to(chat), tools=TOOLS)
        != conventions.template.prompt(chat, tools=TOOLS)
    )
