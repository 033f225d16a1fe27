"""A subclass that adds our entry points to somebody else's class, and otherwise passes for that class."""

import functools
from typing import Any


def subclass(kind: Any, members: dict[str, Any], *mixins: type) -> Any:
    """Returns a subclass with the name and module of `kind`. It equals `kind`, since callers test for exact classes."""
    members = {"__module__": kind.__module__, "_passes_for": _passes_for(kind), **members}
    return _metaclass(kind.__class__)(kind.__name__, (*mixins, kind), members)


def _passes_for(kind: Any) -> Any:
    return vars(kind).get("_passes_for", kind) if isinstance(kind, type) else kind


@functools.cache
def _metaclass(base: Any) -> Any:
    class EqualToStock(base):
        def __eq__(cls, other: object) -> bool:
            return _passes_for(cls) is _passes_for(other)

        def __hash__(cls) -> int:
            return type.__hash__(_passes_for(cls))

    return EqualToStock
