"""PAG's extra pass gives the models some of the rows that they have just seen, so their results for those are kept.

A result is reused only if it came from a full graph whose checks still hold, and the inputs are equal to the bit.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...deploy.full_graph import Origin
from ...graph.tree import fill, flatten
from ...register_comfy.guidance import repeats_its_inputs
from ..weights.version import weight_versions


@dataclass
class _Kept:
    outline: Hashable
    inputs: list[Tensor]
    results: Any
    origin: Origin


class _Repeats:
    def __init__(self) -> None:
        self._run: int | None = None
        self._kept: dict[object, _Kept] = {}

    def start(self, patcher: Any) -> None:
        self.stop()
        if any(map(repeats_its_inputs, patcher.model_options.get("sampler_post_cfg_function", ()))):
            self._run = weight_versions.run()

    def stop(self) -> None:
        self._run = None
        self._kept.clear()

    @property
    def are_expected(self) -> bool:
        return self._run is not None and self._run == weight_versions.run()

    def keep(self, model: object, inputs: Any, results: Any, origin: Origin) -> None:
        """Each row of the `results` must depend on the same row of the `inputs` alone. Nobody else may hold them."""
        outline, tensors = flatten(inputs)
        self._kept[model] = _Kept(outline, [tensor.clone() for tensor in tensors], results, origin)

    def take(self, model: object, inputs: Any) -> tuple[Any, Origin] | None:
        """The kept results' rows for `inputs`, and their origin, which the caller has to check."""
        if (kept := self._kept.pop(model, None)) is None:
            return None
        outline, tensors = flatten(inputs)
        if outline != kept.outline or (rows := _rows_among(kept.inputs, tensors)) is None:
            return None
        outline, results = flatten(kept.results)
        return fill(outline, [result[rows] for result in results]), kept.origin


def _rows_among(kept: list[Tensor], given: list[Tensor]) -> slice | None:
    """An input with one row stands for every row. This waits for the device, as ComfyUI has just done."""
    total, count = (max(len(tensor) if tensor.ndim else 1 for tensor in group) for group in (kept, given))
    verdicts = []
    for old, new in zip(kept, given, strict=True):
        if not new.ndim or total % count or (old.shape[1:], old.dtype) != (new.shape[1:], new.dtype):
            return None
        if old.device != new.device or len(old) not in (1, total) or len(new) not in (1, count):
            return None
        chunks = old.expand(total, *old.shape[1:]).unflatten(0, (-1, count))
        verdicts.append((chunks == new).flatten(1).all(1))
    matches = torch.stack(verdicts).all(0).tolist()
    return slice(start := matches.index(True) * count, start + count) if True in matches else None


repeats = _Repeats()
