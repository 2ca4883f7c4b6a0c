"""Finds, loads and saves Hugging Face models."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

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

from crt_lightning import testbed
from crt_lightning._errors import CRTError, require

Weights = Iterable[tuple[str, Tensor]]


class ModelSource:
    """A Hub id, a folder or the testbed's name. The config and the tokenizer are read without loading weights."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def location(self) -> str:
        if self.name == testbed.MODEL_NAME:
            return str(testbed.model_folder())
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
            return AutoConfig.from_pretrained(self.location, trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        config = self.config
        with self._explaining_failure():
            return AutoTokenizer.from_pretrained(self.location, config=config, trust_remote_code=False)

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def load(self, dtype: torch.dtype) -> PreTrainedModel:
        if self.name == testbed.MODEL_NAME:
            testbed.teach_once()
        with self._explaining_failure():
            model = AutoModelForCausalLM.from_pretrained(self.location, dtype=dtype, trust_remote_code=False)
        model.generation_config.eos_token_id = self._end_tokens(model)
        return model

    def _end_tokens(self, model: PreTrainedModel) -> list[int]:
        """Models name their end tokens in three places, which often disagree. Any of them ends a response."""
        holders = (model.generation_config, model.config.get_text_config(), self.tokenizer)
        named = [getattr(holder, "eos_token_id", None) for holder in holders]
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        end_tokens = list(dict.fromkeys(token for token in ids if token is not None))
        require(end_tokens, f"model.name: {self.name} names no end token, so its responses could never finish")
        return end_tokens

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise CRTError(f"model.name: cannot load {self.name!r}: {cause}") from error


@torch.no_grad()
def copy_weights(model: nn.Module, weights: Weights) -> None:
    targets = model.state_dict()
    for name, weight in weights:
        targets[name].copy_(weight)


def save_model(
    folder: Path, like: PreTrainedModel, weights: Weights, dtype: torch.dtype, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Write `weights` as a folder for `from_pretrained`, with the architecture and the configs of `like`."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(like.config), dtype=dtype)
    model.load_state_dict({name: weight.cpu() for name, weight in weights}, assign=True, strict=False)
    model.tie_weights()
    # `save_pretrained` refuses generation configs that `from_pretrained` accepts, such as a temperature with
    # do_sample off. That must not cost a finished run its export.
    model.generation_config = GenerationConfig()
    model.save_pretrained(folder)
    like.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
