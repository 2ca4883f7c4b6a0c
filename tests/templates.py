"""Chat templates in the manner of several families, written for these tests, each with a tokenizer."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import toys

# Every message has a channel, and all of them begin and end with the same tokens.
CHANNELS = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
CHANNEL_TAGS = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>")
# The thought is a message to itself, whose header the prompt has begun.
ADDRESSED = (
    "{% for m in messages %}{% if m.reasoning %}<|start|>assistant to=self<|message|>{{ m.reasoning }}<|eom|>"
    "{% endif %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|eot|>{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
# Thinking is off unless it is asked for, and a thought is printed only before a tool call.
BEFORE_CALLS = (
    "{{ '<|think|>' if enable_thinking }}{% for m in messages %}<|turn>{{ m.role }}\n"
    "{% if m.tool_calls %}{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "<|call>{{ m.tool_calls | tojson }}{% endif %}{{ m.content }}<turn|>\n{% endfor %}"
    "{{ '<|turn>assistant\n' if add_generation_prompt }}"
)
# It never prints a thought, and cuts one out of an earlier answer.
CUTTING = (
    "{% for m in messages %}<|turn>{% for part in m.content.split('<channel|>') %}{{ part.split('<|channel>')[0] }}"
    "{% endfor %}<turn|>{% endfor %}"
)
IN_PARTS = (
    "{% for m in messages %}[INST]{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}{% endif %}</s>{% endfor %}"
)
# A word in the system message overrides the variable, and is taken out of the message.
SLASH_SWITCH = (
    "{% set rules = messages[0].content if messages[0].role == 'system' else '' %}"
    "{{ rules | replace('/no_think', '') | replace('/think', '') }} {{ messages[-1].content }}"
    "{{ '<think></think>' if '/no_think' in rules or ('/think' not in rules and enable_thinking is false) }}"
)
# As Qwen3's: calls are JSON in tags, a turn's results share one message, and earlier reasoning is dropped.
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ '<|im_start|>user' if loop.previtem.role != 'tool' }}{{ '\n<tool_response>' ~ m.content ~ '</tool_response>' }}"
    "{{ '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% else %}<|im_start|>{{ m.role }}\n{{ (m.content or '').split('</think>')[-1] }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endif %}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def tokenizer(template, *further_tokens):
    """A token for each byte, and a special one for each tag with a bar in it."""
    pieces = [*toys.WORDS[:2], *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges=[]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([*dict.fromkeys(re.findall(r"<\|\w+\|?>|<\w+\|>", template or "")), *further_tokens])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def save(folder, template):
    words = tokenizer(template)
    return toys.save(folder, toys.model(vocab_size=len(words), max_position_embeddings=1024), words)
