"""Other packs' Python functions that may run inside a recording, identified by fingerprints of tested source."""

import functools
import hashlib
import inspect
import linecache
import textwrap
import weakref
from types import CodeType, FunctionType, MethodType

from torch import nn

_pure_codes: set[CodeType] = set()
_pure_classes: weakref.WeakSet[type] = weakref.WeakSet()
_PURE_SOURCES = {
    # Easy-Use and LayerDiffuse wrap every transformer layer when they are imported. The wrapper stores the options
    # for the packs' own attention layers, which are untrusted, and so run only in calls that pass through it.
    "forward": {"d7c8d03fb321e2a0"},
    # ComfyUI-seamless-tiling pads each convolution by the layer's own attributes.
    "__replacementConv2DConvForward": {"faeaee57c6ec2d59"},
    # KJNodes hands attention to SageAttention or FlashAttention.
    "attention_override_sage": {"5697b437c9fd95d3"},
    "attention_override_flash": {"057aec520c276e12"},
    # KJNodes' Low VRAM Attention for MiniMax H3 replaces the forwards of each block and of its attention.
    "minimax_attn_lowmem_forward": {"d2b3c5afe7520d6a"},
    "minimax_block_lowmem_forward": {"e7981025bfeeb6e9"},
}


@functools.cache
def fingerprint(code: CodeType) -> str:
    """Returns a digest of a function's source, ignoring line endings and blank lines, or "" if there is no source."""
    # `inspect.getsource` would resolve the path of every loaded module, which takes a tenth of a second in ComfyUI.
    linecache.checkcache(code.co_filename)
    if not (rest := linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]):
        return ""
    lines = textwrap.dedent("".join(inspect.getblock(rest))).splitlines()
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()[:16]


def vouch_for(code: CodeType) -> None:
    """Marks `code` as safe to record, including the comprehensions and lambdas inside it."""
    _pure_codes.update([code, *_expressions_in(code)])


def _expressions_in(code: CodeType) -> list[CodeType]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType) and each.co_name.startswith("<")]
    return inner + [deeper for each in inner for deeper in _expressions_in(each)]


def vouch_for_class(kind: type) -> None:
    """Allows instances of `kind` in a recorded block. Each method that runs must still be vouched for."""
    _pure_classes.add(kind)


def is_vouched_for(code: CodeType | type) -> bool:
    if isinstance(code, type):
        return code in _pure_classes
    if code in _pure_codes:
        return True
    if is_known := code.co_name in _PURE_SOURCES and fingerprint(code) in _PURE_SOURCES[code.co_name]:
        _pure_codes.update(_expressions_in(code))
    return is_known


def has_a_pure_forward(module: nn.Module) -> bool:
    """Returns whether the module's instance-level `forward` is bound to it, is vouched for and has no closure."""
    method = vars(module).get("forward")
    if type(method) is not MethodType or method.__self__ is not module or type(method.__func__) is not FunctionType:
        return False
    return not method.__func__.__closure__ and is_vouched_for(method.__func__.__code__)
