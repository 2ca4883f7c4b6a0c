"""Finds, loads and saves Hugging Face models."""

import copy
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.utils import cached_file

from crt_lightning.base.console import DownloadStatus, warn
from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.memory import memory_of
from crt_lightning.models.architecture import assign, caps_attention, untied_state
from crt_lightning.models.conventions import Conventions
from crt_lightning.models.files import (
    INDEX,
    NOT_SIDE_FILES,
    SIDE_FILES,
    SINGLE_FILE,
    FileLayout,
    Weights,
    blank_model,
    model_from,
    side_files,
    with_dtype,
    write_side_files,
)
from crt_lightning.models.lora import ADAPTER_CONFIG, merge_adapter, names_multimodal_layers
from crt_lightning.models.products import Widened, as_stored
from crt_lightning.models.provenance import base_named, remove_local_details
from crt_lightning.models.tokenizer import load_tokenizer
from crt_lightning.settings.decoding import ServingSettings
from crt_lightning.testbed import model as testbed


@dataclass(frozen=True)
class Additions:
    """What a run puts into a saved model: a chat template in place of its own, and files. None leaves a file out."""

    chat_template: str | None = None
    files: Mapping[str, bytes | None] = field(default_factory=dict)

    def with_files(self, files: Mapping[str, bytes | None]) -> "Additions":
        return Additions(self.chat_template, {**self.files, **files})

    def applied_to(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        if self.chat_template:
            # Readers disagree on which of several templates wins, so only one is left.
            files = {name: each for name, each in files.items() if "chat_template" not in name}
            files["chat_template.jinja"] = self.chat_template.encode()
            if "chat_template" in (settings := json.loads(files.get("tokenizer_config.json", "{}"))):
                files["tokenizer_config.json"] = _as_json(settings | {"chat_template": self.chat_template})
        return {name: each for name, each in {**files, **self.files}.items() if each is not None}


NOTHING = Additions()


class ModelSource:
    """A Hub id, a folder or a testbed model's name. The config and the tokenizer are read without loading weights.

    A PEFT adapter stands for its base model with the adapter merged in.
    """

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code

    @cached_property
    def location(self) -> str:
        """The folder or Hub id of the whole model, which for an adapter is its base."""
        return self._base.location if self._base else self._own_location

    @cached_property
    def config(self) -> PreTrainedConfig:
        with self._explaining_failure():
            return AutoConfig.from_pretrained(self.location, trust_remote_code=self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self._base and not self.has_file("tokenizer_config.json"):
            tokenizer = copy.copy(self._base.tokenizer)
            if self.has_file("chat_template.jinja"):
                tokenizer.chat_template = (self.side_folder / "chat_template.jinja").read_text(encoding="utf-8")
            return tokenizer
        config = self.config
        with self._explaining_failure():
            return load_tokenizer(self._own_location, self.side_folder, config, self.trust_remote_code)

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The model's own, with every end token. It goes into exports, and is production's default."""
        with self._explaining_failure():
            if self.has_file("generation_config.json"):
                generation = GenerationConfig.from_pretrained(self._own_location)
            elif self._base:
                generation = copy.deepcopy(self._base.generation_config)
            else:
                generation = GenerationConfig.from_model_config(self.config)
        # Models name their end tokens in several places, which often disagree. Any of them ends a response.
        holders = (generation, self.config.get_text_config(), self.config, self.tokenizer)
        named = [getattr(holder, "eos_token_id", None) for holder in holders]
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        listed = dict.fromkeys(token for token in ids if token is not None)
        generation.eos_token_id = Conventions(self.tokenizer).end_tokens(listed)
        require(generation.eos_token_id, f"model.name: {self.name} names no end token, so no response could finish")
        return generation

    @property
    def own_decoding(self) -> ServingSettings:
        return ServingSettings.of_generation_config(self.generation_config.to_diff_dict())

    @property
    def end_tokens(self) -> list[int]:
        return cast(list[int], self.generation_config.eos_token_id)

    def load(self, dtype: torch.dtype) -> PreTrainedModel:
        if not self._base:
            return self.load_as(self._auto_class, dtype)
        skeleton = self.skeleton(dtype)
        self._require_room_to_merge(self._base, skeleton.num_parameters(), dtype)
        with self._explaining_failure():
            whole = AutoModelForImageTextToText if names_multimodal_layers(self._own_location) else self._auto_class
            adapted = merge_adapter(self._base.load_as(whole, torch.float32), self._own_location)
        state = untied_state(adapted)
        if whole is not self._auto_class and self.file_layout:  # it may have adapted the vision encoder too
            untrained = self.file_layout.untrained
            untrained.update({name: state[name] for name in untrained.keys() & state.keys()})
        return model_from(skeleton, state, dtype, **self._attention).requires_grad_()

    def _require_room_to_merge(self, base: "ModelSource", weights: int, dtype: torch.dtype) -> None:
        """Otherwise the kernel would kill the process without a word. Files in float32 can be mapped, and cost none."""
        widened, rounded = 4 * (base.published_dtype != torch.float32), dtype.itemsize * (dtype != torch.float32)
        needed, free = (widened + rounded) * weights, memory_of(torch.device("cpu")).free
        require(
            needed <= free,
            f"{self.name} is an adapter. Merging it takes {needed / 2**30:.1f} GiB of the host's memory, and "
            f"{free / 2**30:.1f} is free. Name a merged model, such as its run's export",
        )

    def load_compact(self, dtype: torch.dtype) -> PreTrainedModel:
        """The model, frozen, to compute in `dtype`. Matrices that were published in 16 bits take no more than that."""
        layout = None if self._base else self.file_layout
        if not layout or dtype not in (layout.dtype, torch.float32):
            return self.load(dtype).requires_grad_(False)
        return self.with_weights(layout.read(self.side_folder, self.load), dtype, compact=True)

    def exact_weights(self) -> dict[str, Tensor]:
        """In as few bits as lose nothing."""
        return {name: as_stored(weight) for name, weight in untied_state(self.load_compact(torch.float32)).items()}

    @property
    def published_dtype(self) -> torch.dtype:
        """What `load_compact` will hold, as far as the config tells. An adapter is merged in float32."""
        named = self.config.dtype or self.config.get_text_config().dtype
        return named if named in (torch.bfloat16, torch.float16) and not self._base else torch.float32

    def location_with_weights(self) -> str:
        if self.name in testbed.MODELS:
            testbed.teach_once(testbed.MODELS[self.name])
        return self.location

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """The model with no memory behind its weights."""
        config = self._config_for_use()
        vars(config).pop("quantization_config", None)
        with torch.device("meta"), self._explaining_failure():
            return self._auto_class.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)

    def with_weights(self, weights: Mapping[str, Tensor], dtype: torch.dtype, compact: bool = False) -> PreTrainedModel:
        """This model, frozen, with other weights. It shares those of the right dtype, and so does not copy them.

        With `compact`, a float32 model shares matrices of 16 bits too, and widens them as it computes.
        """
        shapes = {name: weight.shape for name, weight in weights.items()}
        model = blank_model(self.skeleton(dtype), shapes, dtype, **self._attention)
        wanted = {name: blank.dtype for name, blank in model.state_dict().items()}

        def held(weight: Tensor, dtype: torch.dtype) -> Tensor:
            is_narrow = weight.ndim > 1 and weight.dtype in (torch.bfloat16, torch.float16)
            return Widened(weight) if compact and is_narrow and dtype == torch.float32 else weight.to(dtype)

        assign(model, ((name, held(as_stored(weight), wanted[name])) for name, weight in weights.items()))
        return model

    def as_stored(self, weights: Weights) -> Weights:
        """Weights under the names, and in the shapes, that the model's files have. That is how vLLM takes them."""
        return self.file_layout.as_stored(weights) if self.file_layout else weights

    def prepare_to_save(self) -> None:
        """Read now what saving needs of the model's files, so that a run no longer depends on them."""
        self.export_side_files, self.file_layout  # noqa: B018  (both are cached)

    def save(self, folder: Path, weights: Weights, dtype: torch.dtype, additions: Additions = NOTHING) -> None:
        """Write a folder for `from_pretrained`: this model's files, with other weights."""
        files = additions.applied_to(self.export_side_files)
        config = json.loads(files.pop("config.json"))
        if self.file_layout:
            self.file_layout.write(folder, weights, dtype)
            files["config.json"] = _as_json(with_dtype(config, dtype))
        else:
            model = self.skeleton(dtype)
            # `save_pretrained` refuses generation configs that `from_pretrained` accepts, such as a temperature with
            # do_sample off. That must not cost a finished run its export.
            model.generation_config = GenerationConfig()
            rounded = {name: each.to(dtype) if each.is_floating_point() else each for name, each in weights}
            model.save_pretrained(folder, state_dict=rounded)
        write_side_files(folder, files)
        remove_local_details(folder)
        for file in folder.glob("*.safetensors"):  # they are written for their owner alone, and a server may be another
            shutil.copymode(folder / "config.json", file)

    def save_description(self, folder: Path, additions: Additions = NOTHING) -> None:
        """Write all that `save` needs, so that the folder can stand in for this model."""
        write_side_files(folder, additions.applied_to(self.export_side_files))
        if self.file_layout:
            self.file_layout.describe(folder)

    @cached_property
    def _own_location(self) -> str:
        if self.name in testbed.MODELS:
            return str(testbed.model_folder(testbed.MODELS[self.name]))
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            is_model = any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))
            require(is_model, f"model.name: the folder {folder} holds no config.json")
            return str(folder)
        could_be_on_the_hub = self.name[:1].isalnum() and self.name.count("/") < 2 and not folder.exists()
        require(could_be_on_the_hub, f"model.name: {self.name!r} is neither a folder nor a Hub id")
        return self.name

    @cached_property
    def side_folder(self) -> Path:
        """Where the side files lie on this machine."""
        if Path(self._own_location).is_dir():
            return Path(self._own_location)
        with self._explaining_failure():
            try:
                return Path(snapshot_download(self.name, allow_patterns=SIDE_FILES, ignore_patterns=NOT_SIDE_FILES))
            except OSError:
                # Offline, the cache may have only what Transformers reads. Any other failure it explains better.
                return Path(str(cached_file(self.name, "config.json"))).parent

    def has_file(self, file: str) -> bool:
        return (self.side_folder / file).is_file()

    def _fetch(self, file: str) -> Path | None:
        if not Path(self._own_location).is_dir():
            with suppress(EntryNotFoundError):
                hf_hub_download(self.name, file, revision=self.side_folder.name, tqdm_class=DownloadStatus)
        return self.side_folder / file if self.has_file(file) else None

    @cached_property
    def _base(self) -> "ModelSource | None":
        """The model that this one adapts, if it is an adapter."""
        if not self.has_file(ADAPTER_CONFIG):
            return None
        with self._explaining_failure():
            name = json.loads((self.side_folder / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path") or ""
        try:
            base = ModelSource(base_named(name, self.side_folder), self.trust_remote_code)
            require(name and not base.has_file(ADAPTER_CONFIG), "it names none, or names an adapter")
        except CRTError as error:
            raise CRTError(
                f"model.name: {self.name} is an adapter whose base model cannot be found. Correct "
                f"base_model_name_or_path in its {ADAPTER_CONFIG}, or merge it first. {error}"
            ) from error
        return base

    @property
    def _auto_class(self) -> Any:
        """Some multimodal models have a class for their text model alone. Others can only be loaded whole."""
        kind = type(self.config)
        is_whole = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM

    @property
    def _attention(self) -> dict[str, Any]:
        return {"attn_implementation": "eager"} if caps_attention(self.config) else {}

    def _config_for_use(self) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        # It asks for the experts' balancing loss, which is no part of ours and fails on a cached pass.
        if getattr(config.get_text_config(), "output_router_logits", False):
            config.get_text_config().output_router_logits = False
        return config

    def load_as(self, auto_class: Any, dtype: torch.dtype) -> PreTrainedModel:
        location, config = self.location_with_weights(), self._config_for_use()
        # Kernels from the Hub are code that nobody chose to trust, and some have no backward pass.
        how = {"trust_remote_code": self.trust_remote_code, "use_kernels": False, **self._attention}
        with self._explaining_failure():
            return auto_class.from_pretrained(location, config=config, dtype=dtype, **how)

    @cached_property
    def file_layout(self) -> FileLayout | None:
        """None for a model that is quantised or not in safetensors, which is then saved as Transformers sees fit."""
        if self._base:
            return self._base.file_layout
        if getattr(self.config, "quantization_config", None):
            return None
        self.location_with_weights()
        try:
            with self._explaining_failure():
                return self._read_layout()
        except (LookupError, ImportError, AttributeError, TypeError) as error:
            warn(f"exports of {self.name} will be laid out by Transformers, and may differ from the original: {error}")
            return None

    def _read_layout(self) -> FileLayout | None:
        if FileLayout.is_described_in(self.side_folder):
            return FileLayout.from_description(self.side_folder, self.skeleton(torch.float32))
        index = None if self._fetch(SINGLE_FILE) else self._fetch(INDEX)
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [SINGLE_FILE]
        if not all(map(self._fetch, files)):
            return None
        return FileLayout.of_model(self.side_folder, files, self.skeleton(torch.float32))

    @cached_property
    def export_side_files(self) -> dict[str, bytes]:
        """The model's own, byte for byte, except where a reader would otherwise depart from what training used."""
        files = side_files(self.side_folder)
        if self._base:
            outdated = ("chat_template",) if "tokenizer_config.json" in files else ()
            inherited = {
                name: each for name, each in self._base.export_side_files.items() if not name.startswith(outdated)
            }
            files = inherited | files | {"config.json": inherited["config.json"]}
            del files[ADAPTER_CONFIG]
        settings = json.loads(files.get("tokenizer_config.json", "{}"))
        label = settings.get("tokenizer_class") or "TokenizersBackend"
        is_generic = type(self.tokenizer) is PreTrainedTokenizerFast and "tokenizer.json" in files
        if is_generic and label not in ("TokenizersBackend", "PreTrainedTokenizerFast"):
            corrected = self.tokenizer.special_tokens_map | settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
            files["tokenizer_config.json"] = _as_json(corrected)
        own_ends = json.loads(files.get("generation_config.json", "{}")).get("eos_token_id")
        if self.end_tokens not in (own_ends, [own_ends]):
            files["generation_config.json"] = self.generation_config.to_json_string().encode()
        return files

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            require(
                self.trust_remote_code or "trust_remote_code" not in str(error),
                f"{self.name} comes with code of its own. If you trust it, set model.trust_remote_code to true "
                "(--trust_remote_code in evaluate and export)",
            )
            cause = str(error).strip().partition("\n")[0]
            raise CRTError(f"model.name: cannot load {self.name!r}: {cause}") from error


def _as_json(contents: dict[str, Any]) -> bytes:
    return (json.dumps(contents, indent=2, ensure_ascii=False) + "\n").encode()
