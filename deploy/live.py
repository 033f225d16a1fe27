"""Live layers: a program calls them as they are, and never reads their weights.

So their weights may be quantised, streamed or patched on each call, and the engine still fuses what lies between them.
A check calls them once more than stock would, so their code has to be trusted.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..graph.fallback import Reason
from ..graph.recorder import Recorder
from ..graph.tape import call_layer
from .context import Policy
from .guards.trust import added_code
from .layers import REDIRECT


class LiveLayers:
    def __init__(self, modules: dict[str, nn.Module], policy: Policy) -> None:
        """`modules` are a block and its descendants, by path."""
        self.by_path = {
            path: module for path, module in modules.items() if not module._modules and policy.is_live(module)
        }
        self.others = {path: module for path, module in modules.items() if path not in self.by_path}
        self._policy = policy

    def check(self) -> Reason | None:
        """Why they must not be called from a program just now. The guard covers their classes."""
        for layer in self.by_path.values():
            for function in filter(None, [*added_code(layer, "forward", REDIRECT), *self._policy.functions_of(layer)]):
                if reason := self._policy.trust.check_function(function, f"a {type(layer).__name__}"):
                    return reason
        return None

    @contextmanager
    def recorded_by(self, recorder: Recorder) -> Iterator[None]:
        """Inside this, a call of one of the layers is written down as one operation."""
        states = {layer: vars(layer) for layer in self.by_path.values()}
        before = {layer: state.get(REDIRECT) for layer, state in states.items()}
        for layer, state in states.items():
            state[REDIRECT] = partial(_record, recorder, layer)
        try:
            yield
        finally:
            for layer, state in states.items():
                del state[REDIRECT]
                if before[layer]:
                    state[REDIRECT] = before[layer]


def _record(recorder: Recorder, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Tensor) and not kwargs:
        return recorder.call_as_one_operation(call_layer, layer, args[0])[0]
    recorder.fall_back(Reason(f"a {type(layer).__name__} is passed more than one tensor"))
    return layer._call_impl(*args, **kwargs)
