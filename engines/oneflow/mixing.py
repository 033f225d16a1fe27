"""Keeps torch tensors out of OneFlow's operations, where `flow_tensor + torch_tensor` is a segfault."""

import inspect
from traceback import walk_stack
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from ...graph.effects import name_of
from ...graph.fallback import Fallback
from ...graph.interrupts import Interrupts
from ...register_comfy.ops import Converter


class WrongFramework(Fallback, TypeError):
    """A torch tensor where a OneFlow tensor belongs, or the reverse."""


class NoTorchTensors(TorchFunctionMode):
    """Stops a converter as soon as it makes a torch tensor."""

    def __init__(self, node: fx.Node) -> None:
        super().__init__()
        self._node = node

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        callers = (frame for frame, _ in walk_stack(inspect.currentframe()))
        if isinstance(result, torch.Tensor) and not Interrupts().include(callers):
            raise WrongFramework(f"the converter for {describe(self._node)} made a torch tensor in a OneFlow graph")
        return result


def refuse_torch_tensors(node: fx.Node, converter: Converter) -> None:
    """Looks at the node's arguments, and at the outer variables that its converter names."""
    reachable: list[Any] = [node.args, node.kwargs]
    if inspect.isfunction(converter):
        reachable.extend(inspect.getclosurevars(converter)[:2])
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves(reachable)):
        raise WrongFramework(f"{describe(node)} is handed a torch tensor in a OneFlow graph")


def describe(node: fx.Node) -> str:
    """The operation as an error names it. An input goes by the first operation that reads it."""
    if node.op == "placeholder":
        return describe(next(iter(node.users)))
    patch = node.meta.get("patch")
    return f"the operation {name_of(node.target)}" + (f" (in the patch {patch})" if patch else "")


def kind(value: Any) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(tree, found.append)
    return found
