"""How the policy learns from a step's responses: the loss, the optimiser, the passes and any adapters."""

from dataclasses import dataclass
from typing import Literal, get_args

from crt_lightning.base.errors import require
from crt_lightning.settings.fields import AUTO, Planned, planned, setting

Schedule = Literal["constant", "cosine", "linear"]
USUAL_RANK = 32


@dataclass(frozen=True)
class LossSettings:
    clip_low: float = setting(0.2, "A token with a negative advantage stops counting under a ratio of 1 - this.")
    clip_high: float = setting(0.2, "A token with a positive advantage stops counting over a ratio of 1 + this.")
    dual_clip: float | None = setting(3.0, "One with a negative advantage also stops over this ratio. null is off.")
    kl_weight: float = setting(0.0, "Weight of the k3 estimate of the KL divergence from the frozen reference.")
    entropy_weight: float = setting(0.0, "Weight of the entropy bonus.")
    importance_cap: float | None = setting(
        2.0, "A token is weighted by the trainer's probability of it over the sampler's, up to this. null is off."
    )

    def __post_init__(self) -> None:
        for name in ("clip_low", "clip_high", "kl_weight", "entropy_weight"):
            require(getattr(self, name) >= 0, f"model.loss.{name} must be 0 or more")
        require(self.dual_clip is None or self.dual_clip > 1, "model.loss.dual_clip must be above 1, or null")
        cap = self.importance_cap
        require(cap is None or cap >= 1, "model.loss.importance_cap must be at least 1, or null")


@dataclass(frozen=True)
class OptimizerSettings:
    """AdamW and its learning-rate schedule."""

    lr: Planned[float] = planned(
        "The learning rate, at its peak. auto is higher for a smaller model, a shorter run and adapters.",
        changeable=True,
    )
    betas: tuple[float, float] = setting((0.9, 0.999), "Decay rates of AdamW's two moments.", changeable=True)
    weight_decay: float = setting(0.01, "Decoupled weight decay.", changeable=True)
    max_grad_norm: float = setting(1.0, "The gradient is scaled down to this global norm.", changeable=True)
    warmup_steps: int = setting(0, "The rate rises linearly to lr over this many steps.", changeable=True)
    schedule: Planned[Schedule] = planned(
        "After that it is constant, or falls to 0 by cosine or linear. auto is cosine for a steered price.",
        changeable=True,
    )

    def __post_init__(self) -> None:
        require(self.lr == AUTO or self.lr >= 0, "model.optimizer.lr must be 0 or more")
        require(all(0 <= beta < 1 for beta in self.betas), "model.optimizer.betas must be at least 0 and below 1")
        require(self.weight_decay >= 0, "model.optimizer.weight_decay must be 0 or more")
        require(self.max_grad_norm > 0, "model.optimizer.max_grad_norm must be above 0")
        require(self.warmup_steps >= 0, "model.optimizer.warmup_steps must be 0 or more")
        known = (*get_args(Schedule), AUTO)
        require(self.schedule in known, f"model.optimizer.schedule must be one of {', '.join(known)}")


@dataclass(frozen=True)
class UpdateSettings:
    """How a step's responses go through the model."""

    mini_batch_size: int | None = setting(
        None, "Problems in each optimiser step. null makes one update a step.", changeable=True
    )
    token_budget: int = setting(
        8192,
        "The most tokens in a forward pass. It sets the memory, not the gradient, and is lowered to fit.",
        changeable=True,
    )
    activation_checkpointing: bool = setting(
        False, "Recompute activations to save memory. It is turned on where that is needed.", changeable=True
    )

    def __post_init__(self) -> None:
        size = self.mini_batch_size
        require(size is None or size >= 1, "model.update.mini_batch_size must be at least 1, or null")
        require(self.token_budget >= 1, "model.update.token_budget must be at least 1")


@dataclass(frozen=True)
class LoraSettings:
    """Train adapters in place of the whole model."""

    rank: Planned[int | None] = planned(
        "The adapters' rank. null trains the whole model, and so does auto if that fits or if you give the lr."
    )
    alpha: int = setting(32, "An adapter's output is scaled by alpha / rank.")
    target_modules: list[str] | None = setting(None, "The linear layers to adapt. null is all but the output head.")
    top_blocks: int | None = setting(None, "Adapt only this many of the last blocks, which is cheaper. null is all.")

    def __post_init__(self) -> None:
        require(self.rank in (None, AUTO) or (self.rank or 0) >= 1, "model.lora.rank must be at least 1, or null")
        require(self.alpha > 0, "model.lora.alpha must be above 0")
        require(self.top_blocks is None or self.top_blocks >= 1, "model.lora.top_blocks must be at least 1, or null")
        for name in ("target_modules", "top_blocks"):
            is_idle = getattr(self, name) and self.rank in (None, AUTO)
            require(not is_idle, f"model.lora.{name} has no effect without a rank")

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank or 1)


NO_LORA = LoraSettings(rank=None)
