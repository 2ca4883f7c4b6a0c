"""The ports that a run opens."""

import re

import psutil
import pytest
import torch.distributed as dist

import toys
from crt_lightning.base.ranks import rank
from crt_lightning.sampling import TorchSampler

pytestmark = pytest.mark.slow


class ShowsStore(TorchSampler):
    def start(self, model, dtype, device):
        super().start(model, dtype, device)
        store = dist.group.WORLD.get_group_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        sockets = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        addresses = [each.laddr.ip for each in sockets if each.laddr.port == getattr(store, "port", None)]
        if not rank():
            print(f"listens on {addresses}", flush=True)


@pytest.mark.parametrize(
    ("command", "ranks", "expected"), [("fit", 1, "[]"), ("fit", 2, "['127.0.0.1']"), ("evaluate", 2, "['127.0.0.1']")]
)
def test_the_store_of_one_machines_ranks_is_off_the_network(command, ranks, expected, toy_config, run):
    sampler = f"{__name__}.ShowsStore"
    if command == "fit":
        flags = [f"--config={toy_config}", f"--trainer.default_root_dir={run}", "--trainer.max_steps=1"]
        flags += [f"--trainer.devices={ranks}", f"--model.sampler={sampler}"]
    else:
        flags = [toy_config.with_name("model"), f"--benchmarks={toy_config.with_name('val.jsonl')}", f"--out={run}"]
        flags += ["--samples=1", "--max_tokens=4", "--accelerator=cpu", f"--devices={ranks}", f"--sampler={sampler}"]
    status, output = toys.run_forked(command, *flags, ranks=ranks)
    assert status == 0, output
    assert re.findall("listens on (.*)", output) == [expected]
