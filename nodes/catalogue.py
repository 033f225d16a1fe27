"""Every node, under the id that workflows know it by."""

from ..host.page import routes
from . import boosters, compat, diagnostics, loaders, speedup, switch

NODE_CLASS_MAPPINGS = speedup.NODES | loaders.NODES | boosters.NODES | diagnostics.NODES | compat.NODES | switch.NODES
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}  # type: ignore[attr-defined]

routes.install(NODE_CLASS_MAPPINGS.keys())
