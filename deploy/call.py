"""One call of a block, as the deployable module sees it."""

from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any

import torch
from torch import nn

from ..graph.fallback import Fallback
from ..graph.recorder import Recorder
from ..graph.sizes import free_shape
from ..graph.tree import Constant, flatten
from .layout import stock_arguments
from .report import Report

OnBreak = Callable[[Hashable, Any], Any]


class Call:
    """A call with tensors and plain values only. A host subclasses it for blocks and models that take patches."""

    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], others: Sequence[torch.Tensor] = ()
    ) -> None:
        """`others` are inputs that are not arguments. Raises `Fallback` for arguments that no key can describe."""
        self.module, self.args, self.kwargs, self._others = module, args, kwargs, others
        self.sizes = [value for value in (*args, *kwargs.values()) if type(value) is torch.Size]
        self._outline, self.tensors = self._flatten()
        forms = tuple([(free_shape(t.shape), t.dtype, t.device) for t in self.tensors])
        self.key: Hashable = type(self).__qualname__, self._outline, forms
        """All that a recording may depend on, apart from `shapes`. The class decides the form of the outcome."""
        self.shapes = (*[tensor.shape for tensor in self.tensors], *self.sizes)

    def use_sizes(self, sizes: Sequence[torch.Size]) -> None:
        """Replaces the `torch.Size` arguments."""
        self.args, self.kwargs = self._with_sizes(sizes)

    def _flatten(self) -> tuple[Hashable, list[torch.Tensor]]:
        return flatten((self._with_sizes([Constant(len(size)) for size in self.sizes]), self._others))

    def _with_sizes(self, sizes: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not sizes:
            return self.args, self.kwargs
        left = list(sizes)
        args = tuple([left.pop(0) if type(value) is torch.Size else value for value in self.args])
        return args, {name: left.pop(0) if type(v) is torch.Size else v for name, v in self.kwargs.items()}

    def has_same_arguments(self) -> bool:
        """False if the block has edited a list or a dict that it was passed."""
        try:
            outline, tensors = self._flatten()
        except Fallback:
            return False
        return outline == self._outline and all(map(is_, tensors, self.tensors))

    def assumptions(self) -> Hashable:
        """What the recorded code turned out to depend on beyond the key."""
        return None

    def meets(self, assumptions: Hashable) -> bool:
        return True

    def finish(self, outcome: Any) -> Any:
        """Applies an outcome's side effects and gives the result."""
        return outcome

    def use_stock_layout(self) -> None:
        self.args, self.kwargs = stock_arguments(self.args, self.kwargs)
        self._outline, self.tensors = self._flatten()

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Any:
        """Runs the block's own code and gives the outcome: its result, with whatever else it left behind.

        Opaque code is not called here but reported to `on_break(site, arguments)`, which gives its result.
        """
        return self.module(*self.args, **self.kwargs)

    def resume(self, on_break: OnBreak) -> Any:
        """Gives the result of the block's own code on the real arguments, after an attempt that was given up.

        The opaque code at the first graph breaks has run already, and `on_break` gives its results.
        """
        return self.finish(self.run(on_break, None))

    def on_last_answer(self) -> None:
        """`on_break` has given the last of those results."""

    def invoke(self, site: Hashable, arguments: Any) -> Any:
        """Calls the opaque code at a graph break."""
        raise LookupError(f"this call has no opaque code at {site}")

    def describe(self, outcome: Any, report: Report) -> None:
        """Adds to the report what became of the patches in a replay."""
