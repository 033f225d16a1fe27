"""A call of the denoiser in which every patch is a converted one, so that it can become a full graph."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ...deploy.full_graph import ModelCall
from ...graph.fallback import Fallback
from ...graph.tree import flatten
from ...register_comfy.patches import assign
from .options import NotedOptions
from .slots import BETWEEN_BLOCKS, SLOTS, Patch, classify


@dataclass
class Outcome:
    result: Tensor
    written: dict[str, Any]
    exports: list[dict[str, Any]]
    """For each patch."""
    residuals_left: dict[str, int]


class DenoiserCall(ModelCall):
    def __init__(self, root: nn.Module, forward: Callable[..., Tensor], arguments: dict[str, Any]) -> None:
        """Raises `Fallback` if the call needs Python between its launches."""
        arguments = dict(arguments)
        self._forward, self._control = forward, arguments.get("control")
        self._options: dict[str, Any] = arguments.pop("transformer_options", {})
        self._patches = _converted_patches(self._options)
        self._asked: set[str] = set()
        super().__init__(root, (), arguments)
        self.key = (self.key, tuple([(place, patch.key) for place, patch in self._patches]))

    def run(self, on_break: Any, recorder: Any) -> Outcome:
        options = NotedOptions(self._options, self._asked)
        control = self._control and {place: list(residuals) for place, residuals in self._control.items()}
        watched = [(p.converter, p.function, p.converter.exported(p.function)) for _, p in self._patches if p.converter]
        result = self._forward(self.module, **self.kwargs | {"control": control, "transformer_options": options})
        exports = [converter.assigned_since(patch, before) for converter, patch, before in watched]
        return Outcome(result, options.written, exports, {place: len(left) for place, left in (control or {}).items()})

    def assumptions(self) -> Hashable:
        """The options that were looked at, and what they were."""
        names = tuple(self._asked.difference(SLOTS))
        return names, self._values(names)

    def meets(self, assumptions: Any) -> bool:
        try:
            return bool(self._values(assumptions[0]) == assumptions[1])
        except Fallback:
            return False

    def _values(self, names: tuple[str, ...]) -> Hashable:
        values, tensors = flatten({name: self._options[name] for name in names if name in self._options})
        if tensors:
            raise Fallback("the model reads a tensor from its options")
        return values

    def finish(self, outcome: Outcome) -> Tensor:
        self._options.update(outcome.written)
        for (_, patch), values in zip(self._patches, outcome.exports, strict=True):
            assign(patch.function, values)
        for place, left in outcome.residuals_left.items():
            del self.kwargs["control"][place][left:]  # The UNet takes them from the end.
        return outcome.result


def _converted_patches(options: dict[str, Any]) -> list[tuple[Hashable, Patch]]:
    found: list[tuple[Hashable, Patch]] = []
    for kind in SLOTS:
        for slot, table in options.get(kind, {}).items():
            if slot in BETWEEN_BLOCKS or not isinstance(table, (list, dict)):
                raise Fallback("a patch runs between the blocks")
            for place, function in table.items() if isinstance(table, dict) else enumerate(table):
                found.append(((kind, slot, place), patch := classify(function, options)))
                if patch.converter is None:
                    raise Fallback("a patch is opaque")
    return found
