"""Lightning's FSDP2 strategy, with our checkpoints."""

from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.distributed import _init_dist_connection
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from crt_lightning.base.errors import require
from crt_lightning.base.files import atomic_folder
from crt_lightning.base.ranks import on_every_rank, on_first_rank
from crt_lightning.models.lora import frozen_under_adapters
from crt_lightning.run.checkpoint import read_metadata, read_reference, reading, write_extras, write_metadata, writing
from crt_lightning.run.rendezvous import store_on_loopback


class ShardedStrategy(ModelParallelStrategy):
    """FSDP2 on one device too, so that there is one checkpoint format."""

    def __init__(self, timeout: timedelta) -> None:
        super().__init__(tensor_parallel_size=1, timeout=timeout)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.world_size  # Lightning's default is the number of nodes
        super().setup_environment()

    def _setup_distributed(self) -> None:
        assert self.cluster_environment
        if self.world_size == 1:  # it has no rank to meet, so it needs no port. Lightning keeps a group that exists
            device = None if self.root_device.type == "cpu" else self.root_device
            arguments: dict[str, Any] = {"store": dist.HashStore(), "timeout": self._timeout, "device_id": device}
            _init_dist_connection(self.cluster_environment, self._get_process_group_backend(), **arguments)
        with store_on_loopback(self.cluster_environment):
            super()._setup_distributed()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        source = cast(Any, self.lightning_module).models.source
        reference, additions = checkpoint.pop("reference_weights"), checkpoint.pop("model_additions")
        weights, (optimizer,) = checkpoint.pop("state_dict"), checkpoint.pop("optimizer_states")
        sharded = {"state_dict": self._stored(weights, checkpoint), "optimizer_0": optimizer}
        with writing(Path(filepath)), ExitStack() as unfinished:
            folder = on_first_rank(lambda: unfinished.enter_context(atomic_folder(Path(filepath))))
            on_first_rank(lambda: write_extras(folder, source, additions, reference))
            on_every_rank(lambda: dcp.save(sharded, checkpoint_id=folder))
            write_metadata(folder, checkpoint)
            on_first_rank(unfinished.close)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        """Only the first rank has checked the files, so its choice of checkpoint holds."""
        folder = on_first_rank(lambda: Path(checkpoint_path))
        module, checkpoint = cast(Any, self.model), read_metadata(folder)
        require(
            checkpoint["fingerprint"] == module.models.fingerprint,
            "cannot resume: the original model has changed since the run began, or "
            f"{module.models.source.name} is not it",
        )
        with reading(folder):
            weights = self._stored(get_model_state_dict(module), checkpoint)
            dcp.load({"state_dict": weights}, checkpoint_id=folder)
            module.load_state_dict(weights, strict=False)
            for optimizer in self.optimizers:  # there is none in validation
                state = {"optimizer_0": get_optimizer_state_dict(module, optimizer)}
                dcp.load(state, checkpoint_id=folder)
                options = StateDictOptions(cpu_offload=True)
                set_optimizer_state_dict(module, optimizer, state["optimizer_0"], options=options)
            if checkpoint["reference_step"]:
                checkpoint["reference_weights"] = read_reference(folder)
        return checkpoint

    def _stored(self, weights: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
        left_out = frozen_under_adapters(cast(Any, self.model)) if checkpoint.get("adapters_only") else set()
        return {name: weight for name, weight in weights.items() if name not in left_out}
