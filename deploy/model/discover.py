"""Finds a network's blocks by structure: the modules in its lists that have their own code and child layers."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

_GENERIC = (nn.Module, nn.ModuleList, nn.ModuleDict, nn.Sequential)


def has_code_and_layers(module: nn.Module) -> bool:
    return bool(module._modules) and type(module) not in _GENERIC


def block_classes(network: nn.Module) -> set[type]:
    """Returns the classes that stand in a `ModuleList` or repeat in a `Sequential`.

    A `Sequential` also chains the parts of one small layer, hence the repetition. Without either, the classes that
    repeat among the network's own attributes are taken.
    """
    listed: set[type] = set()
    chained: Counter[type] = Counter()
    for module in network.modules():
        listed.update(_child_classes(module) if isinstance(module, nn.ModuleList) else ())
        chained.update(_child_classes(module) if isinstance(module, nn.Sequential) else ())
    return listed | _repeated(chained) or _repeated(Counter(_child_classes(network)))


def _child_classes(module: nn.Module) -> list[type]:
    return [type(child) for child in module.children() if has_code_and_layers(child)]


def _repeated(counts: Counter[type]) -> set[type]:
    return {kind for kind, count in counts.items() if count > 1}


def outermost(
    module: nn.Module, is_wanted: Callable[[str, nn.Module], bool], prefix: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yields the path and module of each descendant that `is_wanted`, without looking inside those."""
    for name, child in module.named_children():
        if is_wanted(prefix + name, child):
            yield prefix + name, child
        else:
            yield from outermost(child, is_wanted, f"{prefix}{name}.")
