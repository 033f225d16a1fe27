"""Functionalisation: in-place writes are recorded as new values.

A write gives its target a new value. If the target is a view, its base gets a new value too, with the view scattered
back in, and every other view of that memory is regenerated when it is next read.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from .effects import name_of
from .fallback import Fallback
from .tape import Op, Storage, Value

_RESHAPES = frozenset("view view_as reshape flatten unflatten squeeze unsqueeze detach".split())
_SCATTERABLE_VIEWS = frozenset("__getitem__ narrow chunk split unbind transpose permute movedim t".split())


def with_part(
    whole: Tensor, values: Any, take: Callable[..., Any], part: int | None, *args: Any, **kwargs: Any
) -> Tensor:
    """Returns a copy of `whole` with `values` written into the view that `take` selects."""
    return put_part(whole.clone(), values, take, part, *args, **kwargs)


def put_part(
    whole: Tensor, values: Any, take: Callable[..., Any], part: int | None, *args: Any, **kwargs: Any
) -> Tensor:
    """Runs `with_part` in place, for an engine that knows that the old value of `whole` is dead."""
    view_of(whole, take, part, *args, **kwargs)[...] = values
    return whole


def view_of(whole: Tensor, take: Callable[..., Any], part: int | None, *args: Any, **kwargs: Any) -> Tensor:
    view = take(whole, *args, **kwargs)
    return view if part is None else view[part]


class Views:
    """Keeps the values that share a storage consistent after a write, by adding operations to the tape."""

    def __init__(self, numbers: Iterator[int], add: Callable[[Op], None]) -> None:
        """`add` appends a call to the recording."""
        self._numbers, self._add = numbers, add

    def written(self, target: Value) -> Value:
        """Registers a write to `target`, which must be current, and returns its new value."""
        storage = target.storage
        storage.writes += 1
        storage.newest = self._like(target, target.view)
        return storage.newest

    def current(self, value: Value) -> Value:
        """Returns `value` as it is after all writes to its storage, regenerating a stale view."""
        if value.writes == value.storage.writes:
            return value
        if value.view is None:
            return self._whole(value.storage)
        op, part = value.view
        reads: dict[int, Any] = {
            id(each): self.current(each) if each.storage is value.storage else each for each in op.reads
        }
        arguments: Any = (op.args, op.kwargs)
        arguments = fx.node.map_aggregate(arguments, lambda each: reads.get(id(each), each))
        again = Op(op.function, arguments[0], arguments[1], list(reads.values()), [], op.patch)
        if isinstance(op.result, list):
            again.result = [self._like(each, (again, index)) for index, each in enumerate(op.result)]
        else:
            again.result = self._like(op.result, (again, None))
        self._add(again)
        return again.result[part or 0] if isinstance(again.result, list) else again.result

    def _whole(self, storage: Storage) -> Value:
        """Scatters the last written view back into its base, and returns the base's new value."""
        assert storage.newest
        while (view := storage.newest).view:
            op, part = view.view
            source, name = next(each for each in op.reads if each.storage is storage), name_of(op.function)
            storage.newest = whole = self._like(source, source.view)
            if name in _RESHAPES and view.spec.dtype == source.spec.dtype:
                self._add(Op(torch.Tensor.reshape_as, (view, source), {}, [view, source], whole, op.patch))
            elif name in _SCATTERABLE_VIEWS and op.args and op.args[0] is source:
                args = (source, view, op.function, part, *op.args[1:])
                self._add(Op(with_part, args, op.kwargs, [source, view], whole, op.patch))
            else:
                raise Fallback(f"the block reads a tensor after writing to it through a view from {name}")
        return view

    def _like(self, value: Value, view: tuple[Op, int | None] | None) -> Value:
        return Value(next(self._numbers), value.spec, value.storage, value.storage.writes, view=view)
