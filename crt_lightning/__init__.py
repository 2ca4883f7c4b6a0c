"""Make a reasoning model answer in fewer tokens without losing accuracy, by Constraint-Rectified Training."""

from crt_lightning._aes import aes
from crt_lightning._errors import CRTError

__all__ = ["CRTError", "aes"]
