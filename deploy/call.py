"""One call of a block, as the deployable module sees it."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from ..graph.recorder import Recorder
from ..graph.tree import flatten
from .layout import stock_arguments
from .report import Report

OnBreak = Callable[[Hashable, Any], Any]


def keyed(arguments: Any) -> tuple[Hashable, list[Tensor]]:
    """All that a recording may depend on in `arguments`, and their tensors. Engines take any strides."""
    outline, tensors = flatten(arguments)
    return (outline, tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors])), tensors


class Call:
    """A call with tensors and plain values only. A host subclasses it for blocks and models that take patches."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raises `Fallback` for arguments that no key can describe."""
        self.module, self.args, self.kwargs = module, args, kwargs
        self.key, self.tensors = keyed((args, kwargs))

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
        self.tensors = flatten((self.args, self.kwargs))[1]

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Any:
        """Runs the block's own code and gives the outcome: its result, with whatever else it left behind.

        Opaque code is not called here but reported to `on_break(site, arguments)`, which gives its result.
        """
        return self.module(*self.args, **self.kwargs)

    def invoke(self, site: Hashable, arguments: Any) -> Any:
        """Calls the opaque code at a graph break."""
        raise LookupError(f"this call has no opaque code at {site}")

    def describe(self, outcome: Any, report: Report) -> None:
        """Adds to the report what became of the patches in a replay."""
