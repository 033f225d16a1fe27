"""Python functions from other packs that may run inside a recording, known by the source that has been read and run."""

import functools
import hashlib
import inspect
import textwrap
import weakref
from types import CodeType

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
}


@functools.cache
def fingerprint(code: CodeType) -> str:
    """A digest of a function's source. It ignores line endings and blank lines, and is empty without a source."""
    try:
        lines = textwrap.dedent(inspect.getsource(code)).splitlines()
    except OSError:
        return ""
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()[:16]


def vouch_for(code: CodeType) -> None:
    """Comprehensions and lambdas inside it count too."""
    _pure_codes.add(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name.startswith("<"):
            vouch_for(inner)


def vouch_for_class(kind: type) -> None:
    """Its instances may be part of a recorded block. Each method that then runs still has to be vouched for."""
    _pure_classes.add(kind)


def is_vouched_for(code: CodeType | type) -> bool:
    if isinstance(code, type):
        return code in _pure_classes
    return code in _pure_codes or (code.co_name in _PURE_SOURCES and fingerprint(code) in _PURE_SOURCES[code.co_name])
