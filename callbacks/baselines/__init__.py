"""Methods to compare CRT with."""

from crt_lightning.callbacks.baselines._controls import AccuracyOnly, LengthOnly

__all__ = ["AccuracyOnly", "LengthOnly"]
