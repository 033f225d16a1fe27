"""Python functions from other packs that may run inside a recording, known by the source that has been read and run."""

import functools
import hashlib
import inspect
import textwrap
from types import CodeType

from torch import Tensor

_pure_codes: set[CodeType] = set()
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
_LABELS = {"14f5e36ffd545da4"}  # ComfyUI-GGUF 795e451
"""Subclasses of `Tensor` that only label a weight. torch passes the class on to whatever is computed from it."""


@functools.cache
def fingerprint(code: CodeType) -> str:
    """A digest of a function's source. It ignores line endings and blank lines, and is empty without a source."""
    try:
        lines = textwrap.dedent(inspect.getsource(code)).splitlines()
    except OSError:
        return ""
    return _digest("\n".join(filter(None, map(str.rstrip, lines))))


def class_fingerprint(kind: type) -> str:
    """A digest of the methods and properties that the class itself defines."""
    members = [getattr(member, "fget", getattr(member, "__func__", member)) for member in vars(kind).values()]
    return _digest(" ".join(fingerprint(member.__code__) for member in members if hasattr(member, "__code__")))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def is_a_label(kind: type) -> bool:
    return kind.__bases__ == (Tensor,) and class_fingerprint(kind) in _LABELS


def vouch_for(code: CodeType) -> None:
    _pure_codes.add(code)


def is_vouched_for(code: CodeType) -> bool:
    return code in _pure_codes or (code.co_name in _PURE_SOURCES and fingerprint(code) in _PURE_SOURCES[code.co_name])
