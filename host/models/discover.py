"""Builds a `Family` for a network that has no predefined one, by finding its blocks from its structure.

The network itself runs as it is, and each call of a block is redirected. If a block cannot be recorded, the modules
inside it are tried in its place.
"""

from torch import nn

from ...deploy.model.discover import block_classes, has_code_and_layers, outermost
from ...deploy.model.proxy import Kind
from ...deploy.model.segments import Segment
from ...graph.fallback import Fallback
from .family import Family
from .meter import Meter

_LABEL = "layer_id"


def family_of(
    network: nn.Module,
    name: str,
    title: str | None = None,
    *,
    runs_every_step: bool = False,
    may_be_a_block: bool = False,
) -> Family:
    """Returns a `Family` for `network`. Raises `Fallback` if it has no blocks, unless `may_be_a_block` is set."""
    if not (kinds := block_classes(network)) and not may_be_a_block:
        raise Fallback(f"{type(network).__name__} has no list of blocks")

    # A patch may swap a block's class at any time, so a block is also identified by its path.
    meter, paths = Meter(), {path for path, _ in outermost(network, lambda _, module: type(module) in kinds)}
    if not kinds:
        paths.add("")  # The network itself is the block.
    kinds.add(Segment)
    return Family(
        name,
        recognises=lambda network: True,
        classify=lambda path, module: Kind.BLOCK if type(module) in kinds or path in paths else Kind.OTHER,
        work=meter.work,
        measuring=meter.measuring,
        runs_every_step=runs_every_step,
        title=title,
        is_part=has_code_and_layers,
        engines=("cuda",),
        labels=frozenset() if _is_read(_LABEL, network) else frozenset([_LABEL]),
    )


def _is_read(attribute: str, network: nn.Module) -> bool:
    classes = {base for kind in set(map(type, network.modules())) for base in kind.__mro__}
    methods = [member for kind in classes for key, member in vars(kind).items() if key != "__init__"]
    return any(attribute in method.__code__.co_names for method in methods if hasattr(method, "__code__"))
