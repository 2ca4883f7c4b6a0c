"""PyTorch reads parts of a distributed checkpoint with an unrestricted pickle. This reads them first, with limits."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import BytesStorageMetadata

_DESCRIPTIONS = (
    "BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties",
    "TensorStorageMetadata", "_MEM_FORMAT_ENCODING",
)  # fmt: skip
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": _DESCRIPTIONS,
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"Its index would run {module}.{name}")
        return super().find_class(module, name)


def require_only_data(folder: Path) -> None:
    """Raises UnpicklingError if the index, or an entry that is not a tensor, could run code."""
    with (folder / ".metadata").open("rb") as file:
        index = _IndexUnpickler(file).load()
    for key, place in index.storage_data.items():
        if isinstance(index.state_dict_metadata[key.fqn], BytesStorageMetadata):
            if place.transform_descriptors:
                raise pickle.UnpicklingError(f"{key.fqn} is stored in a form that cannot be checked")
            with (folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                try:
                    torch.load(io.BytesIO(file.read(place.length)), weights_only=True)
                except (pickle.UnpicklingError, RuntimeError) as error:
                    raise pickle.UnpicklingError(f"{key.fqn} is not plain data") from error
