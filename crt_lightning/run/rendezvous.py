"""Keeps the store through which one machine's ranks meet off the network, since it has no authentication."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist
from lightning.fabric.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.fabric.strategies import DDPStrategy

_LOOPBACK = "127.0.0.1"


@contextmanager
def store_on_loopback(cluster: ClusterEnvironment) -> Iterator[None]:
    """Start the process group inside this block.

    torch's store listens on all interfaces, whatever its address. But it shares a server that this process already
    has on the port, so one is opened first, on a socket of ours. Under torchrun the store is the launcher's.
    """
    store = None
    is_one_machine = isinstance(cluster, LightningEnvironment) and cluster.main_address == _LOOPBACK
    if is_one_machine and cluster.global_rank() == 0 and not dist.is_initialized():
        with suppress(OSError):  # an earlier group's server may still hold the port, and torch then shares that
            listener = socket.create_server((_LOOPBACK, cluster.main_port)).detach()
            store = dist.TCPStore(
                _LOOPBACK, cluster.main_port, is_master=True, multi_tenant=True, master_listen_fd=listener
            )
    yield
    del store  # the group now keeps the server alive


class LoopbackDDPStrategy(DDPStrategy):
    """Starts the ranks of an evaluation."""

    def setup_environment(self) -> None:
        assert self.cluster_environment
        with store_on_loopback(self.cluster_environment):
            super().setup_environment()
