"""Detects and undoes changes to a block in mid-call, such as a patch's, which later subgraphs would not see."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from ...graph.program import Break, Program, Subgraph
from .trust import HOOKS
from .watch import Watch

Saved = list[tuple[dict[Any, Any], dict[Any, Any]]]
"""Pairs of a dict that is in use and a snapshot of it."""


class WeightTables:
    """A snapshot of a block's parameter and buffer dicts.

    It is taken per call, as loaders replace weights in between.
    """

    def __init__(self, tables: list[dict[Any, Any]]) -> None:
        self.saved: Saved = [(table, table.copy()) for table in tables]
        self._views = [table.values() for table in tables]
        self._weights = list(chain.from_iterable(self._views))

    def holds(self) -> bool:
        return all(map(is_, chain.from_iterable(self._views), self._weights))


class Attributes:
    """A snapshot of a block's attributes, children and hooks, as its guard found them."""

    def __init__(self, modules: dict[str, nn.Module], ignored: Collection[str], containers: list[Any]) -> None:
        """`containers` are the lists, sets and dicts inside those attributes."""
        self._modules, self._ignored = modules, ignored
        self._containers = [(each, each.copy()) for each in containers if type(each) in (list, set, dict)]
        self._saved = self._copies([table for module in modules.values() for table in (vars(module), *_tables(module))])
        self._weights = [table for m in modules.values() for table in (m._parameters, m._buffers) if table]

    def watches(self, program: Program, weights: Sequence[str]) -> list[Watch]:
        """Returns, for each graph break, a watch on the modules that run until the next one.

        Checking the whole block after each break would cost as much as the patches themselves.
        """
        spans: dict[str, range] = {}
        breaks = 0
        for step in program.steps:
            breaks += isinstance(step, Break)
            for path in [weights[i] for i in step.weights] if isinstance(step, Subgraph) else ():
                while path := path.rpartition(".")[0]:
                    spans[path] = range(spans[path].start if path in spans else breaks, breaks + 1)
        at_work: list[list[nn.Module]] = [[] for _ in range(breaks + 1)]
        for path, module in self._modules.items():
            while path and path not in spans:
                path = path.rpartition(".")[0]
            for section in spans.get(path, range(breaks + 1)):
                at_work[section].append(module)
        return [Watch([*map(vars, part)], chain(*map(_tables, part)), self._ignored) for part in at_work[1:]]

    def weights(self) -> WeightTables:
        return WeightTables(self._weights)

    def undo(self, weights: WeightTables) -> Callable[[], None]:
        """Restores the snapshot, and returns a function that reapplies the undone changes."""
        saved = self._saved + weights.saved
        changed = self._copies([table for table, _ in saved])
        self._restore(saved)
        return lambda: self._restore(changed)

    def undo_own_edits(self, weights: WeightTables) -> None:
        """Undoes what the block's own code has changed, including inside container attributes."""
        self.undo(weights)
        for container, copy in self._containers:
            if _identities(container) != _identities(copy):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(copy)

    def _copies(self, tables: list[dict[Any, Any]]) -> Saved:
        return [(table, {k: v for k, v in table.items() if k not in self._ignored}) for table in tables]

    def _restore(self, saved: Saved) -> None:
        for table, copy in saved:
            for name in table.keys() - copy.keys() - set(self._ignored):
                del table[name]
            table.update(copy)


def _identities(container: Any) -> list[int]:
    return list(map(id, chain(container, container.values()) if isinstance(container, dict) else container))


def _tables(module: nn.Module) -> list[dict[Any, Any]]:
    return [vars(module)[name] for name in ("_modules", *HOOKS)]
