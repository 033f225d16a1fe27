"""Records calls of comfy-kitchen, ComfyUI's kernel library.

Its functions are recognised by their signature and code, so a new one needs no entry here. Most call a torch custom op,
whose schema declares what it mutates. The others pass pointers straight to a backend, so each is recorded as one
operation.
"""

import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

_LIBRARY = "comfy_kitchen"


def is_operation(function: Any) -> bool:
    """Returns whether `function` is a comfy-kitchen kernel that mutates none of its arguments."""
    if getattr(function, "_qualified_op_name", "").startswith(f"{_LIBRARY}::"):
        return not function.default._schema.is_mutable
    return _is_public(function) and "ops" not in function.__code__.co_names


def functions() -> list[tuple[ModuleType, str]]:
    """Returns the public functions that the recorder cannot trace by itself, as (module, name) pairs."""
    library = sys.modules.get(_LIBRARY)
    return [(library, name) for name, each in vars(library).items() if _needs_wrapper(each)] if library else []


def record(as_operation: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of `functions` in a form that the recorder can trace. `out=` becomes an ordinary write."""
    out = kwargs.pop("out", None)
    result = as_operation(function, *args, **kwargs) if is_operation(function) else function(*args, **kwargs)
    return result if out is None else out.copy_(result)


def _needs_wrapper(function: Any) -> bool:
    return _is_public(function) and (is_operation(function) or "out" in _parameters(function))


def _is_public(function: Any) -> bool:
    """Returns whether `function` is a top-level tensor function of the library, and neither private nor in-place."""
    if type(function) is not FunctionType or function.__globals__.get("__name__") != _LIBRARY:
        return False
    returned = function.__annotations__.get("return")
    gives_tensors = returned is Tensor or set(getattr(returned, "__args__", ())) == {Tensor}
    return gives_tensors and function.__name__ == function.__name__.strip("_")


def _parameters(function: FunctionType) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
