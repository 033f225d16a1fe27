"""One call of a block, as the deployable module sees it."""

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
    """Stands for one of the block's own modules among a graph break's arguments."""

    path: str


class Call:
    """A call with tensors and plain values only. A host subclasses it for blocks and models that take patches."""

    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], others: Sequence[torch.Tensor] = ()
    ) -> None:
        """`others` are inputs that are not arguments. Raises `Fallback` for arguments that no key can describe."""
        self.module, self.args, self.kwargs, self._others = module, args, kwargs, others
        self._outline, self.tensors, integers = self._flatten()
        self.sizes = [torch.Size(integers)] if integers else []
        """The integer arguments, which a recording for any size takes as one more input."""
        forms = tuple([(free_shape(t.shape), t.dtype, t.device) for t in self.tensors])
        self.key: Hashable = type(self).__qualname__, self._outline, forms
        """All that a recording may depend on, apart from `shapes`. The class decides the form of the outcome."""
        self.shapes = (*[tensor.shape for tensor in self.tensors], *self.sizes)

    def _flatten(self) -> tuple[Hashable, list[torch.Tensor], list[int]]:
        integers: list[int] = []
        return *flatten((self.args, self.kwargs, self._others), integers=integers), integers

    @contextmanager
    def on_copies(self, tensors: Sequence[torch.Tensor], sizes: Sequence[torch.Size]) -> Iterator[None]:
        """Inside this, the arguments are new lists, dicts and objects round these tensors and sizes."""
        real = self.args, self.kwargs
        self.args, self.kwargs, _ = fill(self._outline, [*tensors, *sizes])
        try:
            yield
        finally:
            self.args, self.kwargs = real

    def fingerprint(self) -> Hashable:
        """It changes if the block edits a list, a dict or an object that it is passed."""
        try:
            form, tensors, integers = self._flatten()
        except Fallback:
            return None
        return form, *map(id, tensors), *map(id, integers)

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
        self._outline, self.tensors, _ = self._flatten()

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

    def patches_are_unchanged(self) -> bool:
        """Whether the opaque code so far has left the block's patches as the key describes them."""
        return True

    def symbol_for(self, value: Any) -> Any:
        """What a recording keeps in place of an argument of a graph break, or None if that needs no symbol."""
        if isinstance(value, nn.Module):
            return next((Submodule(path) for path, each in self.module.named_modules() if each is value), None)
        return None

    def resolve(self, value: Any) -> Any:
        """The inverse of `symbol_for`, which gives what stock would pass. Other values stay as they are."""
        return self.module.get_submodule(value.path) if type(value) is Submodule else value

    def invoke(self, site: Hashable, arguments: Any) -> Any:
        """Calls the opaque code at a graph break."""
        raise LookupError(f"this call has no opaque code at {site}")

    def describe(self, outcome: Any, report: Report) -> None:
        """Adds to the report what became of the patches in a replay."""
