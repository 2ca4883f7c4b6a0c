"""Tests against a real vLLM engine. `make test-vllm` builds their environment and runs them."""

import os
import platform
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
import torch
import urllib3

import engines
import toys


@pytest.fixture(scope="session", autouse=True)
def engine_can_run():
    if not find_spec("vllm"):
        pytest.fail("vLLM is not installed here: run these tests with `make test-vllm`")
    if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("vLLM's CPU kernels need AVX2 or AVX-512, and this processor has neither")


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts a server for a model and gives its address. It ends with the test module."""
    processes = []

    def serve(model, dtype, *flags):
        port, log = toys.free_port(), tmp_path_factory.mktemp("server") / "log"
        # The CPU build's `vllm serve` command does not start, and its module does.
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", f"--model={model}"]
        command += ["--host=127.0.0.1", f"--port={port}", f"--dtype={dtype}", "--max-model-len=512", "--enforce-eager"]
        command += [f"--kv-cache-memory-bytes={2**29}", "--logprobs-mode=processed_logprobs", *flags]
        environment = toys.clean_environment | engines.ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}
        environment["PYTHONPATH"] = str(toys.TESTS / "vllm_engine")
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        with log.open("w") as output:
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
        processes.append(process)
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
        while process.poll() is None and time.monotonic() < deadline:
            try:
                urllib3.request("GET", f"{url}/health", retries=False)
                serve.processes[url] = process
                return url
            except urllib3.exceptions.HTTPError:
                time.sleep(0.5)
        pytest.fail(f"the server did not start:\n{log.read_text()}")

    serve.processes = {}
    yield serve
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
