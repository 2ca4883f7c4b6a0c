"""Finds, loads and saves Hugging Face models."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from crt_lightning._errors import CRTError, require
from crt_lightning.testbed import _model as testbed

Weights = Iterable[tuple[str, Tensor]]


class ModelSource:
    """A Hub id, a folder or a testbed model's name. The config and the tokenizer are read without loading weights."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code

    @cached_property
    def location(self) -> str:
        if self.name in testbed.MODELS:
            return str(testbed.model_folder(testbed.MODELS[self.name]))
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            require((folder / "config.json").is_file(), f"model.name: the folder {folder} holds no config.json")
            return str(folder)
        could_be_on_the_hub = self.name[:1].isalnum() and self.name.count("/") < 2 and not folder.exists()
        require(could_be_on_the_hub, f"model.name: {self.name!r} is neither a folder nor a Hub id")
        return self.name

    @cached_property
    def config(self) -> PreTrainedConfig:
        with self._explaining_failure():
            return AutoConfig.from_pretrained(self.location, trust_remote_code=self.trust_remote_code)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        config = self.config
        with self._explaining_failure():
            return AutoTokenizer.from_pretrained(self.location, config=config, trust_remote_code=self.trust_remote_code)

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The model's own, with every end token. It goes into exports and has no say in sampling."""
        with self._explaining_failure():
            if cached_file(self.location, "generation_config.json", _raise_exceptions_for_missing_entries=False):
                generation = GenerationConfig.from_pretrained(self.location)
            else:
                generation = GenerationConfig.from_model_config(self.config)
        # Models name their end tokens in three places, which often disagree. Any of them ends a response.
        holders = (generation, self.config.get_text_config(), self.tokenizer)
        named = [getattr(holder, "eos_token_id", None) for holder in holders]
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        generation.eos_token_id = list(dict.fromkeys(token for token in ids if token is not None))
        require(generation.eos_token_id, f"model.name: {self.name} names no end token, so no response could finish")
        return generation

    @property
    def end_tokens(self) -> list[int]:
        return cast(list[int], self.generation_config.eos_token_id)

    def load(self, dtype: torch.dtype) -> PreTrainedModel:
        location = self.location_with_weights()
        with self._explaining_failure():
            return AutoModelForCausalLM.from_pretrained(location, dtype=dtype, trust_remote_code=self.trust_remote_code)

    def location_with_weights(self) -> str:
        if self.name in testbed.MODELS:
            testbed.teach_once(testbed.MODELS[self.name])
        return self.location

    def skeleton(self, dtype: torch.dtype) -> PreTrainedModel:
        """The model with no memory behind its weights."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(
                copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self.trust_remote_code
            )

    def with_weights(self, weights: dict[str, Tensor], dtype: torch.dtype) -> PreTrainedModel:
        """This model with other weights, which it shares rather than copies."""
        return type(self.skeleton(dtype)).from_pretrained(
            None, config=copy.deepcopy(self.config), state_dict=weights, dtype=dtype
        )

    def save(self, folder: Path, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        """Write a folder for `from_pretrained`: this model with other weights."""
        model = self.with_weights(weights, dtype)
        # `save_pretrained` refuses generation configs that `from_pretrained` accepts, such as a temperature with
        # do_sample off. That must not cost a finished run its export.
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder)
        self._save_text_handling(folder)

    def save_description(self, folder: Path) -> None:
        """Write all but the weights."""
        self.config.save_pretrained(folder)
        self._save_text_handling(folder)

    def _save_text_handling(self, folder: Path) -> None:
        self.generation_config.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)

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


def tied_weights(model: nn.Module) -> dict[str, str]:
    """Each further name of a shared weight, and its first name."""
    first_names = {weight: name for name, weight in model.named_parameters()}
    every_name = model.named_parameters(remove_duplicate=False)
    return {name: first_names[weight] for name, weight in every_name if name != first_names[weight]}


def fingerprint(model: nn.Module) -> str:
    contents = hashlib.sha256()
    for name, weight in model.named_parameters():
        contents.update(name.encode())
        contents.update(weight.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return contents.hexdigest()
