from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import toys
from crt_lightning.sampling import Completion, Decoding, Request
from crt_lightning.sampling.cache import SampleCache

pytestmark = pytest.mark.slow


def hits(run):
    return [row["reference/cached"] for row in toys.read_rows(run / "metrics.jsonl")]


def test_a_second_run_draws_no_stage_one_reference_and_decides_the_same(fit, run, unbroken, tmp_path):
    fit(into=tmp_path / "cold")
    fit()
    assert (hits(tmp_path / "cold"), hits(run)) == ([0] * 6, [1, 1, 1, 0, 0, 0])
    toys.assert_same_run(run, unbroken)
    fit("--config=methods/crt_1s", "--model.optimizer.lr=0.1", "--model.group_size=2", "--model.reference_samples=4",
        "--trainer.max_steps=3", into=tmp_path / "ablation")  # fmt: skip
    assert hits(tmp_path / "ablation") == [1, 1, 1]


def test_whatever_could_change_the_responses_misses(fit, tmp_path):
    changes = [
        "--model.reference_cache=true",
        "--model.reference_cache=false",
        "--seed_everything=1",
        "--model.reference_samples=3",
        "--model.sampling.temperature=0.7",
        "--model.sampling.max_tokens=11",
        "--model.compute_dtype=bfloat16",
        "--data.user_prompt=so {question}",
        f"--model.name={toys.save(tmp_path / 'other', toys.model(seed=1))}",
    ]
    for index, change in enumerate(changes):
        fit("--trainer.max_steps=1", "--data.val_size=0", change, into=tmp_path / str(index))
        assert hits(tmp_path / str(index)) == [0], change


def test_a_torn_entry_is_drawn_again_and_mended(fit, run, unbroken, tmp_path):
    setting = f"--model.reference_cache={tmp_path / 'cache'}"
    fit(setting, into=tmp_path / "cold")
    cut, flipped, _ = (tmp_path / "cache").rglob("*.npz")
    cut.write_bytes(cut.read_bytes()[:500])
    contents = bytearray(flipped.read_bytes())
    contents[len(contents) // 2] ^= 1
    flipped.write_bytes(contents)
    fit(setting)
    assert sum(hits(run)) == 1
    toys.assert_same_run(run, unbroken)
    fit(setting, into=tmp_path / "warm")
    assert sum(hits(tmp_path / "warm")) == 3


def test_a_cache_that_cannot_be_written_costs_one_warning(fit, tmp_path):
    (tmp_path / "file").touch()
    assert fit(f"--model.reference_cache={tmp_path / 'file'}").count("cannot write to the cache") == 1


def test_writers_of_one_entry_never_show_a_reader_half_of_it(tmp_path):
    key = [Request([0], 1, 0)], Decoding()

    def write_and_read(token):
        cache = SampleCache(tmp_path, ["toy"])
        cache.write(*key, [[Completion(torch.full((50_000,), token), torch.zeros(50_000), False)]])
        return cache.read(*key)[0][0].token_ids.unique().numel()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(write_and_read, range(40))) == [1] * 40
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1
