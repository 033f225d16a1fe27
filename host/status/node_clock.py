"""Times the nodes of one prompt, as a handler of ComfyUI's progress events."""

import time
from typing import Any


class NodeClock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        """Wall time by node id, in start order. Cached nodes are absent."""
        self.with_progress: set[str] = set()
        """The nodes that showed a progress bar."""
        self._running: str | None = None
        self._since = time.perf_counter()

    def handler(self) -> Any:
        from comfy_execution.progress import ProgressHandler

        clock = self

        class Handler(ProgressHandler):
            def start_handler(self, node_id: str, *_: Any, **__: Any) -> None:
                clock.stop()
                clock._running = node_id
                clock.seconds.setdefault(node_id, 0.0)

            def update_handler(self, node_id: str, *_: Any, **__: Any) -> None:
                clock.with_progress.add(node_id)

            def finish_handler(self, node_id: str, *_: Any, **__: Any) -> None:
                if node_id in clock.seconds:  # ComfyUI has been waiting for this node if it is asynchronous.
                    clock._running = node_id
                clock.stop()

        return Handler(__name__)

    def stop(self) -> None:
        """Adds the time since the last event to the running node."""
        now = time.perf_counter()
        if self._running is not None:
            self.seconds[self._running] += now - self._since
        self._running, self._since = None, now
