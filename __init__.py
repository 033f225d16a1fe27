"""ComfyUI's entry point.

The nodes load on first use, so the package also imports where there is no ComfyUI.
"""

from typing import Any

WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    if name in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        from .nodes import catalogue

        return getattr(catalogue, name)
    if name == "deploy_pipeline":
        from .deploy.diffusers import deploy_pipeline

        return deploy_pipeline
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
