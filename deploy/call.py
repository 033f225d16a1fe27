"""One call of a block: its arguments, its cache key and its graph breaks."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..graph.fallback import Fallback, Reason
from ..graph.recorder import Recorder
from ..graph.sizes import free_shape
from ..graph.tree import fill, flatten
from .layout import stock_arguments
from .report import Report

OnBreak = Callable[[Hashable, Any], Any]

EDITS_ITS_ARGUMENTS = Reason("the block edits a list or a dict that it is passed")


@dataclass
class Submodule:
    """A placeholder for one of the block's submodules among a graph break's arguments."""

    path: str


class Call:
    """A call with tensors and plain values only. A host subclasses it for blocks and models that take patches.

    A call's *outcome* is its return value plus any side effects, as data. `run` or a replay produces the outcome, and
    `finish` applies it.
    """

    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], others: Sequence[torch.Tensor] = ()
    ) -> None:
        """Flattens the arguments and the extra inputs `others`. Raises `Fallback` if no key can describe them."""
        self.module, self.args, self.kwargs, self._others = module, args, kwargs, others
        self._outline, self.tensors, integers = self._flatten()
        self.sizes = [torch.Size(integers)] if integers else []
        """The integer arguments, which a recording for any size takes as one more input."""
        forms = tuple([(free_shape(t.shape), t.dtype, t.device) for t in self.tensors])
        self.key: Hashable = type(self).__qualname__, self._outline, forms
        """The cache key: all that a recording may depend on, except `shapes`. The class fixes the outcome's form."""
        self.shapes = (*[tensor.shape for tensor in self.tensors], *self.sizes)

    def _flatten(self) -> tuple[Hashable, list[torch.Tensor], list[int]]:
        integers: list[int] = []
        return *flatten((self.args, self.kwargs, self._others), integers=integers), integers

    @contextmanager
    def on_copies(self, tensors: Sequence[torch.Tensor], sizes: Sequence[torch.Size]) -> Iterator[None]:
        """Temporarily replaces the arguments with new containers that hold these tensors and sizes."""
        real = self.args, self.kwargs
        self.args, self.kwargs, _ = fill(self._outline, [*tensors, *sizes])
        try:
            yield
        finally:
            self.args, self.kwargs = real

    def fingerprint(self) -> Hashable:
        """Returns a value that changes if the block mutates a list, a dict or an object among its arguments."""
        try:
            form, tensors, integers = self._flatten()
        except Fallback:
            return None
        return form, *map(id, tensors), *map(id, integers)

    def assumptions(self) -> Hashable:
        """Returns what the recorded code turned out to depend on beyond the key. `meets` checks it for a later call."""
        return None

    def meets(self, assumptions: Hashable) -> bool:
        return True

    def finish(self, outcome: Any) -> Any:
        """Applies an outcome's side effects and returns the block's result."""
        return outcome

    def use_stock_layout(self) -> None:
        self.args, self.kwargs = stock_arguments(self.args, self.kwargs)
        self._outline, self.tensors, _ = self._flatten()

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Any:
        """Runs the block eagerly and returns the outcome.

        Opaque code is not called here. It is passed to `on_break(site, arguments)`, which returns its result.
        """
        return self.module(*self.args, **self.kwargs)

    def resume(self, on_break: OnBreak) -> Any:
        """Runs the block eagerly on the real arguments after an abandoned attempt, and returns its result.

        The opaque code at the first graph breaks has already run, and `on_break` plays back its results.
        """
        return self.finish(self.run(on_break, None))

    def on_playback_end(self) -> None:
        """Is called once `on_break` has played back the last saved result."""

    def patches_are_unchanged(self) -> bool:
        """Returns whether the block's patches still match the key, after the opaque code that has run so far."""
        return True

    def symbol_for(self, value: Any) -> Any:
        """Returns the placeholder that a recording stores for a graph break's argument, or None if it needs none."""
        if isinstance(value, nn.Module):
            return next((Submodule(path) for path, each in self.module.named_modules() if each is value), None)
        return None

    def resolve(self, value: Any) -> Any:
        """Turns a placeholder from `symbol_for` into the value that stock would pass. Other values are unchanged."""
        return self.module.get_submodule(value.path) if type(value) is Submodule else value

    def invoke(self, site: Hashable, arguments: Any) -> Any:
        """Calls the opaque code at a graph break."""
        raise LookupError(f"this call has no opaque code at {site}")

    def describe(self, outcome: Any, report: Report) -> None:
        """Adds to `report` how the patches ran in a replay."""
