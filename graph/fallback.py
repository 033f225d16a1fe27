"""The reasons for running stock code instead of a graph, and the exception that carries them."""

import re
from dataclasses import dataclass, field

import torch

# Summaries that several reasons share.
VRAM_IS_SHORT = "VRAM is short. Close other programs that use the GPU, or use a smaller size or batch."
OUR_FAULT = "OneDiff ran into a fault of its own, and left the work to ComfyUI. Please report this, with the details."
A_PATCH = "A node that patches this model does something that OneDiff cannot speed up."
TOO_SMALL = "At this size, this GPU would gain nothing from OneDiff. A larger picture or batch may."


@dataclass(frozen=True)
class Reason:
    """Why something runs as stock.

    The log, the JSON report and the page's details print `cause` after "because", and `remedy` as an instruction.
    """

    cause: str
    remedy: str = ""
    summary: str = field(default="", compare=False, kw_only=True)
    """Whole sentences for the page, in a user's words: which node or pack it is, and what they can do, if anything.

    A reason has none if it concerns only how a model is written. It never advises removing a loader or a node that
    saves VRAM.
    """

    def __str__(self) -> str:
        return f"{self.cause} ({self.remedy})" if self.remedy else self.cause


@dataclass(frozen=True)
class Untrusted(Reason):
    """A fallback caused by untrusted code. That code runs as Python, and the layers that it calls can still replay."""

    pack: str | None = field(default=None, compare=False, kw_only=True)
    """The pack, or the lone file, that the code is from."""


class Note(str):
    """A report note that the page also shows outside its details, as `summary`."""

    summary: str
    costs_speed: bool

    def __new__(cls, text: str, summary: str = "", *, costs_speed: bool = False) -> "Note":
        """With `costs_speed`, the model counts as only partly sped up."""
        note = super().__new__(cls, text)
        note.summary, note.costs_speed = summary or f"{text}.", costs_speed
        return note


class Fallback(Exception):
    """Tells the caller to run stock code and to report `reason`."""

    def __init__(self, cause: str | Reason, remedy: str = "", *, summary: str = "") -> None:
        self.reason = cause if isinstance(cause, Reason) else Reason(cause, remedy, summary=summary)
        super().__init__(str(self.reason))


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` is an OOM. `torch.AcceleratorError`, Triton, cuBLAS and cuDNN say so only in text."""
    general = isinstance(error, RuntimeError) and bool(re.search("out of memory|ALLOC(ATION)?_FAILED", str(error)))
    return general or isinstance(error, torch.cuda.OutOfMemoryError)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
