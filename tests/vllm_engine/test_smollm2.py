"""These share a file so that they never run at once, for which 24 GiB of memory is too little."""

import engines
from crt_lightning.grading import Attempt, PairwiseJudge


def test_smollm2_trains_through_the_switch_on_two_ranks(run):
    sampler = ["--model.sampler=VLLMSampler", "--model.sampler.cache_gib=0.5"]
    engines.train_smol_through_the_switch(run, *sampler, "--trainer.devices=2")


def test_smollm2_trains_through_the_switch_against_a_server(serve, run):
    url = serve(engines.SMOL, str(engines.SMOL_DTYPE).removeprefix("torch."))
    engines.train_smol_through_the_switch(
        run, "--model.reference_sampler=VLLMServer", f"--model.reference_sampler.url={url}"
    )
    # So small a model is no judge. This shows only that a real server takes the calls and bills them.
    judge = PairwiseJudge(f"{url}/v1", engines.SMOL)
    judge.grade([Attempt("Paris.", answer, question="What is the capital of France?") for answer in ("Paris", "Rome")])
    counts = judge.take_counts()
    assert counts["judge/calls"] == 2 and counts["judge/tokens"] > 300
