"""Turns functional slice writes back into in-place ones where that is safe. This pass runs after every fusion."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, substitute
from ....graph.effects import name_of
from ....graph.writes import put_part, view_of
from .patterns import same_shape, same_type

_VIEWS = ("__getitem__", "getitem", "narrow", "chunk", "split")
_IN_PLACE = {name: getattr(Tensor, name + "_") for name in ("add", "sub", "mul", "div", "addcmul")}
_MAKE_A_NEW_TENSOR = """add sub mul div addcmul neg __radd__ __rsub__ __rmul__ size linear layer_norm rms_norm add_bias
    convolve convolve_chain narrow_convolve merge_axes two_level_linear attention
    scaled_dot_product_attention""".split()


def chain_writes(graph: fx.Graph) -> None:
    for write in calls(graph, "with_part"):
        whole, values = arguments(write, "whole", "values")
        maker = whole.args[0] if is_call(whole, "getitem") else whole
        if (
            is_call(maker, "with_part", "put_part", *_MAKE_A_NEW_TENSOR)
            and values is not whole
            and last_reads(whole, write) == {whole}
        ):
            write.target = put_part
    for write in calls(graph, "put_part"):
        whole, values, *place = write.args
        if is_private(values, *_IN_PLACE) and not values.kwargs and _is_own_place(values.args[0], write):
            function = _IN_PLACE[name_of(values.target)]
            update = insert(values, update_part, whole, function, values.args[1:], *place, like=write)
            update.kwargs = write.kwargs
            substitute(write, update)


def update_part(
    whole: Tensor, function: Callable[..., Any], operands: Sequence[Any], *place: Any, **kwargs: Any
) -> Tensor:
    """Calls an in-place `function` on a view of `whole`."""
    function(view_of(whole, *place, **kwargs), *operands)
    return whole


def last_reads(whole: fx.Node, write: fx.Node) -> set[fx.Node] | None:
    """Returns the arguments of `write` that may alias `whole`, or None if a later node may read that memory."""
    views, pending = {whole}, list(whole.users)
    while pending:
        if (reader := pending.pop()) > write:
            return None
        if not (reader is write or reader in views or is_call(reader, *_MAKE_A_NEW_TENSOR)):
            views.add(reader)
            pending += reader.users
    return views.intersection(write.all_input_nodes)


def _is_own_place(view: Any, write: fx.Node) -> bool:
    """Returns whether the write's values derive from the view that it overwrites, and nothing else reads the tensor."""
    given: Any = write.args
    whole, values, take, part, *args = given
    if not same_type(values, view) or not same_shape(values, view) or _readers(view) != [values]:
        return False
    if part is not None:
        if not (is_call(view, "getitem") and view.args[1] == part and _readers(view.args[0]) == [view]):
            return False
        view = view.args[0]
    is_taken_so = (view.target, view.args, view.kwargs) == (take, (whole, *args), write.kwargs)
    return is_taken_so and set(_readers(whole)) == {view, write}


def _readers(node: Any) -> list[fx.Node]:
    """Returns the users that read the values of `node`, directly or through views."""
    return [user for user in node.users if (_readers(user) if is_call(user, *_VIEWS) else not is_call(user, "size"))]
