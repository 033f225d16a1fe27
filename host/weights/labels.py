"""The weight source for ComfyUI's plain loading, where dense weights may carry GGUF's tensor class as a label."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ...deploy.weights.source import WeightSource
from ...register_comfy import gguf


class LoadedWeights(WeightSource):
    """Strips GGUF's tensor class from fp16 and fp32 parameters and buffers for the duration of a call.

    torch would propagate the class to every activation computed from them, and a graph takes only plain tensors.
    """

    def __init__(self) -> None:
        self._version: Hashable = None
        self._labels: set[type] = set()
        self._tables: list[dict[str, Any]] = []

    @contextmanager
    def acquire(self, root: nn.Module, x: Tensor, version: Hashable) -> Iterator[None]:
        if version is None or version != self._version:
            tables = [table for module in root.modules() for table in (module._parameters, module._buffers)]
            self._labels = set(filter(gguf.is_label, {type(each) for table in tables for each in table.values()}))
            self._tables = [table for table in tables if self._labels.intersection(map(type, table.values()))]
            self._version, self.saves_cpu_time = version, bool(self._labels)
        labelled = [each for table in self._tables for each in table.values() if type(each) in self._labels]
        dense = [(tensor, type(tensor)) for tensor in labelled if gguf.is_dense(tensor)]
        for tensor, _ in dense:
            tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
        try:
            yield
        finally:
            for tensor, label in dense:
                tensor.__class__ = label
