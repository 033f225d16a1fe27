"""Decides which code may be recorded or run on a proxy. Untrusted code could keep state, or branch on anything."""

import contextlib
import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ...graph.bindings import Bindings, named
from ...graph.fallback import Reason, Untrusted
from ...register_comfy.sources import is_vouched_for

HOOKS = ("_forward_hooks", "_forward_pre_hooks")

_PACK = Path(__file__).resolve().parents[2]
_OWN = [_PACK / layer for layer in ("graph", "register_comfy", "engines", "deploy", "host")]
_CONTEXTLIB = (contextlib.__file__, contextlib.contextmanager.__code__.co_filename)
"""The two paths of `contextlib`. They differ in a zipped standard library, as in portable Python."""


class Trust:
    """Classifies code as trusted or not by its source file. Each `check_` method returns a fallback reason or None.

    The *owner* of untrusted code is the name of its node pack or of its file. Trusted code has the owner None.
    """

    def __init__(self, *folders: Path, everything: bool = False) -> None:
        """Trusts torch, this pack and `folders`. `everything` is for a module that its owner asked us to compile."""
        roots = [path.resolve() for path in (Path(torch.__file__).parent, *_OWN, *folders)]

        @functools.cache
        def untrusted(file: str) -> str | None:
            path = Path(file).resolve()
            if everything or file in _CONTEXTLIB or any(path.is_relative_to(root) for root in roots):
                return None
            if "custom_nodes" in path.parts[:-1]:
                return path.parts[path.parts.index("custom_nodes") + 1]
            return path.name

        self.untrusted = untrusted
        """Maps a source file's path to its owner."""

    def owner_of_code(self, code: CodeType) -> str | None:
        """Returns the owner of `code`, or None if it is trusted or the registry vouches for it."""
        owner = self.untrusted(code.co_filename)
        return None if owner is None or is_vouched_for(code) else owner

    def owner_of_frame(self, frame: FrameType) -> str | None:
        """Names the owner of a running frame's code if that is untrusted. The standard library is trusted.

        A generated special method, such as a dataclass's `__init__`, belongs to the module that it was made for.
        """
        code, module_file = frame.f_code, frame.f_globals.get("__file__")
        if package_of(frame) in sys.stdlib_module_names:
            return None
        if code.co_filename.startswith("<") and code.co_name.startswith("__") and module_file:
            return self.untrusted(module_file)
        return self.owner_of_code(code)

    def owner(self, function: Any) -> str | None:
        """Returns the owner of a function, a method or a callable object."""
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return self.owner_of_code(code) if code else self.untrusted("")

    def reach(self, function: Any, bindings: Bindings, depth: int = 3) -> bool:
        """Returns whether `function` and its callees are trusted, so that a recording may replace it.

        Adds the globals that it uses to `bindings`. Other libraries' modules are not inspected.
        """
        if self.owner(function):
            return False
        if not isinstance(function, FunctionType) or not depth or function.__module__.startswith("torch"):
            return True
        bindings.add_code(function.__code__, function.__globals__)
        called = [
            value
            for space, _, value in named(function.__code__, function.__globals__)
            if _has_code(value) and not self.untrusted(space.get("__file__") or torch.__file__)
        ]
        return all([self.reach(value, bindings, depth - 1) for value in called])  # No short circuit: bind them all.

    def check_function(self, function: Any, subject: str) -> Reason | None:
        owner = self.owner(function)
        return Untrusted(f"{subject} runs code from {owner}", pack=owner) if owner else None

    def check_method(self, module: nn.Module, method: Any, subject: str) -> Reason | None:
        """Returns why `method` cannot be called on a proxy of `module`, or None."""
        if getattr(method, "__self__", None) is not module:
            owner = self.owner(method)
            return Untrusted(f"{owner or 'another node'} replaced {subject}", pack=owner)
        return self.check_function(method, subject)

    def check_container(self, module: nn.Module) -> Reason | None:
        return self.check_hooks([module]) or self.check_function(type(module).forward, type(module).__name__)

    def check_classes(self, classes: Iterable[type]) -> Reason | None:
        for kind in classes:
            # transformers adds a helper to nn.Module. The recorder still falls back if such code runs.
            for name, member in vars(kind).items() if kind is not nn.Module and not is_vouched_for(kind) else ():
                function = getattr(member, "__func__", member) if name == "__torch_function__" else member
                if isinstance(function, FunctionType) and (reason := self.check_function(function, kind.__name__)):
                    return reason
        return None

    def check_hooks(self, modules: Iterable[nn.Module], attribute: str = "forward") -> Reason | None:
        """Returns a reason if a module has a hook, or a forward of its own stored under `attribute`."""
        for module in modules:
            if added := added_code(module, attribute):
                owner = next(filter(None, map(self.owner, filter(callable, added))), None)
                source = f" from {owner}" if owner else ""
                return Untrusted(
                    f"a {type(module).__name__} has a torch hook or a replaced forward{source}", pack=owner
                )
        return None


def package_of(frame: FrameType) -> str:
    name = str(frame.f_globals.get("__name__"))
    return "collections" if name.startswith("namedtuple_") else name.partition(".")[0]


def added_code(module: nn.Module, attribute: str = "forward") -> list[Any]:
    """Returns the forward that is set on the instance, if any, and the module's forward hooks."""
    state = vars(module)
    forward = [] if _is_restored(state.get(attribute), module) else [state[attribute]]
    return [*forward, *state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values()]


def _has_code(value: Any) -> bool:
    """Returns whether `value` is a Python callable from outside the standard library."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names
    is_object = not isinstance(value, type) and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names
    return callable(value) and (is_object or isinstance(value, (functools.partial, MethodType)))


def _is_restored(forward: Any, module: nn.Module) -> bool:
    """Returns whether `forward` is unset or the class's own, which ComfyUI and accelerate store to undo a patch."""
    if isinstance(forward, MethodType):
        return forward.__func__ is type(module).forward and vars(forward.__self__) is vars(module)
    return forward is None
