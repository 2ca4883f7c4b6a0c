"""An unmodified OpenAI client turns the dial through a stock server."""

import openai
import pytest

import toys
from crt_lightning import GRPOModule, ProblemDataModule, Trainer, evaluate
from crt_lightning.callbacks import EffortLevels
from crt_lightning.module import OptimizerSettings
from crt_lightning.sampling import SamplingSettings
from crt_lightning.testbed.model import build_tokenizer

ROWS = [{"question": f"{n} + 1", "answer": str(n + 1)} for n in range(64)]
LEVELS = [{"name": name, "max_loss": 0.0, "marker": name[0].upper()} for name in ("low", "medium", "high")]


def test_reasoning_effort_sets_the_length(serve, tmp_path):
    """A random model's lengths vary widely, so a short cold start is enough to set three levels apart."""
    words = build_tokenizer()
    # The level is the prompt's last token, and a server that switched thinking on would add another.
    words.chat_template = "{{ messages[-1].content }}{{ '!' if enable_thinking }}"
    shape = {"vocab_size": len(words), "hidden_size": 64, "head_dim": 64, "max_position_embeddings": 512}
    toys.save(tmp_path / "base", toys.model(**shape, eos_token_id=list(range(200, 220))), words)
    settings = {
        "sampling": SamplingSettings(64, 1.0),
        "optimizer": OptimizerSettings(lr=1e-3),
        "compute_dtype": "float32",
    }
    data = ProblemDataModule(
        train_files=ROWS, batch_size=16, val_size=0, guard_fraction=0, system_prompt=None, user_prompt="{question}"
    )
    trainer = Trainer(
        default_root_dir=tmp_path / "run", max_steps=60, callbacks=[EffortLevels(LEVELS, cold_start_steps=60)]
    )
    trainer.fit(GRPOModule(tmp_path / "base", group_size=8, **settings), data)
    model = str(tmp_path / "run/exports/step-60")
    url = f"{serve(model, 'float32')}/v1"

    def asked(**effort):
        messages = [{"role": "user", "content": "3 + 1"}]
        client = openai.OpenAI(base_url=url, api_key="none")
        body = {"n": 128, "seed": 0, "max_tokens": 64, "extra_body": {"return_token_ids": True}}
        reply = client.chat.completions.create(model=model, messages=messages, **body, **effort)
        return words.decode(reply.prompt_token_ids), reply.usage.completion_tokens / 128

    prompts, lengths = zip(*(asked(reasoning_effort=name) for name in ("low", "medium", "high")), strict=True)
    assert prompts == ("3 + 1L", "3 + 1M", "3 + 1H")
    assert 1.2 * lengths[0] < lengths[1] < lengths[2] / 1.2
    others = asked(), asked(reasoning_effort="none"), asked(reasoning_effort="max")
    assert [prompt[-1] for prompt, _ in others] == ["M", "L", "H"]

    own = {"benchmarks": ROWS, "effort": "all", "as_trained": True, "samples": 4}
    local, served = (
        evaluate(model, tmp_path / name, **own, **where).scores
        for name, where in (("local", {}), ("served", {"url": url}))
    )
    assert [each.length for each in served] == pytest.approx([each.length for each in local], rel=0.3)
