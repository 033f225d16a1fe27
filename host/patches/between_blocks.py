"""Gives untrusted patches between a UNet's blocks stock's tensor layout and the real modules.

ComfyUI's own patches accept channels-last tensors and proxies, so they are not wrapped.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...deploy.context import Context
from ...deploy.layout import stock_arguments, stock_layout
from ...deploy.model.proxy import original
from ...register_comfy.patches import converter_for
from .slots import BETWEEN_BLOCKS, name_of, trust

_BEFORE_SKIP, _AFTER_SKIP = "input_block_patch", "input_block_patch_after_skip"


@contextmanager
def stock_layout_for_untrusted(options: dict[str, Any], context: Context) -> Iterator[None]:
    """Wraps the untrusted between-block patches in `options` for the duration of one call of a proxy."""
    patches, report = options.get("patches", {}), context.report
    slots = BETWEEN_BLOCKS.intersection(patches)
    if not slots:
        yield
        return
    for patch in (patch for slot in slots for patch in patches[slot] if not isinstance(patch, tuple)):
        converter = converter_for(patch)
        report.ran_as_python(name := converter.name if converter else name_of(patch), trust().owner(patch))
        if not converter:
            report.notes.add(f"the blocks are launched one by one because {name} runs between them")
    wrapped = {slot: [_wrapped(patch, context) for patch in patches[slot]] for slot in slots}
    if any(map(trust().owner, patches.get(_AFTER_SKIP, ()))):
        # In stock, an in-place edit of `h` also changes the skip tensor, so the two must stay the same tensor.
        wrapped[_BEFORE_SKIP] = [*wrapped.get(_BEFORE_SKIP, ()), lambda h, _: stock_layout(h)]
    options["patches"] = patches | wrapped
    try:
        yield
    finally:
        options["patches"] = patches


def _wrapped(patch: Any, context: Context) -> Any:
    if isinstance(patch, tuple):  # A layer type and its handler.
        return patch[0], _wrapped_handler(patch[1], context)
    if not trust().owner(patch):
        return patch

    def call(*args: Any) -> Any:
        with context.copies.untrusted_scope():
            if len(args) == 1 and isinstance(args[0], dict):
                return patch(stock_arguments((), args[0])[1])
            return patch(*stock_arguments(args, {})[0])

    return call


def _wrapped_handler(handler: Any, context: Context) -> Any:
    if not (owner := trust().owner(handler)):
        return handler

    def call(layer: Any, *args: Any) -> Any:
        context.report.notes.add(f"{owner} runs each {type(layer).__name__} itself")
        with context.copies.untrusted_scope():
            return handler(original(layer), *stock_arguments(args, {})[0])

    return call
