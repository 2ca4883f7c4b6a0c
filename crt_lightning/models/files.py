"""How a model lies on disk, so that an export can lie in the same way and be served by whatever served the original.

Transformers renames, fuses and drops tensors as it loads them. So a checkpoint keeps, in model/layout/:

    tensors.json            the format version, and each stored tensor's file, shape and type
    untrained.safetensors   the stored tensors that the trained model does not hold, such as a vision encoder's
"""

import copy
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from importlib import import_module
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from crt_lightning.base.console import tracked
from crt_lightning.base.errors import require
from crt_lightning.models.architecture import tied_weights, untied_state

Weights = Iterable[tuple[str, Tensor]]

SIDE_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "*.md", "tokenizer.*", "LICEN*", "NOTICE*"]
NOT_SIDE_FILES = [".*", "*.index.json", "trainer_state.json"]
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_FURTHER_TEMPLATES = "additional_chat_templates"
_FORMAT_VERSION = 1
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TENSORS, _UNTRAINED = "layout/tensors.json", "layout/untrained.safetensors"


def side_files(folder: Path) -> dict[str, bytes]:
    """All but the weights: configs, the tokenizer, chat templates, processors, code and licences."""
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in (*folder.iterdir(), *folder.glob(f"{_FURTHER_TEMPLATES}/*"))
        if path.is_file() and _matches(path.name, SIDE_FILES) and not _matches(path.name, NOT_SIDE_FILES)
    }


def write_side_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The contents of a config.json, in which nothing else is changed. Older readers know only `torch_dtype`."""
    name = str(dtype).removeprefix("torch.")

    def changed(part: dict[str, Any]) -> dict[str, Any]:
        inner = {key: changed(value) for key, value in part.items() if isinstance(value, dict)}
        return part | inner | {key: name for key in ("dtype", "torch_dtype") if part.get(key)}

    return changed(config) | ({} if config.get("torch_dtype") else {"dtype": name})


class _Stored(NamedTuple):
    file: str
    shape: list[int]
    dtype: str

    @property
    def itemsize(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) // 8 if bits else 1  # BOOL names no size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


def blank_model(
    skeleton: PreTrainedModel, shapes: Mapping[str, Any], dtype: torch.dtype, **how: Any
) -> PreTrainedModel:
    """As if loaded from tensors of these names and shapes. They take no memory, and only its buffers have values."""
    blanks = {name: torch.zeros((), dtype=dtype).expand(shape) for name, shape in shapes.items()}
    return model_from(skeleton, blanks, dtype, **how)


def model_from(skeleton: PreTrainedModel, state: dict[str, Tensor], dtype: torch.dtype, **how: Any) -> PreTrainedModel:
    """Transformers renames the tensors as it would those of files, and drops any that this class has no use for."""
    with _errors_only():
        return type(skeleton).from_pretrained(
            None, config=copy.deepcopy(skeleton.config), state_dict=state, dtype=dtype, use_kernels=False, **how
        )


class FileLayout:
    """The names and files of a model's stored tensors, and the way to them from its weights in memory."""

    def __init__(self, skeleton: PreTrainedModel, stored: dict[str, _Stored]) -> None:
        self._stored, self._tied = stored, tied_weights(skeleton)
        self._prefix = f"{skeleton.base_model_prefix}."
        # Transformers does not export this function, so a model must be able to load without it.
        self._revert = import_module("transformers.core_model_loading").revert_weight_conversion
        # A model remembers which conversions its loading needed, and only those must be undone.
        self._model = blank_model(skeleton, {name: entry.shape for name, entry in stored.items()}, torch.bfloat16)
        self._model.to("meta")
        self.untrained: dict[str, Tensor] = {}

    @classmethod
    def of_model(cls, folder: Path, files: Iterable[str], skeleton: PreTrainedModel) -> "FileLayout":
        """Raises LookupError if a weight cannot be traced to a stored tensor, whose old values an export would keep."""
        stored: dict[str, _Stored] = {}
        for file in files:
            with safe_open(folder / file, "pt") as tensors:
                slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118  (it is no dict)
                stored |= {name: _Stored(file, each.get_shape(), each.get_dtype()) for name, each in slices.items()}
        layout, state = cls(skeleton, stored), skeleton.state_dict()
        traced, shared = (
            dict(layout.as_stored((name, weight) for name, weight in state.items() if name in names))
            for names in (state, {*layout._tied, *layout._tied.values()})
        )
        # Of a tied weight's names, any one may be stored.
        lost = traced.keys() - stored.keys() - (set() if shared.keys().isdisjoint(stored) else shared.keys())
        if lost:
            raise LookupError(f"its files have no {min(lost)}")
        for name in stored.keys() - traced.keys():
            with safe_open(folder / stored[name].file, "pt") as tensors:
                layout.untrained[name] = tensors.get_tensor(name).clone()
        return layout

    @staticmethod
    def is_described_in(folder: Path) -> bool:
        return (folder / _TENSORS).is_file()

    @classmethod
    def from_description(cls, folder: Path, skeleton: PreTrainedModel) -> "FileLayout":
        description = json.loads((folder / _TENSORS).read_bytes())
        version = description["format_version"]
        require(version == _FORMAT_VERSION, f"{folder / _TENSORS} has format {version}; this release reads only 1")
        layout = cls(skeleton, {name: _Stored(*entry) for name, entry in description["tensors"].items()})
        with safe_open(folder / _UNTRAINED, "pt") as tensors:
            layout.untrained.update({name: tensors.get_tensor(name) for name in tensors.keys()})  # noqa: SIM118
        return layout

    def describe(self, folder: Path) -> None:
        description = {"format_version": _FORMAT_VERSION, "tensors": self._stored}
        write_side_files(folder, {_TENSORS: json.dumps(description).encode()})
        save_file(self.untrained, folder / _UNTRAINED)

    def as_stored(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """Weights in their stored names and shapes. A block is converted at a time, since some fuse several."""
        for _, block in groupby(weights, lambda entry: re.split(r"(?<=\.\d)(\d*)\.", entry[0])[:2]):
            for name, weight in self._revert(self._model, dict(block)).items():
                # Loading adds a prefix to GPT-2's names and drops one from Llama 4's, and remembers neither.
                spellings = (name, name.removeprefix(self._prefix), f"language_model.{name}")
                yield next((each for each in spellings if each in self._stored), name), weight

    @property
    def dtype(self) -> torch.dtype:
        """Of most of the stored values."""
        values: Counter[torch.dtype] = Counter()
        for entry in self._stored.values():
            values[_FLOATS.get(entry.dtype, torch.float32)] += math.prod(entry.shape)
        return values.most_common(1)[0][0]

    def read(self, folder: Path, load: Callable[[torch.dtype], PreTrainedModel]) -> dict[str, Tensor]:
        """Each weight as exactly as it is stored, and in memory of its own, so that the files may then change.

        `load` maps the files without reading them, and rearranges what the model holds in another shape.
        """
        for dtype in (self.dtype, torch.float32):
            weights = untied_state(load(dtype))
            names = {id(weight): name for name, weight in weights.items()}
            traced = {name: names.get(id(weight)) for name, weight in self.as_stored(weights.items())}
            rearranged = [self._stored[name] for name, own in traced.items() if not own and name in self._stored]
            if all(_FLOATS.get(entry.dtype, dtype) == dtype for entry in rearranged):
                break
        whole = [(name, own) for name, own in traced.items() if own and name in self._stored]
        for name, own in tracked(whole, "loading the model", lambda entry: self._stored[entry[0]].nbytes):
            # A mapping for each tensor, or the files' pages would count as a second copy until the last was read.
            with safe_open(folder / self._stored[name].file, "pt") as tensors:
                weights[own] = tensors.get_tensor(name).clone()
        return weights

    def write(self, folder: Path, weights: Weights, dtype: torch.dtype) -> None:
        """Write the original's files, with these weights in place of those that they came from, one at a time."""
        usual = Counter(entry.dtype for entry in self._stored.values()).most_common(1)[0][0]
        wanted, entries = next(name for name in _FLOATS if _FLOATS[name] == dtype), {}
        for name, entry in self._stored.items():
            # What the makers singled out for float32, such as a router's bias, stays so.
            is_kept = entry.dtype not in _FLOATS or entry.dtype == "F32" != usual
            entries[name] = _Stored(Path(entry.file).name, entry.shape, entry.dtype if is_kept else wanted)
        _write_tensors(folder, entries, chain(self.untrained.items(), self.as_stored(self._with_ties(weights))))
        if {entry.file for entry in self._stored.values()} != {SINGLE_FILE}:
            size, files = sum(each.nbytes for each in entries.values()), {name: entries[name].file for name in entries}
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def _with_ties(self, weights: Weights) -> Weights:
        """If the files hold a head that differs from the embedding, loading unties them, whatever the config says."""
        waiting = dict(self._tied)
        firsts: dict[str, Tensor] = {}
        for name, weight in weights:
            waiting.pop(name, None)
            firsts |= {name: weight} if name in waiting.values() else {}
            yield name, weight
        yield from ((name, firsts[first]) for name, first in waiting.items())


def _write_tensors(folder: Path, entries: Mapping[str, _Stored], tensors: Weights) -> None:
    """Safetensors files, filled as the tensors come. The library can only write a file whose tensors all exist."""
    with ExitStack() as opened:
        places: dict[str, tuple[BinaryIO, int]] = {}
        for name in {entry.file for entry in entries.values()}:
            header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
            # With the widest types first, every tensor is aligned.
            own = sorted(
                (each for each in entries if entries[each].file == name), key=lambda key: -entries[key].itemsize
            )
            ends = list(accumulate((entries[each].nbytes for each in own), initial=0))
            for each, span in zip(own, pairwise(ends), strict=True):
                header[each] = {"dtype": entries[each].dtype, "shape": entries[each].shape, "data_offsets": span}
            text = json.dumps(header).encode()
            text += b" " * (-len(text) % 8)
            file: BinaryIO = opened.enter_context((folder / name).open("wb"))
            start = file.write(len(text).to_bytes(8, "little") + text)
            places |= {each: (file, start + begins) for each, begins in zip(own, ends, strict=False)}
        for name, tensor in tensors:
            if name in places:  # of a tied weight's names, only one may be stored
                file, place = places.pop(name)
                values = tensor.to("cpu", _FLOATS.get(entries[name].dtype, tensor.dtype)).contiguous()
                require(values.nbytes == entries[name].nbytes, f"cannot export {name}: its size is not the original's")
                file.seek(place)
                file.write(values.view(-1).view(torch.uint8).numpy().data)
        require(not places, f"cannot export: the model has no {min(places, default='')}")


@contextmanager
def _errors_only() -> Iterator[None]:
    """Transformers has reported the same tensors already, when the weights were loaded."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
