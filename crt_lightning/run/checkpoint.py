"""The checkpoint format, version 2.

step-N/
    *.distcp, .metadata     weights and optimiser state, in PyTorch's distributed format
    meta.pt                 the format version, the settings, the step, each callback's state and the other files'
                            checksums. It is a zip archive, and so has checksums of its own.
    reference.safetensors   the trainable weights of the Stage II reference, whole
    model/                  the model's side files and the layout of its tensors, for `export`

Where meta.pt says `adapters_only`, the frozen weights are left out, and `fingerprint` tells the model that has them.
With `model.staleness`, its `drawn_ahead` holds the next step's responses. Version 1 had every weight and no checksums.
"""

import copyreg
import io
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import is_dataclass
from enum import EnumType
from pathlib import Path, PosixPath
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.checkpoint.planner import ReadItem

from crt_lightning.base.console import status, warn
from crt_lightning.base.devices import memory_shortage
from crt_lightning.base.errors import DISK_ADVICE, CRTError, require
from crt_lightning.base.files import checksum
from crt_lightning.base.ranks import in_shares, on_first_rank
from crt_lightning.data.trained import TRAINED_FILE, TrainedQuestions
from crt_lightning.models.architecture import fingerprint, untied_state
from crt_lightning.models.products import as_stored
from crt_lightning.models.source import Additions, ModelSource
from crt_lightning.run.config import migrated, settings_of
from crt_lightning.run.folder import RunFolder
from crt_lightning.settings.run import RunSettings

FORMAT_VERSION = 2
_METADATA = "meta.pt"
_REFERENCE = "reference.safetensors"
MODEL_FOLDER = "model"
_POLICY_PREFIX = "state_dict.policy."
_FAILURES = (OSError, EOFError, UnpicklingError, SafetensorError, dcp.CheckpointException)
_INDEX_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_VALUE_MODULES = ("torch", "torch.serialization", "pathlib", "pathlib._local")
# The last is the function by which torch has told pickle to rebuild a layout.
_VALUE_MAKERS = (torch.Size, PosixPath, copyreg.dispatch_table[torch.layout](torch.strided)[0])


class Damaged(CRTError):
    """A checkpoint is not as it was written."""


def write_extras(folder: Path, source: ModelSource, additions: Additions, reference: dict[str, Tensor]) -> None:
    source.save_description(folder / MODEL_FOLDER, additions)
    if reference:
        save_file(reference, folder / _REFERENCE)


def write_metadata(folder: Path, metadata: dict[str, Any]) -> None:
    """This comes last. The ranks share the reading of the other files."""
    names = on_first_rank(lambda: sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()))
    checksums = dict(zip(names, in_shares(lambda share: _checksums(folder, share), names), strict=True))
    contents = metadata | {"format_version": FORMAT_VERSION, "checksums": checksums}
    on_first_rank(lambda: torch.save(contents, folder / _METADATA))


def read_metadata(folder: Path) -> dict[str, Any]:
    """Everything in a checkpoint but the tensors. Call it before reading those: it checks that they run no code."""
    if not (folder / _METADATA).is_file():
        raise Damaged(f"{folder} is not a checkpoint: expected a folder that holds {_METADATA}")
    try:
        with zipfile.ZipFile(folder / _METADATA) as archive:  # torch does not check what it reads
            require(archive.testzip() is None, "a checksum differs")
        metadata = torch.load(folder / _METADATA, map_location="cpu", weights_only=True)
    except Exception as error:  # damage shows under many names
        raise Damaged(f"the checkpoint {folder} is damaged: {_METADATA} cannot be read") from error
    version = metadata.get("format_version")
    require(version in (1, 2), f"{folder} has checkpoint format {version}; this release reads only 1 and 2")
    with reading(folder):
        require_only_data(folder)
    return metadata | {"config": migrated(metadata["config"])}


def settings_in(folder: Path) -> RunSettings:
    return settings_of(read_metadata(folder)["config"], folder.absolute().parent.parent)


def verify(folder: Path) -> None:
    """Reads every file. Without checksums, all that can be found is a file that is missing or cut short."""
    status(f"checking {folder}")
    metadata = read_metadata(folder)
    expected = metadata.get("checksums", {})
    with reading(folder):
        found = dict(zip(expected, _checksums(folder, expected), strict=True))
        wrong = [name for name in expected if found[name] != expected[name]]
        for part in dcp.FileSystemReader(folder).read_metadata().storage_data.values():
            if (folder / part.relative_path).stat().st_size < part.offset + part.length:
                wrong.append(part.relative_path)
        if metadata["reference_step"]:
            safe_open(folder / _REFERENCE, "pt")
    if wrong:
        raise Damaged(f"the checkpoint {folder} is damaged: {wrong[0]} is not as it was written")


def newest_sound(run: RunFolder, check: Callable[[Path], object] = verify) -> Path | None:
    """It says which newer ones are damaged. None if the run has no checkpoint."""
    checkpoints, failures = list(run.saved("checkpoints").values()), []
    for folder in reversed(checkpoints):
        try:
            check(folder)
        except Damaged as error:
            failures.append(str(error))
        else:
            for failure in failures:
                warn(f"{failure}. Going back to {folder.name}")
            return folder
    require(not failures, "\n  ".join([f"no checkpoint in {run.path} is whole:", *failures]))
    return None


def sound_checkpoint(location: Path) -> Path:
    """`location` is a checkpoint, or a run's folder."""
    if found := newest_sound(RunFolder(location)):
        return found
    verify(location)
    return location


def _checksums(folder: Path, names: Iterable[str]) -> list[str]:
    def checksum_of(name: str) -> str:
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise OSError(f"it names a file outside itself, {name}")
        return checksum(folder / name)

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(checksum_of, names))


def ranks_that_wrote(folder: Path) -> int:
    """Each rank writes a shard of its own."""
    return len(list(folder.glob("__*_0.distcp")))


def read_reference(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / _REFERENCE)


def trained_questions_in(*places: Path) -> TrainedQuestions:
    """Each place is a model's folder, a checkpoint or a run."""
    folders = [each for place in places for each in (place, *RunFolder(place).saved("checkpoints").values())]
    return TrainedQuestions.in_files(each / inner / TRAINED_FILE for each in folders for inner in ("", MODEL_FOLDER))


def read_policy(
    folder: Path, trust_remote_code: bool, base_model: str | None = None
) -> tuple[ModelSource, dict[str, Tensor]]:
    """The whole policy in one process, from any number of shards, without the optimiser's state.

    `base_model` says where the weights under any adapters now are.
    """
    metadata = read_metadata(folder)
    with reading(folder):
        entries: dict[str, Any] = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        state = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if key.startswith(_POLICY_PREFIX)
        }
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    weights = {key.removeprefix(_POLICY_PREFIX): value for key, value in state.items()}
    if metadata.get("adapters_only"):
        name = base_model or str(settings_in(folder).model.name)
        try:
            base = original_model(ModelSource(name, trust_remote_code), metadata)
        except CRTError as error:
            advice = f"{folder} holds only adapters, and needs its base model. --base_model says where that is"
            raise CRTError(f"{advice}. {error}") from error
        adapted = {key.partition(".lora_")[0] for key in weights if ".lora_" in key}
        for key, weight in untied_state(base).items():
            layer, _, part = key.rpartition(".")
            weights.setdefault(f"{layer}.base_layer.{part}" if layer in adapted else key, as_stored(weight))
    return ModelSource(str(folder / MODEL_FOLDER), trust_remote_code), weights


def original_model(source: ModelSource, metadata: dict[str, Any]) -> torch.nn.Module:
    model = source.load_compact(torch.float32)
    require(fingerprint(model) == metadata["fingerprint"], f"{source.name} is not the model that the run began with")
    return model


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (*_FAILURES, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        if memory_shortage(error):
            raise  # it has advice of its own
        cause = _cause(error)
        raise CRTError(f"cannot write {folder}; earlier checkpoints are intact. {cause}\n{DISK_ADVICE}") from error


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is disabled")
            yield
    except _FAILURES as error:
        raise Damaged(f"the checkpoint {folder} is damaged. {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    """The last line: a CheckpointException's text is a whole traceback."""
    return str(error).strip().rpartition("\n")[2]


class _IndexUnpickler(pickle.Unpickler):
    """The index is made of records and enumerations. They are known by their kind, since torch's names may change."""

    def find_class(self, module: str, name: str) -> Any:
        if module in (*_INDEX_MODULES, *_VALUE_MODULES) and "." not in name:
            found = super().find_class(module, name)
            is_record = (is_dataclass(found) or isinstance(found, EnumType)) and found.__module__ in _INDEX_MODULES
            if is_record or isinstance(found, torch.dtype) or any(found is maker for maker in _VALUE_MAKERS):
                return found
        raise pickle.UnpicklingError(f"Its index would run {module}.{name}")


class _DataOnlyPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        try:
            torch.load(value, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise pickle.UnpicklingError(f"{read_item.dest_index.fqn} is not plain data") from error


def require_only_data(folder: Path) -> None:
    """PyTorch reads the index, and each entry that is not a tensor, with an unrestricted pickle.

    This reads them first, with limits, and raises UnpicklingError or CheckpointException if one could run code.
    """
    with (folder / ".metadata").open("rb") as file:
        try:
            entries = _IndexUnpickler(file).load().state_dict_metadata
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, MemoryError) as error:
            raise pickle.UnpicklingError(f"Its index cannot be read: {error}") from error
    others = {key: io.BytesIO() for key, entry in entries.items() if isinstance(entry, dcp.BytesStorageMetadata)}
    dcp.load(others, checkpoint_id=folder, planner=_DataOnlyPlanner(flatten_state_dict=False), no_dist=True)
