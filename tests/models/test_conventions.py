import pytest
import templates
from templates import CHANNEL_TAGS, PLAIN
from transformers import AutoTokenizer

from crt_lightning.data.prompts import PromptFormat
from crt_lightning.grading import Attempt, ExactGrader, MathGrader, Verdict
from crt_lightning.models.conventions import Conventions
from crt_lightning.models.source import ModelSource
from crt_lightning.settings.production import DEFAULT_SYSTEM_PROMPT

CALL = {"id": "c", "type": "function", "function": {"name": "stock", "arguments": {"of": "nuts"}}}
TOOL_CHAT = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "12"},
]
AS_JSON = '{"name": "stock", "arguments": {"of": "nuts"}}'


@pytest.mark.parametrize(
    ("template", "tokens", "tags"),
    [
        (templates.CHANNELS, [], CHANNEL_TAGS),
        (templates.ADDRESSED, [], ("to=self<|message|>", "<|eom|><|start|>assistant<|message|>")),
        (templates.BEFORE_CALLS, [], ("<|channel>thought", "<channel|>")),
        (templates.CUTTING, [], ("<|channel>", "<channel|>")),
        (templates.IN_PARTS, [], ("[THINK]", "[/THINK]")),
        (templates.SLASH_SWITCH, [], ("<think>", "</think>")),
        (PLAIN, ["<a:think>", "</a:think>"], ("<a:think>", "</a:think>")),
        (PLAIN, ["<tool_call>", "</tool_call>"], None),
        (None, [], None),
    ],
)
def test_reasoning_tags(template, tokens, tags):
    assert Conventions(templates.tokenizer(template, *tokens)).reasoning_tags == tags


def test_a_template_that_the_user_gives_is_the_one_that_counts():
    assert Conventions(templates.tokenizer(PLAIN), {"chat_template": templates.CHANNELS}).reasoning_tags == CHANNEL_TAGS


@pytest.mark.parametrize(
    ("template", "switch"),
    [
        (templates.SLASH_SWITCH, ("enable_thinking", False)),
        (PLAIN + "{{ '<think>' if thinking else '</think>' }}", ("thinking", False)),
        (PLAIN + "{{ '</think>' if no_thinking }}", ("no_thinking", True)),
        (PLAIN + "{{ '</think>' if thinking_budget == 0 }}", ("thinking_budget", 0)),
        (PLAIN + "{{ 'kept' if keep_thinking and messages | length > 1 }}", None),
        (templates.CHANNELS, None),
    ],
)
def test_the_switch_for_thinking(template, switch):
    assert Conventions(templates.tokenizer(template)).thinking_switch == switch


@pytest.mark.parametrize(
    ("template", "added"),
    [
        (PLAIN, ["<|im_end|>"]),
        (PLAIN + "{{ '</s>' if not add_generation_prompt }}", ["<|im_end|>"]),
        (templates.CHANNELS, ["<|return|>"]),
        (templates.CHANNELS.replace("<|return|>", "<|end|>"), []),  # that would end it after its reasoning
        (
            "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}{% endfor %}",
            ["<|user|>"],
        ),
        ("{% for m in messages %}{{ m.content }}<|answered|></s>{% endfor %}", []),
        ("{% for m in messages %}{{ m.content }}\n\n{% endfor %}", []),
    ],
)
def test_the_token_that_ends_a_turn_ends_a_response(template, added, tmp_path):
    source = ModelSource(str(templates.save(tmp_path, template)))
    assert source.tokenizer.convert_ids_to_tokens(source.end_tokens) == ["</s>", *added]


def test_the_models_own_tags_and_think_both_hide_reasoning_unless_the_grader_has_others():
    def found(response, grader=None):
        return (grader or ExactGrader()).extract(Attempt("", response, reasoning_tags=CHANNEL_TAGS))

    opening, closing = CHANNEL_TAGS
    assert found(f"{opening}\\boxed{{1}}{closing}2") == found("<|channel|>final<|message|>2") == "2"
    assert found(f"{opening}\\boxed{{1}}") is found(f"{opening}{closing}<think>\\boxed{{1}}") is None
    assert found(f"{opening}\\boxed{{1}}", ExactGrader(allow_unclosed_reasoning=True)) == "1"
    assert found(f"{opening}\\boxed{{1}}", ExactGrader(reasoning_tags=("[T]", "[/T]"))) == "1"
    attempt = Attempt("1", "\\boxed{1}", f"Q{opening}", reasoning_tags=CHANNEL_TAGS)
    assert MathGrader().grade([attempt]) == [Verdict.NO_ANSWER]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (PLAIN, "between <think> and </think>,"),
        ("{{ messages[-1].content }}", "between <think> and </think>,"),
        (templates.IN_PARTS, "between [THINK] and [/THINK],"),
        (templates.SLASH_SWITCH, "answer it. Write your answer"),
        (templates.CHANNELS, "answer it. Write your answer"),
    ],
)
def test_only_the_default_system_prompt_is_suited_to_the_model(template, words, capsys):
    tokenizer = templates.tokenizer(template)
    suited = PromptFormat(DEFAULT_SYSTEM_PROMPT, "{question}", {}).suited_to(tokenizer)
    suited.warn_if_ignored(chats=1)
    assert words in suited.system_prompt and not capsys.readouterr().err
    own = PromptFormat("End with </think>", "{question}", {})
    assert own.suited_to(tokenizer) == own


@pytest.mark.parametrize(
    ("template", "system", "arguments", "said"),
    [
        (templates.SLASH_SWITCH, "Be brief. /no_think", {}, ""),
        (templates.SLASH_SWITCH, "Be brief.", {"enable_thinking": False}, ""),
        (templates.SLASH_SWITCH, "End with </think>.", {}, "alters </think>"),
        (templates.SLASH_SWITCH, "/think", {"enable_thinking": False}, "overrides enable_thinking"),
        (templates.BEFORE_CALLS, None, {}, "has thinking off"),
    ],
)
def test_what_start_up_says(template, system, arguments, said, capsys):
    PromptFormat(system, "{question}", arguments).describe_conventions(templates.tokenizer(template))
    printed = "".join(capsys.readouterr())
    assert said in printed and bool(printed) == bool(said)


def showing(call, condition="true"):
    calls = f"{{% if {condition} %}}{{% for c in m.tool_calls or [] %}}{{{{ {call} }}}}{{% endfor %}}{{% endif %}}"
    return "{% for m in messages %}[{{ m.role }} {{ m.content or '' }}" + calls + "]{% endfor %}"


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (showing("c.function.arguments.of"), "[assistant nuts][tool 12]"),
        (showing("'(' + c.function.arguments"), '[assistant ({"of": "nuts"}][tool 12]'),
        (showing("c.function.arguments"), '[assistant {"of": "nuts"}][tool 12]'),
        (showing("c.function.arguments.of", "m.content is none"), "[assistant nuts][tool 12]"),
        (showing("c.function.arguments.where"), "[assistant ][tool 12]"),
        (showing("''"), f"[assistant {AS_JSON}][tool 12]"),
        (showing("''") + "{# <tool_call> #}", f"[assistant <tool_call>\n{AS_JSON}\n</tool_call>][tool 12]"),
        (showing("''").replace("messages", "messages if m.role != 'tool'"), f"[assistant {AS_JSON}][user 12]"),
        ({"default": PLAIN, "tool_use": showing("c.function.arguments.of")}, "[assistant nuts][tool 12]"),
    ],
)
def test_tool_calls_reach_the_prompt_in_the_form_that_the_template_shows(template, shown):
    tokenizer, tools = templates.tokenizer(PLAIN), [{"type": "function", "function": {"name": "stock"}}]
    tokenizer.chat_template = template
    ((prompt, _),) = PromptFormat(None, "{question}", {}).render([TOOL_CHAT], tokenizer, [tools])
    assert prompt == f"[user Q]{shown}"


@pytest.mark.slow
def test_smollm3():
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    except OSError:
        pytest.skip("needs SmolLM3's tokenizer from the Hub")
    conventions = Conventions(tokenizer)
    assert conventions.reasoning_tags == ("<think>", "</think>")
    assert conventions.thinking_switch == ("enable_thinking", False)
    assert conventions.end_tokens([]) == [tokenizer.convert_tokens_to_ids("<|im_end|>")]
    prompts = PromptFormat(DEFAULT_SYSTEM_PROMPT, "{question}", {"enable_thinking": False}).suited_to(tokenizer)
    ((prompt, _),) = prompts.render([[{"role": "system", "content": prompts.system_prompt}, *TOOL_CHAT]], tokenizer)
    assert prompts.system_prompt in prompt and prompt.endswith("<think>\n\n</think>\n")
    assert f"<tool_call>\n{AS_JSON}\n</tool_call>" in prompt
