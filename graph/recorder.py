"""Watches one ordinary eager call and writes down its tensor operations.

The recorder never changes or interrupts the call. When it meets something that a replay would get wrong, it notes
why, stops watching and lets the call finish, so that stateful code still runs exactly once.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from . import effects
from .fallback import Fallback, Reason
from .program import Break, Program
from .spec import Spec
from .tape import Op, Section, Storage, Value, divide
from .tree import PLAIN, fill, flatten, outline


class Recorder(TorchFunctionMode):
    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        weights: Sequence[tuple[str, torch.Tensor]],
        is_pure: Callable[[Callable[..., Any]], bool],
        untrusted: Callable[[str], str | None],
    ) -> None:
        """`is_pure` accepts a torch callable. `untrusted` names the owner of a source file that is not trusted."""
        super().__init__()
        self._is_pure, self._untrusted = is_pure, untrusted
        self._device = inputs[0].device
        self._numbers = itertools.count()
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._sections = [Section()]
        self._reason: Reason | None = None
        self._paused = False
        self._patch: str | None = None
        self._entry: FrameType | None = None
        for tensor in inputs:
            self._track(tensor, Storage(None))
        for position, (name, tensor) in enumerate(weights):
            if id(tensor) not in self._values:
                self._track(tensor, Storage(None)).weight = (position, name)
            else:
                self.fall_back(Reason(f"the weight {name} is also reached under another name"))

    def watch(self, function: Callable[[], Any]) -> Any:
        self._entry = sys._getframe()
        try:
            with self:
                return function()
        finally:
            self._entry = None

    def program(self, result: Any) -> Program:
        """The recording, ending in `result`. Raises `Fallback` if it would not be true to the call."""
        if self._reason:
            raise Fallback(self._reason)
        return divide(self._sections, self._hand_on(result))

    def fall_back(self, reason: Reason) -> None:
        self._reason = self._reason or reason

    def graph_break(self, site: Hashable, arguments: Any, run: Callable[[], Any]) -> Any:
        """Ends the current piece and calls `run` unwatched, as every replay will."""
        if self._reason:
            return run()
        with self.paused():
            result = run()
            try:
                handed = self._hand_on(arguments)
                returned, tensors = flatten(result)
            except Fallback as fallback:
                self.fall_back(fallback.reason)
                return result
            # A later call of the patch may return new tensors where this one returned its arguments.
            tensors = [tensor.detach() for tensor in tensors]
            values = [self._track(tensor, Storage(None)) for tensor in tensors]
            specs, numbers = tuple(value.spec for value in values), tuple(value.number for value in values)
            self._sections[-1].graph_break = Break(site, handed, returned, specs, numbers)
            self._sections.append(Section())
            return fill(returned, tensors)

    def include(
        self, function: Callable[..., Any], inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Writes down a call that ran unwatched, and for which the caller vouches. Its outputs are new tensors."""
        try:
            reads = [self._value(tensor) for tensor in inputs]
        except Fallback as fallback:
            self.fall_back(fallback.reason)
        else:
            made = [self._track(tensor, Storage(len(self._sections))) for tensor in outputs]
            self._sections[-1].ops.append(Op(function, tuple(reads), {}, reads, made, None))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    @contextmanager
    def converting(self, patch: str) -> Iterator[None]:
        """Records a patch that the registry vouches for, wherever its code lives."""
        self._patch = patch
        try:
            yield
        finally:
            self._patch = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not (self._paused or self._reason):
            try:
                self._check_callers()
                self._write_down(function, args, kwargs, result)
            except Fallback as fallback:
                self.fall_back(Reason(f"{fallback} (in the patch {self._patch})") if self._patch else fallback.reason)
        return result

    def _check_callers(self) -> None:
        frame = None if self._patch else sys._getframe(2)
        while frame is not None and frame is not self._entry:
            if owner := self._untrusted(frame.f_code.co_filename):
                raise Fallback(f"code from {owner} runs inside the block")
            frame = frame.f_back

    def _write_down(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if effects.changes_nothing(function, args, kwargs, result):
            return
        name = effects.name_of(function)
        pure = effects.out_of_place(function, kwargs)
        if pure:
            function, kwargs = pure
        if not self._is_pure(function) or effects.is_unrepeatable(function, args, kwargs):
            raise Fallback(f"the operation {name} cannot be replayed")

        sources: list[torch.Tensor] = []
        reads: list[Value] = []

        def read(argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                sources.append(argument)
                reads.append(self._value(argument))
                return reads[-1]
            if type(argument) in PLAIN:
                return argument
            raise Fallback(f"the operation {name} is given a {type(argument).__name__}")

        arguments: Any = fx.node.map_aggregate((tuple(args), kwargs), read)
        made: Value | list[Value]
        if pure:
            made = self._overwrite(name, result, sources, reads)
        elif isinstance(result, torch.Tensor):
            if any(result is source for source in sources):
                return
            made = self._result(name, result, sources, reads)
        elif type(result) in (tuple, list) and all(isinstance(item, torch.Tensor) for item in result):
            made = [self._result(name, item, sources, reads) for item in result]
        else:
            raise Fallback(f"the operation {name} reads a tensor's values in Python")
        self._sections[-1].ops.append(Op(function, arguments[0], arguments[1], reads, made, self._patch))

    def _result(self, name: str, tensor: torch.Tensor, sources: list[torch.Tensor], reads: list[Value]) -> Value:
        if tensor.device != self._device:
            raise Fallback(f"the operation {name} leaves {self._device}")
        address = tensor.untyped_storage().data_ptr()
        for source, value in zip(sources, reads, strict=True):
            if source.untyped_storage().data_ptr() == address:
                return self._track(tensor, value.storage)
        return self._track(tensor, Storage(len(self._sections)))

    def _overwrite(self, name: str, tensor: torch.Tensor, sources: list[torch.Tensor], reads: list[Value]) -> Value:
        """An in-place call is recorded out of place, which is equivalent while nothing else reads that memory."""
        storage = reads[0].storage
        if storage.piece != len(self._sections) or any(source.dtype != tensor.dtype for source in sources):
            raise Fallback(f"the operation {name} writes in place to a tensor that the graph does not own")
        storage.writes += 1
        return self._track(tensor, storage)

    def _track(self, tensor: torch.Tensor, storage: Storage) -> Value:
        value = Value(next(self._numbers), Spec.of(tensor), storage, storage.writes)
        self._values[id(tensor)] = (weakref.ref(tensor), value)
        return value

    def _value(self, tensor: torch.Tensor) -> Value:
        reference, value = self._values.get(id(tensor), (None, None))
        if reference is None or value is None or reference() is not tensor:
            raise Fallback("the block uses a tensor that is neither an input nor a weight")
        if value.writes != value.storage.writes:
            raise Fallback("the block reads a tensor after writing to it through a view")
        return value

    def _hand_on(self, tree: Any) -> Hashable:
        def number(tensor: torch.Tensor) -> int:
            value = self._value(tensor)
            if value.weight:
                raise Fallback(f"the block hands out its weight {value.weight[1]}")
            self._sections[-1].handed_on.append(value)
            return value.number

        return outline(tree, number)
