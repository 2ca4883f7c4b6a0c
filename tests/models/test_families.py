"""Each family that docs/models.md lists, through a step, a resume and an export, against plain Transformers."""

import json
import re
import shutil

import pytest
import torch

import families
import toys
from toys import Spy

pytestmark = pytest.mark.slow


@pytest.fixture
def train(fit):
    def train(model, *args, **how):
        method = toys.callbacks(toys.entry("toys.Distinct"), toys.entry("toys.Spy"))
        small = ["--data.val_size=0", "--data.batch_size=2", "--model.sampling.max_tokens=6", "--trainer.logger=false"]
        return fit(f"--model.name={model}", method, *small, "--model.optimizer.lr=1e-2", *args, **how)

    return train


@torch.no_grad()
def gap(model, batch, temperature=0.8):
    """The largest distance of the sampler's log-probabilities from this model's."""
    gaps = []
    for problem, group in zip(batch.problems, batch.responses, strict=True):
        for response in group:
            ids = response.token_ids
            logits = model(torch.tensor([[*problem.prompt_ids, *ids]])).logits[0, len(problem.prompt_ids) - 1 : -1]
            gaps.append(response.log_probs - (logits / temperature).log_softmax(1)[range(len(ids)), ids])
    return torch.cat(gaps).abs().max()


def side_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if "safetensors" not in path.name}


def test_the_docs_list_exactly_these_families():
    table = (toys.TESTS.parent / "docs/models.md").read_text().partition("## Families")[2].partition("\n## ")[0]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")][2:]
    assert sorted(re.findall(r"`(\w+)`", "".join(cells))) == sorted(families.FAMILIES)


@pytest.mark.parametrize(
    ("kind", "rank"),
    [*((kind, "null") for kind in families.FAMILIES), *((kind, 2) for kind in ("nemotron_h", "gemma4", "llama4"))],
)
def test_a_family_trains_resumes_and_exports(kind, rank, train, run, tmp_path):
    original = families.save(kind, tmp_path / "original")
    (original / "preprocessor_config.json").write_text('{"size": 8}')
    # As the heads for multi-token prediction are, which Transformers never loads.
    families.rewrite_tensors(original, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2)})
    settings = [f"--model.lora.rank={rank}", "--export.every_n_steps=1", "--trainer.max_steps=2"]
    assert "plain path" not in train(original, *settings)
    first, second = Spy.batches
    before, after = (families.load(kind, folder) for folder in (original, run / "exports/step-1"))
    assert max(gap(before, first), gap(before, second.reference), gap(after, second)) < 1e-3
    assert gap(before, second) > 0.01
    assert max(row["train/sampler_gap"] for row in toys.metrics(run)) < 1e-4

    train(original, *settings, f"--ckpt_path={run}/checkpoints/step-1", into=tmp_path / "resumed")
    torch.testing.assert_close(toys.weights(tmp_path / "resumed", 2), toys.weights(run, 2), rtol=0, atol=0)

    stored, exported, files = families.tensors(original), toys.weights(run, 2), side_files(original)
    assert {name: each.shape for name, each in exported.items()} == {name: each.shape for name, each in stored.items()}
    assert all(exported[name].equal(stored[name]) for name in stored if re.search("mtp|visual|vision|projector", name))
    if rank == "null":  # a checkpoint of adapters needs its base
        shutil.rmtree(original)
    toys.assert_exports_as(run, exported, tmp_path / "later")
    for found in map(side_files, (run / "exports/step-2", tmp_path / "later")):
        found.pop("README.md", None)  # the card that `export` writes
        del found["trained_questions.json"], found["production.json"]
        assert json.loads(found["config.json"]) == json.loads(files["config.json"])
        assert found | {"config.json": files["config.json"]} == files
