"""The settings of the `export` command."""

from dataclasses import dataclass
from typing import Literal

from crt_lightning.base.errors import require
from crt_lightning.settings.fields import Location, required, setting


@dataclass(frozen=True)
class ExportRequest:
    checkpoint: Location = required(
        "A checkpoint, an export, or a run, which stands for the step that the report chose, or else for its last.",
        positional=True,
    )
    out: Location = required("A new or empty folder.")
    report: Location | None = setting(None, "A page that `report` wrote. Its verdict goes into the model card.")
    dtype: Literal["bfloat16", "float32"] = setting("bfloat16", "The precision of the weights.")
    adapter: bool = setting(False, "Write a LoRA run's adapter alone, for PEFT and vLLM.")
    base_model: Location | None = setting(None, "Where the model under the adapters is, if it has moved.")
    trust_remote_code: bool = setting(False, "Run the Python that comes with the model.")

    def __post_init__(self) -> None:
        require(self.dtype in ("bfloat16", "float32"), f"dtype must be bfloat16 or float32, not {self.dtype!r}")
