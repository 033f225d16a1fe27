"""Names each sampler that runs a model which the switch never saw. It looks whenever a node reports progress."""

import weakref
from typing import Any

from torch import nn

from ...deploy.report import Report
from ...graph.fallback import Reason
from ..models import denoiser
from ..status import tracking

_UNSEEN = Reason(
    "this node ran a model that the switch never saw",
    "give it a model from a loader node, if it loads or keeps one by itself",
)

declined: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The models that the switch saw and left as stock, for a reason that the status gives already."""


def watch_samplers(progress: Any) -> None:
    """`progress` is ComfyUI's registry, which lasts for one prompt."""
    import comfy.model_management as manager
    from comfy_execution.progress import ProgressHandler

    named = set()

    class Watch(ProgressHandler):
        def update_handler(self, node_id: str, *_: Any, **__: Any) -> None:
            for loaded in list(manager.current_loaded_models):
                # A model has a current patcher only while it samples.
                patcher = getattr(getattr(loaded.model, "model", None), "current_patcher", None)
                if patcher and not (node_id in named or patcher.model in declined or denoiser.is_sped_up(patcher)):
                    named.add(node_id)
                    report = Report("UNet", "stock", reasons={_UNSEEN: set()}, title="Model")
                    tracking.track(None, report)
                    tracking.log_report(None, report)

    if __name__ not in progress.handlers:
        progress.register_handler(Watch(__name__))
