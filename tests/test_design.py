"""What the import contract cannot check: no object sets another's attributes."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The batch is the one object of ours that is passed around to be filled in.
OF_THE_BATCH = {"rewards", "advantages", "rehearsed", "updates", "metrics"}
# Setting these is how their libraries are told what to do.
OF_LIBRARIES = {
    "lightning": {"should_stop", "max_epochs", "max_steps", "_run_id"},
    "torch": {"forward", "p", "_parameters", "_modules", "ctx.temperature", "ctx.with_entropy"},
    "transformers": {"chat_template", "eos_token_id", "generation_config", "output_router_logits", "cache.layers"},
    "tokenizers": {"decoder", "pre_tokenizer"},
    "python": {"__doc__", "addSubTest", "node.test", "node.left", "node.right", "node.comparators"},
}
ALLOWED = OF_THE_BATCH.union(*OF_LIBRARIES.values())


def intrusions(source):
    stores = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    others = (each for each in stores if ast.unparse(each.value) not in ("self", "cls"))
    return [ast.unparse(each) for each in others if not {each.attr, ast.unparse(each)} & ALLOWED]


def test_an_intrusion_is_found():
    source = "self.sampler = batch.rewards = module.sampler = None\nself.module.group_size += 1"
    assert intrusions(source) == ["module.sampler", "self.module.group_size"]


def test_no_object_sets_the_attributes_of_another_of_ours():
    files = [file for folder in ("crt_lightning", "callbacks") for file in (ROOT / folder).rglob("*.py")]
    assert {file.name: found for file in files if (found := intrusions(file.read_text()))} == {}
