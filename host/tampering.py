"""Finds what other packs have done to a model's modules in place. A second copy of the model would lack it."""

from typing import Any

from torch import nn

from ..deploy.guard import has_own_forward
from ..deploy.trust import source_of
from .blocks import policy

Blueprint = dict[str, tuple[str, dict[str, Any]]]
"""Each inner module's class and plain attributes."""


def blueprint(root: nn.Module) -> Blueprint:
    """The root's own attributes are left out, since ComfyUI keeps its books there."""
    return {
        path: (type(module).__qualname__, {name: v for name, v in vars(module).items() if _is_setting(name, v)})
        for path, module in root.named_modules(remove_duplicate=False)
        if path
    }


def is_untouched(root: nn.Module, wanted: Blueprint) -> bool:
    found = blueprint(root)
    return (
        found.keys() == wanted.keys()
        and all(
            found[path][0] == kind and found[path][1].items() >= own.items() for path, (kind, own) in wanted.items()
        )
        and not any(map(_runs_foreign_code, root.modules()))
    )


def _is_setting(name: str, value: Any) -> bool:
    parts = value if type(value) in (tuple, list) else (value,)
    plain = bool(parts) and all(type(part) in (bool, int, float, str) for part in parts)
    return plain and "comfy" not in name and not name.startswith("_") and name not in ("seed_key", "training")


def _runs_foreign_code(module: nn.Module) -> bool:
    methods = [value for name, value in vars(module).items() if callable(getattr(type(module), name, None))]
    return has_own_forward(module) or any((file := source_of(each)) and policy().stranger(file) for each in methods)
