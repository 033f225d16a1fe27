"""One DeepCache call of the UNet, which either caches the deep features or skips the blocks that compute them.

The UNet's own forward runs on a proxy, and two ordinary patches shorten its lists of blocks during the call. A skipped
block therefore costs nothing, and neither do its concatenation, its control residual and its patches.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_DOWN, _UP = "input_block_patch_after_skip", "output_block_patch"


@dataclass(frozen=True)
class Features:
    """The output of the deep blocks, which the first shallow output block takes."""

    hidden: Tensor
    transformer_index: int


class Shortcut:
    def __init__(self, proxy: Any, depth: int, control: Any, kept: dict[Hashable, Features], name: Hashable) -> None:
        """Prepares a call. Input blocks 0 to `depth` always run, as do the output blocks that take their skips."""
        self._depth, self._control, self._kept, self._name = depth, control, kept, name
        self._deep_outputs = len(proxy.output_blocks) - depth - 1
        self._features: Features | None = None
        self._layers = vars(proxy)
        self._layers.update(input_blocks=list(proxy.input_blocks), output_blocks=list(proxy.output_blocks))

    @property
    def was_taken(self) -> bool:
        return self._features is not None

    def among(self, patches: dict[str, Any]) -> dict[str, Any]:
        """Returns `patches` with our two added: last among the input patches, and first among the output patches."""
        return patches | {_DOWN: [*patches.get(_DOWN, ()), self._down], _UP: [self._up, *patches.get(_UP, ())]}

    def _down(self, h: Tensor, options: dict[str, Any]) -> Tensor:
        if options["block"][1] == self._depth:
            self._name = (self._name, h.shape)  # Not known earlier, because Deep Shrink may change it.
            self._features = self._kept.get(self._name)
            if self._features:
                self._drop_deep_blocks()
                options["transformer_index"] = self._features.transformer_index
        return h

    def _drop_deep_blocks(self) -> None:
        del self._layers["input_blocks"][self._depth + 1 :]
        del self._layers["output_blocks"][: self._deep_outputs]
        self._layers["middle_block"] = None
        for place, count in (("middle", 1), ("output", self._deep_outputs)):
            residuals = (self._control or {}).get(place, [])
            del residuals[max(0, len(residuals) - count) :]  # The UNet takes them from the end.

    def _up(self, h: Tensor, skip: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Stores or restores the deep features. Both clone, because patches such as FreeU edit them in place."""
        position = options["block"][1]
        if self._features:
            options["block"] = ("output", position + self._deep_outputs)
            if position == 0:
                h = self._features.hidden.clone()
        elif position == self._deep_outputs:
            self._kept[self._name] = Features(h.clone(), options["transformer_index"])
        return h, skip
