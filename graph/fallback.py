"""Why something runs on stock code instead of in a graph."""

import re
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Reason:
    """The user reads the cause after "because", and the remedy as an instruction."""

    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.cause} ({self.remedy})" if self.remedy else self.cause


class Untrusted(Reason):
    """Untrusted code is in the way. It runs as Python, and the layers that it calls can still run in graphs."""


class Fallback(Exception):
    """Tells the caller to run stock code and to report `reason`."""

    def __init__(self, cause: str | Reason, remedy: str = "") -> None:
        self.reason = cause if isinstance(cause, Reason) else Reason(cause, remedy)
        super().__init__(str(self.reason))


def is_out_of_memory(error: BaseException) -> bool:
    """`torch.AcceleratorError`, Triton, cuBLAS and cuDNN report it only in their message."""
    general = isinstance(error, RuntimeError) and bool(re.search("out of memory|ALLOC(ATION)?_FAILED", str(error)))
    return general or isinstance(error, torch.cuda.OutOfMemoryError)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
