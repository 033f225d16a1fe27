"""Takes a network that has no record of its own by its structure.

The network itself runs as it is, and each call of a block is redirected. If a block cannot be recorded, the modules
inside it are tried in its place.
"""

from torch import nn

from ...deploy.discover import block_classes, has_code_and_layers, outermost
from ...deploy.proxy import Kind
from ...deploy.report import Work
from ...graph.fallback import Fallback
from .family import Family
from .work import by_layer

_WITHOUT_PIXELS = ("img_mod.", "modulation", "adaln", "txt", "add_", "context_", "cross_attn.k", "cross_attn.v")
"""The status leaves out the layers that see one vector for each image, or a prompt's few tokens."""
_SIDES = {"encode": "decoder", "decode": "encoder"}
_LABEL = "layer_id"


def family_of(network: nn.Module, name: str, title: str | None = None) -> Family:
    """Raises `Fallback` if it has no blocks."""
    if not (kinds := block_classes(network)):
        raise Fallback(f"{type(network).__name__} has no list of blocks")

    def work(network: nn.Module, method: str) -> Work:
        lists = [path for path, _ in outermost(network, lambda _, module: isinstance(module, (nn.ModuleList, *kinds)))]
        return by_layer(network, lists, {}, without_pixels=_WITHOUT_PIXELS)

    return Family(
        name,
        recognises=lambda network: True,
        classify=lambda path, module: Kind.BLOCK if type(module) in kinds else Kind.OTHER,
        work=work if name in ("UNet", "ControlNet") else work_of_a_coder,
        title=title,
        is_part=has_code_and_layers,
        engines=("cuda",),
        labels=frozenset() if _is_read(_LABEL, network) else frozenset([_LABEL]),
    )


def work_of_a_coder(network: nn.Module, method: str) -> Work:
    """For a VAE or an upscaler."""
    parts = [part for part, _ in network.named_children() if _SIDES.get(method, " ") not in part]
    return by_layer(network, parts, _resamplers(network))


def _resamplers(network: nn.Module) -> dict[type, float]:
    """A guess from the classes' names, which only the status uses."""
    factors = {"upsample": 4, "pixelshuffle": 4, "downsample": 1 / 4}
    kinds = set(map(type, network.modules()))
    return {kind: factor for kind in kinds for word, factor in factors.items() if word in kind.__name__.lower()}


def _is_read(attribute: str, network: nn.Module) -> bool:
    classes = {base for kind in set(map(type, network.modules())) for base in kind.__mro__}
    methods = [member for kind in classes for key, member in vars(kind).items() if key != "__init__"]
    return any(attribute in method.__code__.co_names for method in methods if hasattr(method, "__code__"))
