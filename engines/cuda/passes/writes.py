"""Lets a chain of writes into slices share one copy of the whole tensor. It runs after every other pass."""

from torch import fx

from ....graph.edit import calls, is_call
from ....graph.writes import put_part

_MAKE_A_NEW_TENSOR = "add sub mul div addcmul neg __radd__ __rsub__ __rmul__ size".split()


def chain_writes(graph: fx.Graph) -> None:
    order = {node: position for position, node in enumerate(graph.nodes)}

    def is_over_before(reader: fx.Node, write: fx.Node) -> bool:
        if is_call(reader, "__getitem__", "getitem", "narrow", "chunk", "split"):
            return order[reader] < order[write] and all(is_over_before(user, write) for user in reader.users)
        return is_call(reader, *_MAKE_A_NEW_TENSOR) and order[reader] < order[write]

    for write in calls(graph, "with_part"):
        whole, values = write.args[:2]
        readers = (
            [user for user in whole.users if user is not write] if is_call(whole, "with_part", "put_part") else None
        )
        if readers is not None and values is not whole and all(is_over_before(user, write) for user in readers):
            write.target = put_part
