"""Models as people have them: adapters, odd tokenizers, shards, and rotary tables that change with length."""

import json
import shutil
from pathlib import Path

import mistral_common
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import decoders
from transformers import AutoModelForCausalLM, AutoTokenizer

import families
import toys
from crt_lightning import CRTError
from crt_lightning.base.memory import Memory
from crt_lightning.models.architecture import untied_state
from crt_lightning.sampling import ModelSource
from crt_lightning.testbed.model import build_tokenizer

pytestmark = pytest.mark.slow

IDS = torch.tensor([[0, 4, 5, 7, 6]])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def exported(folder, out, dtype=torch.float32):
    """With 1 added to each weight, by way of a checkpoint's description of the model."""
    source = ModelSource(str(folder))
    weights = {name: weight + 1 for name, weight in untied_state(source.load(torch.float32)).items()}
    source.save_description(out / "description")
    (out / "export").mkdir()
    ModelSource(str(out / "description")).save(out / "export", weights.items(), dtype)
    return out / "export"


def adapter(kind, tmp_path, config):
    """Its folder, and the model with the adapter not merged."""
    adapted = peft.get_peft_model(families.load(kind, families.save(kind, tmp_path / "base")), config)
    adapted.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", adapted.eval()


def lora(**arguments):
    return peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj", "up_proj"]} | arguments)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5", "gemma3"])
def test_an_adapter_stands_for_its_base_with_the_adapter_merged(kind, tmp_path):
    folder, adapted = adapter(kind, tmp_path, lora())
    expected = adapted(input_ids=IDS).logits
    torch.testing.assert_close(ModelSource(str(folder)).load(torch.float32)(IDS).logits, expected, atol=1e-4, rtol=0)
    assert not families.load(kind, tmp_path / "base")(IDS).logits.allclose(expected, atol=0.01)


def test_an_adapter_that_there_is_no_memory_to_merge_is_refused(tmp_path, monkeypatch):
    source = ModelSource(str(adapter("llama", tmp_path, lora())[0]))
    edit_json(tmp_path / "base" / "config.json", dtype="bfloat16")
    weights = source.skeleton(torch.float32).num_parameters()
    monkeypatch.setattr("crt_lightning.models.source.memory_of", lambda _: Memory(5 * weights, 5 * weights))
    assert source.load(torch.float32).num_parameters() == weights
    with pytest.raises(CRTError, match="Name a merged model"):
        source.load(torch.bfloat16)


def test_an_adapter_trains_with_its_own_template_resumes_and_exports_a_whole_model(fit, command, run, tmp_path):
    folder, adapted = adapter("llama", tmp_path, lora())
    toys.byte_tokenizer("{{ messages[-1].content }}!").save_pretrained(folder)
    settings = [f"--model.name={folder}", "--model.optimizer.lr=0", "--data.val_size=2"]
    fit(*settings, "--trainer.max_steps=1")
    fit(*settings, "--trainer.max_steps=2", "--ckpt_path=last")
    export = run / "exports/step-2"
    assert not list(export.glob("adapter*")) and AutoTokenizer.from_pretrained(export).chat_template.endswith("!")
    torch.testing.assert_close(families.load("llama", export)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)
    command("evaluate", run, "--samples=1", "--max_tokens=2", "--out", tmp_path / "results")


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize("fault", ["no base", "other names", "a prompt", "an untied head", "a tied head"])
def test_an_adapter_that_cannot_be_merged_is_refused(fault, tmp_path):
    configs = {
        "a prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        "an untied head": lora(modules_to_save=["lm_head"]),
        "a tied head": lora(target_modules=["lm_head"]),
    }
    folder, _ = adapter("qwen3", tmp_path, configs.get(fault, lora()))
    if fault == "no base":
        shutil.rmtree(tmp_path / "base")
    if fault == "other names":
        weights = load_file(file := folder / "adapter_model.safetensors")
        save_file({name.replace("layers", "blocks"): weight.clone() for name, weight in weights.items()}, file)
    with pytest.raises(CRTError, match=r"[Mm]erge it first"):
        ModelSource(str(folder)).load(torch.float32)


def test_what_an_adapter_did_to_the_vision_encoder_is_exported(tmp_path):
    folder, adapted = adapter("qwen3_5", tmp_path, lora(target_modules="all-linear"))
    name, found = "model.visual.blocks.0.attn.qkv.weight", families.tensors(exported(folder, tmp_path))
    torch.testing.assert_close(found[name], adapted.merge_and_unload().get_parameter(name))
    assert not found[name].allclose(families.tensors(tmp_path / "base")[name])


def test_a_chat_template_that_only_the_processor_has_is_found(tmp_path):
    folder = families.save("mistral3", tmp_path)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": toys.TEMPLATE}))
    assert ModelSource(str(folder)).tokenizer.chat_template == toys.TEMPLATE


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces_in_exports_too(tmp_path):
    folder, text = toys.save(tmp_path / "model", families.model("llama"), build_tokenizer()), "Is x + 5 so?"
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    for tokenizer in (ModelSource(str(folder)).tokenizer, AutoTokenizer.from_pretrained(exported(folder, tmp_path))):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == build_tokenizer().encode(text) and tokenizer.decode(ids) == text


def test_a_tokenizer_that_garbles_a_sentence_is_refused(tmp_path):
    broken = build_tokenizer()
    broken.backend_tokenizer.decoder = decoders.Fuse()
    with pytest.raises(CRTError, match="into 'WhatĠisĠ12"):
        ModelSource(str(toys.save(tmp_path, families.model("llama"), broken))).tokenizer.encode("1")


def test_mistrals_own_tokenizer_file_does_not_displace_the_chat_template(tmp_path):
    folder = families.save("mistral", tmp_path / "model")
    shutil.copy(max((Path(mistral_common.__file__).parent / "data").glob("tekken*.json")), folder / "tekken.json")
    tokenizer = ModelSource(str(folder)).tokenizer
    assert tokenizer.chat_template == toys.TEMPLATE and tokenizer.encode("<s>", add_special_tokens=False) == [toys.BOS]
    assert (exported(folder, tmp_path) / "tekken.json").read_bytes() == (folder / "tekken.json").read_bytes()


STORED_WAYS = {
    "fused experts": ("qwen3_moe", lambda model, tensors: model.state_dict()),
    "a tied head stored twice": ("qwen3", lambda model, tensors: model.state_dict()),
    "a head that is tied in name only": (
        "qwen3",
        lambda model, tensors: tensors | {"lm_head.weight": torch.ones(288, 32)},
    ),
    "today's names": ("gemma3", lambda model, tensors: untied_state(model)),
    "no prefix": ("gpt2", lambda model, tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()}),
}


@pytest.mark.parametrize("way", STORED_WAYS)
def test_an_export_follows_the_original_where_transformers_would_save_in_another_way(way, tmp_path):
    kind, change = STORED_WAYS[way]
    folder = families.save(kind, tmp_path / "model")
    families.rewrite_tensors(folder, lambda tensors: change(families.model(kind), tensors))
    expected = {name: weight + 1 for name, weight in families.tensors(folder).items()}
    torch.testing.assert_close(families.tensors(exported(folder, tmp_path)), expected)


def test_an_export_has_the_shards_of_the_original_and_none_of_its_stale_weights(tmp_path):
    folder = families.save("deepseek_v3", tmp_path / "model")
    (folder / "model.safetensors").unlink()
    model = AutoModelForCausalLM.from_config(families.model("deepseek_v3").config, dtype=torch.bfloat16)
    model.model.layers[1].mlp.gate.e_score_correction_bias = torch.full((4,), 0.123456)
    model.save_pretrained(folder, max_shard_size="20KB")
    (folder / "LICENSE").write_text("Free")
    kept = {path.name for path in folder.iterdir()}
    for name in ("consolidated.safetensors", "pytorch_model.bin", "optimizer.pt", "trainer_state.json"):
        (folder / name).write_text("old")
    export = exported(folder, tmp_path, torch.bfloat16)
    assert {path.name for path in export.iterdir()} == kept and len(list(export.glob("*.safetensors"))) > 2
    maps = [json.loads((each / "model.safetensors.index.json").read_text())["weight_map"] for each in (folder, export)]
    assert maps[0] == maps[1]
    bias = families.tensors(export)["model.layers.1.mlp.gate.e_score_correction_bias"]
    torch.testing.assert_close(bias, torch.full((4,), 1.123456))


@pytest.mark.parametrize("way", ["pickled", "a weight missing", "another Transformers"])
def test_files_that_cannot_be_followed_are_exported_as_transformers_saves_them(way, tmp_path, monkeypatch, capsys):
    folder = families.save("mixtral", tmp_path / "model")
    expected = {name: weight + 1 for name, weight in families.tensors(folder).items()}
    if way == "pickled":
        torch.save(families.tensors(folder), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    elif way == "a weight missing":
        families.rewrite_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if k != "model.norm.weight"})
    else:
        monkeypatch.delattr("transformers.core_model_loading.revert_weight_conversion")
    torch.testing.assert_close(families.tensors(exported(folder, tmp_path)), expected)
    assert ("will be laid out by Transformers" in capsys.readouterr().err) == (way != "pickled")


def test_an_export_states_its_precision_under_the_name_that_the_original_used(tmp_path):
    folder = families.save("llama", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config))
    export = exported(folder, tmp_path, torch.bfloat16)
    assert json.loads((export / "config.json").read_text()) == config | {"torch_dtype": "bfloat16"}
    assert {weight.dtype for weight in families.tensors(export).values()} == {torch.bfloat16}
    assert (export / "model.safetensors").stat().st_mode == (export / "config.json").stat().st_mode


@torch.no_grad()
def test_with_longrope_each_token_meets_the_tables_of_its_own_length(fit, run, tmp_path):
    """The prompts have 10 to 19 tokens, so some rows begin past the threshold, some cross it and some never do."""
    folder = families.save("phi3", tmp_path / "model", original_max_position_embeddings=16)
    settings = ["--trainer.max_steps=1", "--model.sampling.max_tokens=5", "--data.val_size=0", "--data.batch_size=12"]
    with torch.enable_grad():
        fit(f"--model.name={folder}", toys.callbacks(toys.entry("toys.Distinct"), toys.entry("toys.Spy")), *settings)
    (batch,), model = toys.Spy.batches, families.load("phi3", folder)
    starts = {len(problem.prompt_ids) for problem in batch.problems}
    assert min(starts) + 4 <= 16 < max(starts) and starts & {13, 14, 15, 16}
    for problem, (response, *_) in zip(batch.problems, batch.responses, strict=True):
        for place, token in enumerate(ids := response.token_ids.tolist()):
            logits = model(torch.tensor([problem.prompt_ids + ids[:place]])).logits[0, -1]
            torch.testing.assert_close((logits / 0.8).log_softmax(0)[token], response.log_probs[place])
    assert toys.metrics(run)[0]["train/sampler_gap"] < 1e-5


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("sampling.torch.kv_cache._Stepping.attend", lambda self, renamed: renamed),
        ("sampling.torch.kv_cache._Stepping.attend", lambda self, query, *_: query.transpose(1, 2)),
        ("models.attention.Layout.attend", lambda self, query, *_: query.transpose(1, 2)),
    ],
    ids=["another signature", "another result", "packing"],
)
def test_a_fast_path_that_does_not_fit_gives_way_to_the_plain_model(name, stand_in, fit, run, unbroken, monkeypatch):
    monkeypatch.setattr(f"crt_lightning.{name}", stand_in)
    assert "the slower plain path is used" in fit("--trainer.max_steps=2")
    for row, expected in zip(toys.metrics(run), toys.metrics(unbroken), strict=False):
        assert row == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "stand_in", "message"),
    [
        ("models.files.FileLayout.write", lambda *_: None, "an export fails"),
        (
            "models.files.FileLayout._with_ties",
            lambda self, weights: ((name, 2 * weight) for name, weight in weights),
            "does not come back",
        ),
        ("callbacks.FreezeLengthStats.state_dict", lambda self: {"frozen": Path(), "statistics": {}}, "a resume fails"),
    ],
)
def test_check_finds_what_would_fail_at_the_end(name, stand_in, message, command, toy_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(f"crt_lightning.{name}", stand_in)
    assert message in command("check", "--config", toy_config, status=1)
    assert not any(tmp_path.iterdir())
