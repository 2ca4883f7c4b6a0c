import subprocess
import sys
from pathlib import Path

import pytest
import torch

import toys

pytestmark = pytest.mark.slow

MIB_GAINED_OVER_NEW_SHAPES = """
import os, pathlib, torch
from crt_lightning.base.devices import prepare_device
from crt_lightning.models.products import product

prepare_device(torch.device("cpu"))
weight = torch.zeros(256, 256)

def mib_after(sizes):
    for rows in sizes:
        product(torch.zeros(rows, 256), weight)
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

before = mib_after(range(900, 800, -1))
print(mib_after(range(800, 0, -1)) - before)
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the process's memory as Linux gives it")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_memory_does_not_grow_with_the_number_of_batch_shapes():
    script = [sys.executable, "-c", MIB_GAINED_OVER_NEW_SHAPES]
    printed = subprocess.check_output(script, env=toys.clean_environment, text=True)
    assert float(printed.split()[-1]) < 50
