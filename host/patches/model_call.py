"""The `Call` for a whole denoiser. It can become a full graph only if every patch is converted."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...engines.base import Engine
from ...graph.fallback import Fallback, Reason
from ...graph.recorder import Recorder
from .attention import OVERRIDE, only_selects_backend
from .options import CallWithOptions, Effects, WatchedOptions
from .slots import BETWEEN_BLOCKS, SLOTS, Classifier, Patch, Site, inputs_of, trust


class DenoiserCall(CallWithOptions):
    def __init__(self, root: nn.Module, forward: Callable[..., Any], arguments: dict[str, Any], engine: Engine) -> None:
        """Raises `Fallback` if Python code would have to run between the call's kernel launches."""
        arguments, self._engine, self._forward = dict(arguments), engine, forward
        self.options, self.asked, self.present = arguments.pop("transformer_options", {}), {}, {}
        self.patches = _converted_patches(self.options)
        if OVERRIDE in self.options and not only_selects_backend(self.options[OVERRIDE]):
            raise Fallback("attention is overridden")
        super().__init__(root, (), arguments, inputs_of(self.patches.values()))
        self.key = (self.key, tuple([(site, patch.key) for site, patch in self.patches.items()]))

    def run(self, on_break: Any, recorder: Any) -> Effects:
        between: dict[str, list[Any]] = {}
        converters = {site: patch.converter for site, patch in self.patches.items() if patch.converter}
        for (_, slot, _), patch in self.patches.items():
            if slot in BETWEEN_BLOCKS:
                between.setdefault(slot, []).append(partial(_between_blocks, patch, self._engine, recorder))
        shown = self.options | ({"patches": self.options["patches"] | between} if between else {})
        options, given = WatchedOptions(shown, SLOTS, self), self.kwargs.get("control")
        control = given and {place: list(residuals) for place, residuals in given.items()}
        before = {site: converter.exported(self.patches[site].function) for site, converter in converters.items()}
        result = self._forward(self.module, **self.kwargs | {"control": control, "transformer_options": options})
        exports = [
            (site, each.assigned_since(self.patches[site].function, before[site])) for site, each in converters.items()
        ]
        residuals_left = {place: len(left) for place, left in (control or {}).items()}
        converted = [converter.name for site, converter in converters.items() if site[1] in BETWEEN_BLOCKS]
        return Effects((result, residuals_left), options.written, [each for each in exports if each[1]], converted)

    def finish(self, outcome: Effects) -> Any:
        result, residuals_left = super().finish(outcome)
        for place, left in residuals_left.items():
            del self.kwargs["control"][place][left:]  # The UNet pops residuals from the end.
        return result


def _converted_patches(options: dict[str, Any]) -> dict[Site, Patch]:
    found: dict[Site, Patch] = {}
    classify = Classifier(options)
    for kind in SLOTS:
        for slot, table in options.get(kind, {}).items():
            if not isinstance(table, (list, dict)):
                raise Fallback(f"the patch slot {slot} holds no list")
            for place, function in table.items() if isinstance(table, dict) else enumerate(table):
                patch = found[kind, slot, place] = classify(function)
                if patch.converter is None or (slot in BETWEEN_BLOCKS and patch.converter.prepare):
                    raise Fallback("a patch is opaque")
    return found


def _between_blocks(patch: Patch, engine: Engine, recorder: Recorder | None, *args: Any) -> Any:
    """Runs a converted between-block patch as one operation, whose Python code runs again at each capture.

    `args` are the patch's tensors, followed by the options.
    """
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
