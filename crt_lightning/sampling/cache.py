"""Keeps a batch of responses on disk, under a hash of all that determines them.

They are kept ungraded. Grading costs little, and a changed grader then cannot meet stale verdicts.
"""

import hashlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers

from crt_lightning.base.console import warn
from crt_lightning.base.files import atomic_file, cache_folder
from crt_lightning.base.ranks import world_size
from crt_lightning.models.source import ModelSource
from crt_lightning.sampling.interface import Completion, Request, Sampler
from crt_lightning.settings.decoding import Decoding

# Raise it when the file's layout changes, or the tokens that a seed leads to.
_FORMAT_VERSION = 1


class SampleCache:
    """`origin` describes the weights, the sampler and the hardware."""

    def __init__(self, folder: Path, origin: Sequence[object]) -> None:
        self._folder, self._origin = folder, tuple(origin)
        self._has_warned = False

    @classmethod
    def for_setting(
        cls, setting: bool | str, model: ModelSource, weights: Sequence[object], sampler: Sampler, device: torch.device
    ) -> "SampleCache | None":
        """Libraries, hardware and the way that a batch is shared out all change the rounding, and so the tokens."""
        if not setting:
            return None
        folder = cache_folder() / "samples" if setting is True else Path(setting).expanduser()
        hardware = (
            torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
        )
        software = (sampler.fingerprint(), torch.__version__, transformers.__version__)
        return cls(
            folder, (*weights, model.config.to_json_string(), model.end_tokens, *software, hardware, world_size())
        )

    def read(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]] | None:
        try:
            with self._path(requests, decoding).open("rb") as file, np.load(file) as entry:
                lengths, truncated = entry["lengths"].tolist(), entry["truncated"].tolist()
                token_ids = torch.from_numpy(entry["token_ids"]).long().split(lengths)
                log_probs = torch.from_numpy(entry["log_probs"]).split(lengths)
        except Exception:  # absent, or torn: a zip's checksums catch any damage, under many names
            return None
        # Pickling a view for another rank would send the whole batch with each response.
        rows = zip(token_ids, log_probs, truncated, strict=True)
        completions = (Completion(ids.clone(), scores.clone(), cut) for ids, scores, cut in rows)
        return [list(islice(completions, request.count)) for request in requests]

    def write(self, requests: Sequence[Request], decoding: Decoding, groups: list[list[Completion]]) -> None:
        completions = [completion for group in groups for completion in group]
        try:
            with atomic_file(self._path(requests, decoding)) as file:
                np.savez(
                    file,
                    lengths=[len(completion.token_ids) for completion in completions],
                    truncated=[completion.truncated for completion in completions],
                    token_ids=torch.cat([completion.token_ids for completion in completions]).int().numpy(),
                    log_probs=torch.cat([completion.log_probs for completion in completions]).numpy(),
                )
        except OSError as error:
            if not self._has_warned:
                warn(f"cannot write to the cache in {self._folder}: {error.strerror}. The run goes on")
            self._has_warned = True

    def _path(self, requests: Sequence[Request], decoding: Decoding) -> Path:
        key = hashlib.sha256(f"({self._origin!r}, {decoding.key}, {list(requests)!r})".encode()).hexdigest()
        return self._folder / f"v{_FORMAT_VERSION}" / f"{key}.npz"
