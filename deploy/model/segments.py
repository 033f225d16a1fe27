"""Groups the layers that stand between a `Sequential`'s blocks into segments, which can then be blocks themselves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from ...graph.ephemerons import EphemeronTable, by_module
from ..guards.trust import added_code
from .discover import outermost

IsBlock = Callable[[str, nn.Module], bool]


class Segment(nn.Sequential):
    """Two or more consecutive layers of a `Sequential`, one of which is a convolution."""


_segments: EphemeronTable[dict[str, Segment]] = by_module()
"""Each `Sequential`'s segments by the name of their first layer. They are kept, since a block is bound to an object."""


class _Regrouped(nn.Module):
    """A proxy for a `Sequential`. It is called through its segments, but indexed and iterated like the original."""

    def __init__(self, original: nn.Module, children: dict[str, Any]) -> None:
        vars(self).update(vars(original), _modules=children, _sequential=original)

    def forward(self, x: Tensor) -> Any:
        return nn.Sequential.forward(self._modules.values(), x)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_sequential"], name)

    def __getitem__(self, index: Any) -> Any:
        return self._sequential[index]

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._sequential)

    def __len__(self) -> int:
        return len(self._sequential)


@contextmanager
def segmented(network: nn.Module, is_block: IsBlock) -> Iterator[None]:
    """Regroups each plain `Sequential` outside the blocks for one call. A network with hooks is left as it is."""
    with ExitStack() as stack:
        if not (is_block("", network) or any(map(added_code, network.modules()))):
            _regroup_children(network, "", is_block, stack)
        yield


def _regroup_children(module: nn.Module, prefix: str, is_block: IsBlock, stack: ExitStack) -> None:
    for name, child in list(module.named_children()):
        if is_block(path := prefix + name, child):
            continue
        grouped = (
            _grouped(child, path + ".", is_block) if type(child).forward is nn.Sequential.forward else child._modules
        )
        if len(grouped) < len(child._modules):
            stack.callback(module._modules.__setitem__, name, child)
            module._modules[name] = child = _Regrouped(child, grouped)
        _regroup_children(child, path + ".", is_block, stack)


def _grouped(sequential: nn.Module, prefix: str, is_block: IsBlock) -> dict[str, Any]:
    """Returns the children of `sequential`, with each segment under the name of its first layer."""

    def holds_a_block(item: tuple[str, Any]) -> bool:
        path, child = prefix + item[0], item[1]
        return child is None or is_block(path, child) or any(outermost(child, is_block, path + "."))

    children, known = dict[str, Any](), _segments.setdefault(sequential, {})
    for has_blocks, items in groupby(sequential._modules.items(), holds_a_block):
        run: dict[str, Any] = dict(items)
        first, layers = next(iter(run)), list(run.values())
        if not has_blocks and len(run) > 1 and any(isinstance(layer, nn.Conv2d) for layer in layers):
            if list(known.get(first, ())) != layers:
                known[first] = Segment(*layers)
            run = {first: known[first]}
        children |= run
    return children
