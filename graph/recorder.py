"""Traces one eager call under a `TorchFunctionMode` and records its tensor operations.

Operations run on real tensors, but the traced code may see symbolic sizes. When the recorder meets something that a
replay would get wrong, it stores the reason. If the caller can restart, it aborts the call before that operation runs.
Otherwise it lets the call finish unrecorded, so that stateful code still runs exactly once.
"""

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode, _get_current_function_mode, handle_torch_function

from . import effects
from .addresses import storage_address
from .callers import Callers, OwnerOf, frames_below
from .fallback import Fallback, Reason
from .program import Break, Program
from .sizes import Dim, Expression, Formula, Size, dims, free_shape
from .spec import Spec
from .stops import Stopped, WritesToInput, must_defer_stop
from .tape import Op, Section, Storage, Value, divide, overlap
from .tree import PLAIN, Constant, concrete, fill, flatten, outline, tensors_in
from .writes import Views, with_part


class Recorder(TorchFunctionMode):
    """Records a single call. Use `record` to run it, and then `program` to get the result."""

    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        weights: Sequence[tuple[str, Any]],
        is_pure: Callable[[Callable[..., Any]], bool],
        owner_of: OwnerOf,
        sizes: Sequence[torch.Size] | None = None,
        *,
        may_restart: bool = False,
    ) -> None:
        """`is_pure` returns whether a torch callable may be recorded. `weights` are tensors or called layers.

        With `sizes`, the call's `torch.Size` arguments, the program is recorded with symbolic sizes. With
        `may_restart`, a write to an input raises `WritesToInput` before it happens, and a fallback raises `Stopped`.
        """
        super().__init__()
        self._callers = Callers(owner_of)
        self.bindings = self._callers.bindings
        self._any_size = sizes is not None
        self._conditions: set[Formula] = set()
        self._shapes: dict[int, torch.Size] = {}
        """The symbolic shape of each tensor that comes from outside the subgraphs."""
        self._is_pure, self._may_restart = is_pure, may_restart
        self._device = inputs[0].device
        self._numbers = itertools.count()
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._sections = [Section()]
        self._views = Views(self._numbers, lambda op: self._sections[-1].ops.append(op))
        self._guarded = {
            storage_address(tensor): at for at, tensor in enumerate(inputs) if may_restart and tensor.numel()
        }
        self._reason: Reason | None = None
        self._paused = self._is_read_only_break = self._is_stop_deferred = False
        self._patch: str | None = None
        self._patch_owners: set[str | None] = set()
        self._entry: FrameType | None = None
        for tensor in inputs:
            self._track_outside(tensor)
        self.sizes = [self._symbolic(next(self._numbers), size, [None] * len(size)) for size in sizes or ()]
        """The symbolic sizes to pass to the call in place of `sizes`."""
        for position, (name, tensor) in enumerate(weights):
            if id(tensor) not in self._values:
                self._track(tensor, Storage(False, is_external=True)).weight = (position, name)
            else:
                self.fall_back(Reason(f"the weight {name} is also reached under another name"))

    def record(self, function: Callable[[], Any]) -> Any:
        """Calls `function` while recording, and returns its result with concrete sizes."""
        self._entry = sys._getframe()
        try:
            with self:
                result = function()
            if self._reason and self._is_stop_deferred:
                self.fall_back(self._reason)
            with self._noting_fallbacks():
                self._outline = self._mark_escaping(result)
        finally:
            self._entry = None
        return concrete(result)

    def program(self) -> Program:
        """Returns the recorded program. Raises `Fallback` if a replay would not reproduce the call."""
        if self._reason:
            raise Fallback(self._reason)
        return divide(self._sections, self._outline, any_size=self._any_size)

    def fall_back(self, reason: Reason) -> None:
        self._reason = self._reason or reason
        if self._may_restart and self._entry:
            self._is_stop_deferred = must_defer_stop.get()()
            if not self._is_stop_deferred:
                raise Stopped(self._reason, self.bindings)

    @contextmanager
    def _noting_fallbacks(self) -> Iterator[None]:
        try:
            yield
        except Fallback as fallback:
            reason = fallback.reason
            if self._patch:
                summary = f"The patch {self._patch} does something that OneDiff cannot speed up."
                reason = Reason(f"{fallback} (in the patch {self._patch})", summary=summary)
            self.fall_back(reason)

    def graph_break(self, site: Hashable, arguments: Any, run: Callable[[Hashable, Any], Any]) -> Any:
        """Ends the current subgraph and calls `run` unrecorded, as every replay will."""
        with self.paused():
            with self._noting_fallbacks():
                outlined = self._mark_escaping(arguments)
            result = run(site, concrete(arguments))
            if self._reason:
                return result
            try:
                returned, tensors = flatten(result)
            except Fallback as fallback:
                self.fall_back(fallback.reason)
                return result
            # A later call of the patch may return new tensors where this one returned its arguments.
            tensors = [tensor.detach() for tensor in tensors]
            values = [self._track_outside(tensor) for tensor in tensors]
            if self._is_read_only_break:
                self._require_new(tensors, tensors_in(arguments))
                for value in values:
                    value.storage.is_owned, value.storage.is_external = True, False
            specs, numbers = tuple(value.spec for value in values), tuple(value.number for value in values)
            self._sections[-1].graph_break = Break(site, outlined, returned, specs, numbers)
            self._sections.append(Section())
            return fill(returned, tensors)

    @contextmanager
    def read_only_break(self) -> Iterator[None]:
        """Declares that the graph break inside this context only reads its arguments and returns new tensors."""
        self._is_read_only_break = True
        try:
            yield
        finally:
            self._is_read_only_break = False

    def _require_new(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        taken = {storage_address(each) for each in inputs if isinstance(each, torch.Tensor) and each.numel()}
        if not all(isinstance(each, torch.Tensor) and storage_address(each) not in taken for each in outputs):
            self.fall_back(Reason("a layer returns something other than a new tensor"))

    def call_as_one_operation(
        self, function: Callable[..., list[torch.Tensor]], *inputs: Any, is_layer: bool = False
    ) -> Any:
        """Calls `function` and records the call as one operation. The caller vouches for it.

        A layer must return new tensors and run only trusted code, since a capture would skip that code.
        """
        with self._noting_fallbacks():
            self._check_callers()
        with self.paused():
            with _CallerCheck(self) if is_layer else nullcontext():
                outputs = function(*inputs)
            self._require_new(outputs, inputs if is_layer else ())
            self.include(function, inputs, outputs)
        return outputs

    def as_operation(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a Python function as if it were a torch operation, so that it is recorded whole."""
        if _get_current_function_mode() is not self:
            return function(*args, **kwargs)
        return handle_torch_function(function, (), *args, **kwargs)

    def include(self, function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        """Records, as one operation, a call that has already run. The caller vouches that its outputs are new."""
        try:
            args = [each if type(each) is Constant else self._value(each) for each in inputs]
        except Fallback as fallback:
            self.fall_back(fallback.reason)
        else:
            reads = [each for each in args if isinstance(each, Value)]
            made = [self._track(tensor, Storage(True)) for tensor in outputs]
            self._sections[-1].ops.append(Op(function, tuple(args), {}, reads, made, None))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends recording. It also pops the mode if it is on top, because a mode slows every torch call down."""
        was_paused, self._paused, on_top = self._paused, True, _get_current_function_mode() is self
        if on_top:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            self._paused = was_paused
            if on_top:
                self.__enter__()

    @contextmanager
    def converting(self, patch: str, owners: set[str | None]) -> Iterator[None]:
        """Records a patch that the registry vouches for, and whatever it calls in the packs `owners`."""
        self._patch, self._patch_owners = patch, owners
        try:
            yield
        finally:
            self._patch, self._patch_owners = None, set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._reason and not self._paused and self._is_stop_deferred:
            self.fall_back(self._reason)
        if not (self._paused or self._reason):
            with self._noting_fallbacks():
                if not self._check_callers():
                    return function(*args, **kwargs)
                self._require_repeatable(function, args, kwargs)
        result = function(*concrete(args), **concrete(kwargs)) if self._any_size else function(*args, **kwargs)
        if not (self._paused or self._reason):
            with self._noting_fallbacks():
                if effects.changes_nothing(function, args, kwargs):
                    return self._with_sizes(effects.name_of(function), args, kwargs, result)
                self._record_op(function, args, kwargs, result)
        return result

    def _require_repeatable(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if effects.changes_nothing(function, args, kwargs):
            return
        name, pure, targets = effects.name_of(function), function, args[:1]
        if assignment := effects.as_assignment(function, args, kwargs):
            pure, args = torch.Tensor.__getitem__, (args[0], assignment[0])
        elif forms := effects.out_of_place(function, kwargs):
            pure, targets = forms[0], args[: effects.count_of_targets(function)]
        else:
            targets = ()
        scatters = assignment and effects.advanced_indices(assignment[0])
        if scatters or not self._is_pure(pure) or effects.is_unrepeatable(pure, args, kwargs):
            raise Fallback(f"the operation {name} cannot be replayed")
        for target in targets:
            if storage_address(target) in self._guarded:
                raise WritesToInput(self._guarded[storage_address(target)])
            if not self._tracked(target).storage.is_owned:
                raise Fallback(f"the operation {name} writes in place to a tensor that the graph does not own")

    def _check_callers(self) -> bool:
        """Raises `Fallback` for untrusted code. Returns False inside a signal handler or a finalizer."""
        frames = frames_below(sys._getframe(2), lambda frame: frame is self._entry)
        if (reason := self._callers.untrusted(frames, self._patch_owners)) and not self._callers.is_interrupt(frames):
            raise Fallback(reason)
        return not reason

    def _with_sizes(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Returns the result of a metadata query such as `shape`, with symbolic sizes where they apply."""
        if not self._any_size or name not in effects.READ_SIZES:
            return result
        reference, value = self._values.get(id(args[0]), (None, None))
        if reference is None or value is None or reference() is not args[0] or value.weight:
            return result
        shape = self._shape(value)
        if name in ("stride", "is_contiguous"):
            self._fix(shape)
            return result
        if name in ("numel", "nelement"):
            return math.prod(shape)
        axis = 0 if name == "__len__" else (*args[1:], kwargs.get("dim"))[0]
        return shape if axis is None else shape[axis]

    def _shape(self, value: Value) -> torch.Size:
        known = self._shapes.get(value.number)
        return (
            self._symbolic(value.number, value.spec.shape, [None] * len(value.spec.shape)) if known is None else known
        )

    def _symbolic(self, number: int, shape: Sequence[int], fixed: Sequence[int | None]) -> torch.Size:
        sizes = [Size(n, Dim(number, axis), self._assume) if fixed[axis] is None else n for axis, n in enumerate(shape)]
        return torch.Size(sizes)  # type: ignore[arg-type]

    def _assume(self, condition: Formula) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self._sections[-1].ops.append(condition)

    @staticmethod
    def _fix(shape: torch.Size) -> None:
        for size in shape:
            int(size)  # The conversion adds the condition.

    def _record_op(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = effects.name_of(function)
        pure, assignment = effects.out_of_place(function, kwargs), effects.as_assignment(function, args, kwargs)
        if assignment:  # It is recorded as indexing, with the assigned values as one more argument.
            function, args, result = torch.Tensor.__getitem__, (args[0], *assignment), args[0]
        elif pure:
            count, (function, kwargs) = effects.count_of_targets(function), pure

        sources: list[torch.Tensor] = []
        reads: list[Value] = []

        def read(argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                sources.append(argument)
                reads.append(self._value(argument))
                return reads[-1]
            if type(argument) is Size:
                return argument.expression if isinstance(argument, int) else argument.specialize()
            if type(argument) in PLAIN:
                return argument
            raise Fallback(f"the operation {name} is given a {type(argument).__name__}")

        if assignment and self._is_own_view(*args):
            return
        arguments: Any = fx.node.map_aggregate((tuple(args), kwargs), read)
        made: Value | list[Value]
        if assignment:
            whole, index, values = arguments[0]
            function, arguments = with_part, ((whole, values, function, None, index), {})
            made = self._overwrite(name, result, sources[:1], reads)
        elif pure and result is None:
            made = self._replace(sources[:count], reads[:count])
        elif pure:
            made = self._overwrite(name, result, sources, reads)
        elif isinstance(result, torch.Tensor):
            if name in effects.MAY_COPY:
                reads[0].storage.size_decides_sharing = True
            if any(result is source for source in sources):
                return
            made = self._result(name, result, sources, reads)
            made.storage.size_decides_sharing |= name in effects.MAY_COPY
        elif type(result) in (tuple, list) and all(isinstance(item, torch.Tensor) for item in result):
            made = [self._result(name, item, sources, reads) for item in result]
        else:
            raise Fallback(f"the operation {name} reads a tensor's values in Python")
        if isinstance(result, torch.Tensor) and result.device != self._device:
            arguments = effects.on_device(self._device, *arguments, is_factory=not sources)
        op = Op(function, arguments[0], arguments[1], reads, made, self._patch)
        self._sections[-1].ops.append(op)
        for part, value in enumerate(made) if isinstance(made, list) else [(None, made)]:
            if not (pure or assignment) and any(value.storage is each.storage for each in reads):
                value.view = op, part

    def _is_own_view(self, whole: torch.Tensor, index: Any, values: Any) -> bool:
        """Returns whether this assigns a view back to its own place, as Python does at the end of `x[i] += y`."""
        (_, target), (_, given) = (self._values.get(id(each), (None, None)) for each in (whole, values))
        op = given.view[0] if target and given and given.view and given.writes == given.storage.writes else None
        if not (op and target and op.function is torch.Tensor.__getitem__ and op.reads[0] is target):
            return False
        return bool(op.args[1] == fx.node.map_aggregate(index, lambda each: getattr(each, "expression", each)))

    def _result(self, name: str, tensor: torch.Tensor, sources: list[torch.Tensor], reads: list[Value]) -> Value:
        # A replay builds on the device what the block builds from scratch on the CPU, so those specs name the device.
        pairs = zip(sources, reads, strict=True)
        is_from_scratch = tensor.is_cpu and all(x.is_cpu and value.spec.device == self._device for x, value in pairs)
        if tensor.device != self._device and not is_from_scratch:
            raise Fallback(f"the operation {name} leaves {self._device}")
        for source, value in zip(sources, reads, strict=True):
            # Tensors with no values all have the address 0.
            if storage_address(source) == storage_address(tensor) != 0:
                return self._track(tensor, value.storage)
        return self._track(tensor, Storage(True))

    def _overwrite(self, name: str, tensor: torch.Tensor, sources: list[torch.Tensor], reads: list[Value]) -> Value:
        """Returns the target's new value after an in-place call, which is recorded in functional form."""
        storage = reads[0].storage
        if any(source.dtype != tensor.dtype for source in sources):
            raise Fallback(f"the operation {name} writes in place, and mixes types")
        if storage.size_decides_sharing:
            for shape in self._shapes.values():
                self._fix(shape)
        value = self._views.written(reads[0])
        self._values[id(tensor)] = (weakref.ref(tensor), value)
        return value

    def _replace(self, tensors: list[torch.Tensor], olds: list[Value]) -> Value | list[Value]:
        """Tracks tensors that a library call has mutated as new values. Their old aliases may no longer be read."""
        for old in olds:
            old.storage.outdated.append(old)
        made = [self._track(tensor, Storage(True)) for tensor in tensors]
        return made if len(made) > 1 else made[0]

    def _track_outside(self, tensor: torch.Tensor) -> Value:
        value = self._track(tensor, Storage(False, is_external=True))
        if self._any_size:
            self._shapes[value.number] = self._symbolic(value.number, value.spec.shape, free_shape(value.spec.shape))
        return value

    def _track(self, tensor: Any, storage: Storage) -> Value:
        spec = Spec.of(tensor) if isinstance(tensor, torch.Tensor) else None
        spec = spec._replace(device=self._device) if spec and storage.is_owned else spec
        value = Value(next(self._numbers), spec, storage, storage.writes)
        self._values[id(tensor)] = (weakref.ref(tensor), value)
        return value

    def _tracked(self, tensor: torch.Tensor) -> Value:
        reference, value = self._values.get(id(tensor), (None, None))
        if reference is None or value is None or reference() is not tensor:
            raise Fallback("the block uses a tensor that is neither an input nor a weight")
        return value

    def _value(self, tensor: torch.Tensor) -> Value:
        """Returns the tensor's current value, after all the writes recorded so far."""
        value = self._tracked(tensor)
        if any(old.writes != value.writes or overlap(old, value) for old in value.storage.outdated):
            raise Fallback("the block reads a view of a tensor that a library has written to")
        self._values[id(tensor)] = (weakref.ref(tensor), value := self._views.current(value))
        return value

    def _mark_escaping(self, tree: Any) -> Hashable:
        def number(tensor: torch.Tensor) -> int:
            value = self._value(tensor)
            if value.spec.device != tensor.device:
                raise Fallback(f"the block hands out a tensor on {tensor.device}")
            if value.weight:
                raise Fallback(f"the block hands out its weight {value.weight[1]}")
            value.storage.is_owned &= self._is_read_only_break
            self._sections[-1].read_only += [value.number] * self._is_read_only_break
            self._sections[-1].escaping.append(value.number)
            return value.number

        def size(size: Size) -> Expression:
            self._sections[-1].escaping.extend(dim.number for dim in dims(size.expression))
            return size.expression

        return outline(tree, number, size)


class _CallerCheck(TorchFunctionMode):
    """Checks the callers of each torch operation without recording it."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._recorder._noting_fallbacks():
            self._recorder._check_callers()
        return function(*args, **(kwargs or {}))
