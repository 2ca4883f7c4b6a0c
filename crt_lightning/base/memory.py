"""How much memory a device has, and how much of it is free. On a CPU a container's or a job's limit counts."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
import torch

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller that /proc names, which is none in version 2: the limit, and the counts of what cannot be evicted.
_CONTROLLERS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


class Memory(NamedTuple):
    free: int
    whole: int


def memory_of(device: torch.device) -> Memory:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return Memory(*torch.cuda.mem_get_info(device))
    host = psutil.virtual_memory()
    frees, wholes = zip((host.available, host.total), *_limits(), strict=True)
    return Memory(min(frees), min(wholes))


def _limits() -> Iterator[Memory]:
    """Of this process's control group, and of each above it."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CONTROLLERS:
            continue
        (limit_file, pinned), group = _CONTROLLERS[controller], PurePosixPath(path.lstrip("/"))
        for folder in (_GROUPS / controller / each for each in (group, *group.parents)):
            if (folder / limit_file).is_file() and (limit := (folder / limit_file).read_text().strip()).isdigit():
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield Memory(max(int(limit) - sum(int(counts.get(name, 0)) for name in pinned), 0), int(limit))
