"""Stands in for NCCL under vLLM's real transfer engine, in the trainer and in a server. Tensors go by TCP."""

from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_engine


class Group:
    def __init__(self, meeting, rank):
        self.group = StatelessProcessGroup.create(meeting.master_address, meeting.master_port, rank, meeting.world_size)

    def destroy(self):
        del self.group


def produce(iterator, group, src, post_iter_func, **_):
    for item in iterator:
        group.group.broadcast_obj(post_iter_func(item).clone(), src)


def consume(iterator, group, src, post_unpack_func, **_):
    for name, (shape, dtype) in iterator:
        weight = group.group.broadcast_obj(None, src)
        assert (list(weight.shape), weight.dtype) == (list(shape), dtype)
        post_unpack_func([(name, weight)])


nccl_engine.open_trainer_endpoint = lambda meeting: Group(meeting, 0)
nccl_engine.worker_init_process_group = lambda meeting, parallel: Group(meeting, meeting.rank_offset + parallel.rank)
nccl_engine.packed_nccl_broadcast_producer, nccl_engine.packed_nccl_broadcast_consumer = produce, consume


class Extension:
    """Naming it makes a server's worker import this file."""
