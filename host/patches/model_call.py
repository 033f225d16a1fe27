"""A call of the denoiser in which every patch is a converted one, so that it can become a full graph."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy.full_graph import ModelCall
from ...deploy.report import Report
from ...engines.base import Engine
from ...graph.fallback import Fallback, Reason
from ...graph.recorder import Recorder
from ...graph.tree import Constant, flatten
from ...register_comfy.patches import assign
from .attention import OVERRIDE, only_picks
from .options import NotedOptions
from .slots import BETWEEN_BLOCKS, SLOTS, Classifier, Patch, Site, inputs_of, trust


@dataclass
class Outcome:
    result: Any
    written: dict[str, Any]
    exports: list[dict[str, Any]]
    """For each patch."""
    residuals_left: dict[str, int]


class DenoiserCall(ModelCall):
    def __init__(self, root: nn.Module, forward: Callable[..., Any], arguments: dict[str, Any], engine: Engine) -> None:
        """Raises `Fallback` if the call needs Python between its launches."""
        arguments, self._engine = dict(arguments), engine
        self._forward, self._control = forward, arguments.get("control")
        self._options: dict[str, Any] = arguments.pop("transformer_options", {})
        self._patches = _converted_patches(self._options)
        if OVERRIDE in self._options and not only_picks(self._options[OVERRIDE]):
            raise Fallback("attention is overridden")
        self._asked: set[str] = set()
        super().__init__(root, (), arguments, inputs_of(patch for _, patch in self._patches))
        self.key = (self.key, tuple([(place, patch.key) for place, patch in self._patches]))

    def run(self, on_break: Any, recorder: Any) -> Outcome:
        options = NotedOptions(self._options, self._asked)
        between: dict[str, list[Any]] = {}
        for (_, slot, _), patch in self._patches:
            if slot in BETWEEN_BLOCKS:
                between.setdefault(slot, []).append(partial(_between_blocks, patch, self._engine, recorder))
        if between:
            dict.__setitem__(options, "patches", self._options["patches"] | between)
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
        read = {name: self._options[name] for name in names if name in self._options}
        values, tensors = flatten(read | {OVERRIDE: Constant(read.get(OVERRIDE))})
        if tensors:
            raise Fallback("the model reads a tensor from its options")
        return values

    def describe(self, outcome: Outcome, report: Report) -> None:
        between = [patch for (_, slot, _), patch in self._patches if slot in BETWEEN_BLOCKS]
        report.converted.update(patch.converter.name for patch in between if patch.converter)

    def finish(self, outcome: Outcome) -> Any:
        self._options.update(outcome.written)
        for (_, patch), values in zip(self._patches, outcome.exports, strict=True):
            assign(patch.function, values)
        for place, left in outcome.residuals_left.items():
            del self.kwargs["control"][place][left:]  # The UNet takes them from the end.
        return outcome.result


def _converted_patches(options: dict[str, Any]) -> list[tuple[Site, Patch]]:
    found: list[tuple[Site, Patch]] = []
    classify = Classifier(options)
    for kind in SLOTS:
        for slot, table in options.get(kind, {}).items():
            if not isinstance(table, (list, dict)):
                raise Fallback(f"the patch slot {slot} holds no list")
            for place, function in table.items() if isinstance(table, dict) else enumerate(table):
                found.append(((kind, slot, place), patch := classify(function)))
                if patch.converter is None or (slot in BETWEEN_BLOCKS and patch.converter.prepare):
                    raise Fallback("a patch is opaque")
    return found


def _between_blocks(patch: Patch, engine: Engine, recorder: Recorder | None, *args: Any) -> Any:
    """A converted patch on tensors and the options. It is one operation, which a capture launches by hand."""
    *tensors, options = args
    function, converter = patch.function, patch.converter
    assert converter is not None
    read = {name: options[name] for name in converter.reads if name in options}

    def converted_patch(*inputs: Tensor) -> list[Tensor]:
        result = converter.convert(function, *inputs, dict(read))
        return [result] if isinstance(result, Tensor) else list(result)

    operation = None
    if recorder:
        with recorder.paused():
            operation = engine.adopt(patch.key, converted_patch, tensors)
        if not (operation and trust().reach(function, recorder.bindings)):
            recorder.fall_back(Reason(f"{converter.name} cannot be captured"))
    outputs = (
        recorder.call_as_one_operation(operation, *tensors) if recorder and operation else converted_patch(*tensors)
    )
    return outputs if len(outputs) > 1 else outputs[0]
