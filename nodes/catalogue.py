"""The registry of all nodes, by the ids that workflows use."""

from ..host import executor
from ..host.page import routes
from . import added, boosters, compat, diagnostics, loaders, speedup

NODE_CLASS_MAPPINGS = speedup.NODES | loaders.NODES | boosters.NODES | diagnostics.NODES | compat.NODES | added.NODES
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}  # type: ignore[attr-defined]

executor.install()
routes.install(NODE_CLASS_MAPPINGS.keys())
