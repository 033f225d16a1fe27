"""Disables the allocation recorder of ComfyUI versions after 0.33 during our model calls.

A model's forward starts the recorder, and whatever a block then allocates must be freed by the end of that block. Our
weight copies, buffers and captures outlive a block, so for one call ComfyUI runs as it does under
`--disable-comfy-compiler`.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ...graph.swap import swapped
from ..needs import require


@contextmanager
def unrecorded() -> Iterator[None]:
    prefetch = sys.modules.get("comfy.model_prefetch")
    with ExitStack() as stack:
        if prefetch and hasattr(prefetch, "malloc_graph_begin"):
            require(prefetch, "malloc_graph_enabled pause_malloc_graph")
            stack.enter_context(prefetch.pause_malloc_graph())  # Our caller may have started the recorder already.
            stack.enter_context(swapped(prefetch, "malloc_graph_enabled", lambda device: False))
        yield
