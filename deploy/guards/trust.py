"""Whose code may be recorded. Anyone else's could keep state or branch on things that no key covers."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import torch

Stranger = Callable[[str], str | None]
"""Gives a short name for an untrusted source file, and None for a trusted one."""

_PACK = Path(__file__).resolve().parents[1]


def trusting(*folders: Path) -> Stranger:
    """Trusts torch, this pack and whatever is in `folders`."""
    own = [_PACK / layer for layer in ("graph", "register_comfy", "deploy", "host")]
    roots = [path.resolve() for path in (Path(torch.__file__).parent, Path(contextlib.__file__), *own, *folders)]

    @functools.cache
    def stranger(file: str) -> str | None:
        path = Path(file).resolve()
        if any(path.is_relative_to(root) for root in roots):
            return None
        if "custom_nodes" in path.parts[:-1]:
            return path.parts[path.parts.index("custom_nodes") + 1]
        return path.name

    return stranger


def trust_all(file: str) -> None:
    """For a module that its owner asked us to compile."""


def source_of(function: object) -> str | None:
    """The file that defines a function, a method or a callable object. Built-ins have none."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code.co_filename if code else None
