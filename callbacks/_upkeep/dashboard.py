"""The TensorBoard logger, with its page of CRT charts."""

from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

_PAGE = {
    "CRT: policy against reference": {
        "Accuracy": ["policy/accuracy", "reference/accuracy"],
        "Length in tokens": ["policy/length", "reference/length"],
        "Share cut off at the cap": ["policy/truncated", "reference/truncated"],
    },
    "CRT: controller": {
        "Active reward (1 length, 0 accuracy)": ["crt/length_reward"],
        "Violation rate": ["crt/violation_rate"],
        "Stage": ["crt/stage"],
        "Constraint gap (over tau is a violation)": ["crt/gap"],
    },
}


class Dashboard(TensorBoardLogger):
    """`first_step` hides what an interrupted run logged from that step on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        purge_step = first_step if first_step > 1 else None
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=purge_step)
        self._has_page = False

    @rank_zero_only
    def save(self) -> None:
        """Flush, where the base class would write an empty hparams.yaml."""
        if not self._has_page:
            self._has_page = True
            self.experiment.add_custom_scalars(
                {
                    section: {title: ["Multiline", [f"^{tag}$" for tag in tags]] for title, tags in charts.items()}
                    for section, charts in _PAGE.items()
                }
            )
        self.experiment.flush()
