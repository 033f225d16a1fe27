"""Limits on a workflow's size. Reading a workflow takes time proportional to its expanded size."""

from .errors import WorkflowError

MAX_BYTES = 16 * 2**20
MAX_PICTURE_BYTES = 256 * 2**20
MAX_DEPTH = 64
MAX_NODES = 10_000
MAX_SUBGRAPH_DEPTH = 32


class ExpandedSize:
    """Bounds a workflow's expanded size, counting a subgraph once per use and a value once per input that it feeds."""

    def __init__(self) -> None:
        self._characters = 0

    def add(self, characters: int, label: str) -> None:
        self._characters += characters
        if self._characters > MAX_BYTES:
            raise WorkflowError(
                f"With its subgraphs and shared values written out, the workflow passes the limit of "
                f"{MAX_BYTES >> 20} MiB at {label}."
            )
