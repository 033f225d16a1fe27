"""Helpers for passes that look for patterns in a graph and replace them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from torch import fx

from .effects import name_of


def copied(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def is_call(node: Any, *names: str) -> TypeGuard[fx.Node]:
    """Returns whether `node` calls one of `names`. `torch.add`, `Tensor.add` and `+` share only their name."""
    return isinstance(node, fx.Node) and node.op == "call_function" and name_of(node.target) in names


def is_private(node: Any, *names: str) -> TypeGuard[fx.Node]:
    """Returns whether `node` calls one of `names` and has a single user, into which it can therefore be fused."""
    return is_call(node, *names) and len(node.users) == 1


def only_user(node: fx.Node) -> Any:
    """Returns the node's single user, or None if it has none or several."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_weight(node: Any) -> bool:
    return isinstance(node, fx.Node) and "weight" in node.meta


def calls(graph: fx.Graph, *names: str) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and name_of(node.target) in names]


def arguments(node: fx.Node, *required: str, **defaults: Any) -> list[Any]:
    """Returns a call's arguments in signature order, whether they were passed by position or by keyword."""
    given = {**defaults, **dict(zip((*required, *defaults), node.args, strict=False)), **node.kwargs}
    return [given[name] for name in (*required, *defaults)]


def insert(before: fx.Node, function: Callable[..., Any], *args: Any, like: fx.Node | None = None) -> fx.Node:
    """Inserts a call ahead of `before`. `like` is a node whose result has the same shape and dtype."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    if like is not None:
        node.meta["spec"] = like.meta["spec"]
    return node


def replace(old: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    new = insert(old, function, *args, like=old)
    substitute(old, new)
    return new


def replace_all(olds: Sequence[fx.Node], function: Callable[..., Any], *args: Any, at: int = 0) -> None:
    """Replaces several calls, in graph order, by one that returns their results and runs where `olds[at]` did."""
    together = insert(olds[at], function, *args)
    parts = [insert(olds[at], operator.getitem, together, index, like=old) for index, old in enumerate(olds)]
    for old, part in reversed(list(zip(olds, parts, strict=True))):
        substitute(old, part)


def substitute(old: fx.Node, new: fx.Node) -> None:
    """Replaces all uses of `old` with `new`, and erases the calls that become dead, so that user counts stay exact."""
    old.replace_all_uses_with(new)
    unused = [old]
    while unused:
        node = unused.pop()
        if node.op == "call_function" and not node.users and not node._erased:
            unused += node.all_input_nodes
            node.graph.erase_node(node)
