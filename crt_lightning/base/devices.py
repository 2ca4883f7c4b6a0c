"""Picks the kind of device and its precision, sets it up, and recognises a lack of memory."""

import os
from pathlib import Path
from typing import Any

import torch

from crt_lightning.base.console import warn

# On a CPU, torch and oneDNN each keep a kernel for the last 1,024 shapes of product, at about half a megabyte each.
# Our shapes change with every pass, so memory would grow for hundreds of steps.
_KERNEL_CACHES = {"LRU_CACHE_CAPACITY": "64", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}


def chosen_accelerator(setting: Any) -> Any:
    """Lightning would pick an Apple GPU, for which FSDP has no back end."""
    if setting != "auto":
        return setting
    if torch.cuda.is_available():
        return "cuda"
    if _has_visible_card():
        need = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
        warn(
            f"this machine has an NVIDIA GPU that torch cannot use, so the CPU is used. torch {torch.__version__} "
            f"{need}; nvidia-smi shows the driver's version. Set the accelerator to cpu if that is what you want"
        )
    return "cpu"


def prepare_device(device: torch.device) -> None:
    """Call it before the first matmul, which is when the kernel caches take their size."""
    os.environ.update(_KERNEL_CACHES | os.environ)
    if device.type == "cuda":
        # cuDNN's attention builds a plan for each shape, and our shapes change with every token.
        torch.backends.cuda.enable_cudnn_sdp(False)


def named_dtype(name: str, device: torch.device) -> torch.dtype:
    return fastest_dtype(device) if name == "auto" else getattr(torch, name)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def gpu_bytes_in_use() -> int:
    """By the driver, so it includes what torch's allocator keeps from its peak. Torch's own count would include the
    memory that a sleeping vLLM engine has given back."""
    free, whole = torch.cuda.mem_get_info()
    return whole - free


def _has_visible_card() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(Path("/dev").glob("nvidia[0-9]*"))


def memory_shortage(error: BaseException) -> str | None:
    """Which memory has run out, in a few words, if that is what `error` reports."""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
        return "the host is out of memory"
    if "cuda error: out of memory" in str(error).lower():  # vLLM's allocator, and CUDA calls outside torch's
        return "CUDA out of memory"
    return str(error).partition(". ")[0] if isinstance(error, torch.OutOfMemoryError) else None
