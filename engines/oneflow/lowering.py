"""Lowers an fx graph to OneFlow with one converter per node, and checks each result's shape and dtype."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...graph.fallback import Fallback
from ...graph.interpret import Interpreter, Step
from ...register_comfy.ops import Converter, converter_for
from .edge import flow_dtype
from .mixing import NoTorchTensors, WrongFramework, describe, leaves, refuse_torch_tensors, type_name


class Lowering:
    """Interprets an fx graph on OneFlow tensors, both in eager mode and while a `flow.nn.Graph` is traced."""

    def __init__(self, graph: fx.Graph) -> None:
        self._interpreter = Interpreter(graph, _converter)
        self.placeholders = self._interpreter.placeholders
        for step in self._interpreter.steps:
            refuse_torch_tensors(step.node, step.function)

    def __call__(self, flow: Any, inputs: Sequence[Any]) -> list[Any]:
        return self._interpreter(inputs, lambda step, args, kwargs: _convert(flow, step, args, kwargs))


def error_summary(error: BaseException) -> str:
    """Returns a one-line summary of a OneFlow error, whose message can be pages long."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
    if "Cannot find the kernel" in text:
        return "it has no kernel for this device and type"
    line = text.partition("\n")[0][:200]
    return f"not supported: {line}" if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {line}"


def _converter(node: Any) -> Converter:
    converter = converter_for(node.target)
    if converter is None:
        raise Fallback(f"{describe(node)} has no OneFlow converter")
    return converter


def _convert(flow: Any, step: Step, args: Any, kwargs: Any) -> Any:
    def translate(argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return flow_dtype(flow, argument)
        if isinstance(argument, torch.device):
            return flow.device(str(argument))
        return argument

    node = step.node
    try:
        args, kwargs = fx.node.map_aggregate((tuple(args), dict(kwargs)), translate)
        with NoTorchTensors(node):
            result = step.function(flow, *args, **kwargs)
        recorded = node.meta.get("spec")
        wanted = recorded and (recorded.shape, flow_dtype(flow, recorded.dtype))
    except WrongFramework:
        raise
    except Exception as error:
        raise Fallback(f"OneFlow cannot run {describe(node)}: {error_summary(error)}") from error

    for leaf in [result] if wanted else leaves(result):
        if not isinstance(leaf, flow.Tensor):
            raise WrongFramework(
                f"the converter for {describe(node)} returned a {type_name(leaf)}, not a OneFlow tensor"
            )
    if wanted and (found := (tuple(result.shape), result.dtype)) != wanted:
        raise Fallback(f"the converter for {describe(node)} gave {found} where torch gives {wanted}")
    return result
