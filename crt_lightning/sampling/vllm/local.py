"""vLLM servers that the run starts itself, restarts if they die, and stops when it ends in any way."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

import torch

from crt_lightning.base.console import status, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.ranks import on_every_rank, on_first_rank
from crt_lightning.base.routes import UNIX
from crt_lightning.base.text import printable
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import CPU_CACHE_BYTES
from crt_lightning.sampling.vllm.adapters import room_for
from crt_lightning.sampling.vllm.connection import Connection
from crt_lightning.sampling.vllm.roster import Roster
from crt_lightning.sampling.vllm.server import ServerPool
from crt_lightning.sampling.vllm.terms import (
    ENVIRONMENT,
    MOST_SEQUENCES,
    PROBE_TOLERANCE,
    arguments_to_run,
    shared_arguments,
)

# The pipe closes when the trainer ends, even by SIGKILL. The shell then ends the server's whole process group.
_UNTIL_THE_PIPE_CLOSES = (
    'exec 3<&0; (trap "" TERM; cat <&3; kill -TERM 0; sleep 5; kill -KILL 0) & exec "$@" </dev/null'
)
# A server would take these for its own place in a distributed job.
_OF_THE_TRAINERS_JOB = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_", "TORCHELASTIC_")
_FIXED_FLAGS = ("--model", "--host", "--port", "--uds", "--dtype", "--logprobs-mode", "--tensor-parallel-size", "-tp")
_SECONDS_TO_START, _SECONDS_TO_STOP, _RESTARTS, _LOG_LINES = 3600, 10, 3, 12
_MOST_SEQUENCES_ON_A_CPU = 128  # vLLM's own default there


class LocalVLLMServers(ServerPool):
    """Starts vLLM servers on GPUs of this machine that the trainer does not use, and stops them with the run.

    Args:
        devices: The GPUs' numbers, counted as in trainer.devices. With no GPU, each number is a server on the CPU.
        tensor_parallel: The number of those GPUs that one server takes.
        server_args: Further flags for `vllm serve`, such as --max-num-seqs=256.
        timeout: Seconds to wait for one problem's responses, the server's queue included.
        retries: Further tries after a request fails.
        tolerance: The mean difference in log-probability that rounding may explain.
    """

    def __init__(
        self,
        devices: list[int],
        tensor_parallel: int = 1,
        server_args: list[str] | None = None,
        timeout: float = 1800.0,
        retries: int = 1,
        tolerance: float = PROBE_TOLERANCE,
    ) -> None:
        super().__init__(None, timeout, retries, tolerance, MOST_SEQUENCES)
        are_gpus = devices and min(devices) >= 0 and len(set(devices)) == len(devices)
        require(are_gpus, "the sampler's devices must list the numbers of different GPUs, such as [2, 3]")
        require(
            tensor_parallel >= 1 and len(devices) % tensor_parallel == 0,
            f"the sampler's {len(devices)} devices cannot be split into servers of {tensor_parallel}",
        )
        self._devices, self._each, self._flags = devices, tensor_parallel, server_args or []
        fixed = [flag for flag in self._flags if flag.partition("=")[0].replace("_", "-") in _FIXED_FLAGS]
        require(not fixed, f"the sampler's server_args cannot set {', '.join(fixed)}")
        self.places = [f"device {number}" for number in devices]
        self._processes: list[_ServerProcess] = []  # on the first rank

    def check(self, model: ModelSource) -> None:
        require(find_spec("vllm"), "LocalVLLMServers needs vLLM: install this package with its `vllm` extra")

    def start(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        hosts, taken = zip(*on_every_rank(lambda: (socket.gethostname(), device.index or 0)), strict=True)
        default = MOST_SEQUENCES if device.type == "cuda" else _MOST_SEQUENCES_ON_A_CPU
        self._max_num_seqs = _max_num_seqs_in(self._flags) or default

        def launch() -> list[str]:
            require(len(set(hosts)) == 1, "LocalVLLMServers serves one machine. For several, use VLLMServer")
            shares = self._gpus(set(taken)) if device.type == "cuda" else [""] * (len(self._devices) // self._each)
            flags = [*self._own_flags(model, dtype, device), *self._flags]
            self._processes = [_ServerProcess(gpus, flags) for gpus in shares]
            return [process.url for process in self._processes]

        self.close()
        self._roster = Roster([self._connect(url) for url in on_first_rank(launch)])
        on_first_rank(lambda: self._wait_for(self._roster.servers))
        on_every_rank(lambda: self._check_servers(model))
        super().start(model, dtype, device)

    def fingerprint(self) -> str:
        return " ".join([super().fingerprint(), *self._flags])

    def close(self) -> None:
        super().close()
        processes, self._processes = self._processes, []
        for process, server in zip(processes, self._roster.servers, strict=False):
            # Its engine can die well before its process does.
            if server in self._roster.live and not server.is_healthy():
                warn(f"the server at {process.url} has failed. {process.last_words()}")
        for process in processes:
            process.ask_to_stop()
        for process in processes:
            process.clean_up()

    def _welcome_back(self) -> None:
        pairs = zip(self._processes, self._roster.servers, strict=True)
        restarted = [server for process, server in pairs if process.restart_if_dead()]
        if others := [server for server in self._roster.live if server not in restarted]:
            self._roster.set_live([server.url for server in others])
        else:
            self._wait_for(restarted)
        super()._welcome_back()

    def _restart(self, server: Connection) -> None:
        self._processes[self._roster.servers.index(server)].restart("may be stuck in a failed transfer")
        self._wait_for([server])

    def _wait_for(self, servers: list[Connection]) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        for process, server in zip(self._processes, self._roster.servers, strict=True):
            while server in servers and not server.is_healthy():
                status(f"starting vLLM at {process.url}; its log is {process.log}")
                if process.has_died or time.monotonic() > deadline:
                    raise CRTError(f"a vLLM server did not start. {process.last_words()}")
                time.sleep(0.5)

    def _gpus(self, taken: set[int]) -> list[str]:
        """Each server's CUDA_VISIBLE_DEVICES."""
        count = torch.cuda.device_count()
        require(max(self._devices) < count, f"the sampler's devices: this machine has GPUs 0 to {count - 1}")
        shared = sorted(taken & set(self._devices))
        require(not shared, f"GPUs {shared} are both the trainer's and the sampler's. Lower trainer.devices")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        names = [visible[number].strip() for number in self._devices]
        return [",".join(names[first : first + self._each]) for first in range(0, len(names), self._each)]

    def _own_flags(self, model: ModelSource, dtype: torch.dtype, device: torch.device) -> list[str]:
        arguments = shared_arguments(model, device) | arguments_to_run(model, device)
        arguments |= {"model": model.location_with_weights(), "dtype": str(dtype).removeprefix("torch.")}
        arguments |= {"logprobs_mode": "processed_logprobs", "generation_config": "vllm"}
        arguments |= {"tensor_parallel_size": self._each, "max_num_seqs": self._max_num_seqs}
        if device.type == "cuda":  # the rest of the card is room to take weights
            arguments |= {"gpu_memory_utilization": 0.85, "weight_transfer_config": '{"backend": "nccl"}'}
        else:
            arguments["kv_cache_memory_bytes"] = CPU_CACHE_BYTES
        if self.offered_adapter:
            arguments |= {"enable_lora": True} | room_for(self.offered_adapter)
        return [_flag(name.replace("_", "-"), value) for name, value in arguments.items()]


class _ServerProcess:
    """Its log is kept only if it has failed.

    Whoever can connect to it can run its workers' methods, and an API key does not cover those routes. So it listens on
    a Unix socket, in a folder that only this user can enter.
    """

    def __init__(self, gpus: str, flags: list[str]) -> None:
        folder = Path(mkdtemp(prefix="crt-vllm-"))
        self._socket, self.log = folder / "http", folder / "server.log"
        self.url = f"{UNIX}{self._socket}"
        server = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", *flags]
        self._command = ["sh", "-c", _UNTIL_THE_PIPE_CLOSES, "sh", *server, f"--uds={self._socket}"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_TRAINERS_JOB)}
        needed = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "CUDA_VISIBLE_DEVICES": gpus}
        self._environment, self._restarts, self._keeps_log = ENVIRONMENT | inherited | needed, 0, False
        self._launch()

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None

    def last_words(self) -> str:
        self._keeps_log = True
        text = self.log.read_text(errors="replace")
        # Each process that an error passes through repeats it.
        lines = [*dict.fromkeys(re.findall(r"\w*(?:[Ee]rror|Exception): .*", text))] or text.splitlines()
        quoted = (f"{line:.400}" for line in lines[-_LOG_LINES:])
        return printable("\n  ".join([f"From its log, {self.log}:", *quoted]))

    def restart_if_dead(self) -> bool:
        if restarts := self.has_died and self._restarts < _RESTARTS:
            self._restarts += 1
            self.restart("has died")
        return restarts

    def restart(self, reason: str) -> None:
        self._keeps_log = True
        warn(f"the server at {self.url} {reason}, and is being started again. Its log is {self.log}")
        self.ask_to_stop()
        self._signal(signal.SIGKILL)  # its workers may be stuck, or have outlived it
        self._process.wait()
        self._launch()

    def ask_to_stop(self) -> None:
        self._keeps_log |= self.has_died
        assert self._process.stdin
        self._process.stdin.close()
        self._signal(signal.SIGTERM)  # a forked process may still hold the pipe

    def clean_up(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_STOP)
        self._signal(signal.SIGKILL)
        if not self._keeps_log:
            shutil.rmtree(self.log.parent, ignore_errors=True)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _launch(self) -> None:
        self._socket.unlink(missing_ok=True)  # a server that was killed leaves it, and the next could not bind
        # In a session of its own, Ctrl-C does not reach it, and the trainer can finish its step.
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
                umask=0o077,  # its processes talk through further sockets, in the shared temporary folder
            )


def _max_num_seqs_in(flags: list[str]) -> int | None:
    """As in vLLM, the last one counts, and its value may be the next word."""
    values = re.findall(r"--max[-_]num[-_]seqs[= ](\d+)", " ".join(flags))
    return int(values[-1]) if values else None


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"
