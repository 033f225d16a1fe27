"""Live layers: a program calls them as they are, and never reads their weights.

So their weights may be quantised, streamed or patched on each call, and the engine still fuses what lies between them.
While they only read weights that stay in place, it may capture them too. A check calls them once more than stock
would, so their code has to be trusted.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..engines.derived import Placement
from ..graph.fallback import Reason, Untrusted
from ..graph.recorder import Recorder
from ..graph.tape import call_layer
from .context import Context
from .guards.guard import Guard
from .guards.trust import Trust, added_code
from .guards.weights import PLAIN_TENSORS
from .layers import REDIRECT, redirect


class LiveLayers:
    def __init__(self, modules: dict[str, nn.Module], context: Context, device: torch.device | None = None) -> None:
        """`modules` are a block and its descendants, by path. The block computes on `device`."""
        policy, self._source, self._device = context.policy, context.source, device
        self.by_path = {
            path: module for path, module in modules.items() if not module._modules and policy.is_live(module)
        }
        self.others = {path: module for path, module in modules.items() if path not in self.by_path}
        self._policy, self._are_plain = policy, False
        self._guard: Guard | None = None

    def check(self) -> Reason | None:
        """Why they must not be called from a program just now. The guard covers their classes."""
        self._are_plain = True
        for layer in self.by_path.values():
            for function in filter(None, [*added_code(layer, "forward", REDIRECT), *self._policy.functions_of(layer)]):
                self._are_plain = False
                if reason := self._policy.trust.check_function(function, f"a {type(layer).__name__}"):
                    return reason
        return None

    @contextmanager
    def pinned(self) -> Iterator[Placement | None]:
        """After `check`. Added code may keep state even if it is trusted, so it must run on every call."""
        with ExitStack() as stack:
            yield self._placement(stack) if self._are_plain else None

    def _placement(self, stack: ExitStack) -> Placement | None:
        tensors: list[Tensor] = []
        for layer in self.by_path.values():
            if (read := self._source.pin(layer, stack)) is None:
                return None
            tensors += [part for tensor in read if tensor is not None for part in _parts(tensor)]
        if any(type(tensor) not in PLAIN_TENSORS or tensor.device != self._device for tensor in tensors):
            return None
        if not (self._guard and self._guard.holds()):
            self._guard = Guard(self.by_path, {}, self._policy)
        kind = self._guard.structure, tuple([(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors])
        return Placement(kind, (self._guard, *map(Tensor.data_ptr, tensors)))

    @contextmanager
    def recorded_by(self, recorder: Recorder) -> Iterator[None]:
        """Inside this, a call of one of the layers is written down as one operation."""
        states = {layer: vars(layer) for layer in self.by_path.values()}
        before = {layer: state.get(REDIRECT) for layer, state in states.items()}
        for layer, state in states.items():
            state[REDIRECT] = redirect(layer, partial(_record, recorder, _Callers(recorder, self._policy.trust), layer))
        try:
            yield
        finally:
            for layer, state in states.items():
                del state[REDIRECT]
                if before[layer]:
                    state[REDIRECT] = before[layer]


def _parts(tensor: Any) -> list[Tensor]:
    """A quantised tensor is made of plain ones."""
    if type(tensor) in PLAIN_TENSORS or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


class _Callers(TorchFunctionMode):
    """Looks at the code that a layer runs, such as ComfyUI's casting functions, which a capture would skip."""

    def __init__(self, recorder: Recorder, trust: Trust) -> None:
        super().__init__()
        self._recorder, self._trust = recorder, trust

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not call_layer.__code__:
            space = frame.f_globals
            if str(space.get("__name__")).partition(".")[0] not in sys.stdlib_module_names:
                self._recorder.bindings.add_code(frame.f_code, space)
                if owner := self._trust.untrusted(space.get("__file__") or frame.f_code.co_filename):
                    self._recorder.fall_back(Untrusted(f"code from {owner} runs inside the block"))
            frame = frame.f_back
        return function(*args, **(kwargs or {}))


def _record(recorder: Recorder, callers: _Callers, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Tensor) and not kwargs:
        return recorder.call_as_one_operation(call_layer, layer, args[0], mode=callers)[0]
    recorder.fall_back(Reason(f"a {type(layer).__name__} is passed more than one tensor"))
    return layer._call_impl(*args, **kwargs)
