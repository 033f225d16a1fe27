"""Keeps ComfyUI from reusing a cached result that was computed with the switch in another state.

A switched prompt has the same nodes as a stock one, so their cache keys would be equal. We add the switch's state to
the `IS_CHANGED` value of each node that runs a model. Loaders and text encoders stay shared.
"""

import logging
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from ..page.prompts import ancestry, signatures
from ..status.stages import RUN_A_MODEL, stage_of
from .patching import patched_attribute

log = logging.getLogger("onediff_comfy")

OFF = "off"
_MAX_SIGNATURES = 4096

_states: dict[str, str] = {}
"""The switch's state at the first run of each node that ran a model but whose sockets do not show it, by signature."""


class CacheKeys:
    def __init__(self, state: str) -> None:
        self._state = state
        self._signatures: dict[str, str] = {}
        self._memo: dict[str, bool] = {}
        """Memoises `_differs`, because ComfyUI queries a node once for each of its descendants."""
        self._dynprompt: Any = None

    def applied(self) -> AbstractContextManager[None]:
        import execution

        keys = self

        class IsChangedCache(execution.IsChangedCache):
            async def get(self, node_id: str) -> Any:
                changed = await super().get(node_id)
                return [changed, keys._state] if keys._differs(self.dynprompt, node_id) else changed

        return patched_attribute(execution, "IsChangedCache", IsChangedCache)

    def note_sped_up(self, node_ids: Iterable[str]) -> None:
        """Records that these nodes ran a model through the switch, and so did the nodes that expanded into them."""
        for node_id in node_ids if self._dynprompt else ():
            while node_id is not None:
                if node_id in self._signatures:
                    _states.setdefault(self._signatures[node_id], self._state)
                node_id = self._dynprompt.get_parent_node_id(node_id)
        for signature in list(_states)[:-_MAX_SIGNATURES]:
            del _states[signature]

    def _differs(self, dynprompt: Any, node_id: str) -> bool:
        if self._dynprompt not in (None, dynprompt) or (self._state == OFF and not _states):
            return False
        self._dynprompt = dynprompt
        if node_id not in self._memo:
            try:
                prompt = ChainMap(dynprompt.ephemeral_prompt, dynprompt.original_prompt)
                self._memo[node_id] = self._needs_state(prompt, node_id)
            except Exception:  # An exception would kill ComfyUI's worker, and an expansion's inputs can be anything.
                log.debug("onediff-comfy could not read node %s", node_id, exc_info=True)
                self._memo[node_id] = True
        return self._memo[node_id]

    def _needs_state(self, prompt: Mapping[str, Any], node_id: str) -> bool:
        if stage_of(prompt, node_id) in RUN_A_MODEL:
            return self._state != OFF
        if node_id not in self._signatures:
            wanted = ancestry(prompt, [node_id]) if self._signatures else prompt
            self._signatures = signatures({key: prompt[key] for key in wanted}) | self._signatures
        return _states.get(self._signatures.get(node_id, ""), self._state) != self._state
