"""Keeps torch tensors out of OneFlow's operations, where `flow_tensor + torch_tensor` is a segfault."""

import inspect
from traceback import walk_stack
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from ...graph.callers import Interrupts
from ...graph.effects import name_of
from ...graph.fallback import Fallback
from ...register_comfy.ops import Converter


class WrongFramework(Fallback, TypeError):
    """A torch tensor was found where a OneFlow tensor is required, or the reverse."""


class NoTorchTensors(TorchFunctionMode):
    """Raises `WrongFramework` as soon as a converter creates a torch tensor."""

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
    """Raises `WrongFramework` for a torch tensor in the node's arguments or in the converter's closure or globals."""
    reachable: list[Any] = [node.args, node.kwargs]
    if inspect.isfunction(converter):
        reachable.extend(inspect.getclosurevars(converter)[:2])
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves(reachable)):
        raise WrongFramework(f"{describe(node)} is handed a torch tensor in a OneFlow graph")


def describe(node: fx.Node) -> str:
    """Returns the node's name for error messages. A placeholder is named after its first user."""
    if node.op == "placeholder":
        return describe(next(iter(node.users)))
    patch = node.meta.get("patch")
    return f"the operation {name_of(node.target)}" + (f" (in the patch {patch})" if patch else "")


def type_name(value: Any) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(tree, found.append)
    return found
