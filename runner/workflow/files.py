"""Reads a workflow file into a JSON document, handling formats, encodings and size limits."""

import json
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, PngImagePlugin

from .errors import WorkflowError
from .limits import MAX_BYTES, MAX_DEPTH, MAX_PICTURE_BYTES

_SIGNATURES = {"PNG": re.compile(rb"\x89PNG"), "WebP": re.compile(rb"RIFF....WEBP", re.DOTALL)}
_KEYS = ("prompt", "workflow")  # "prompt" comes first: it holds the exact values that produced the image.


def read_workflow(path: Path, *, prefer_ui: bool = False) -> dict[str, Any]:
    """Reads a UI-format or API-format JSON file, or the workflow inside a PNG or WebP that ComfyUI saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
            if kind := next((kind for kind, signature in _SIGNATURES.items() if signature.match(data)), None):
                data = _embedded(file, kind, _KEYS[::-1] if prefer_ui else _KEYS)
        return _parse(data)
    except OSError as error:
        raise WorkflowError(f"{path}: {error.strerror or error}.") from error
    except WorkflowError as error:
        raise WorkflowError(f"{path}: {error}") from error


def _embedded(file: BinaryIO, kind: str, keys: tuple[str, ...]) -> bytes:
    if file.seek(0, 2) > MAX_PICTURE_BYTES:
        raise WorkflowError(f"the {kind} is larger than the limit of {MAX_PICTURE_BYTES >> 20} MiB.")
    file.seek(0)
    try:
        texts = _texts(Image.open(file, formats=[kind]))
    except (OSError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError) as error:
        raise WorkflowError(f"the {kind} cannot be read ({error}).") from error
    for key in keys:
        if text := texts.get(key):
            # Pillow decodes plain text as Latin-1, but the tools that write workflows put UTF-8 there.
            return text.encode("utf-8" if isinstance(text, PngImagePlugin.iTXt) else "latin-1")
    raise WorkflowError(
        f"the {kind} holds no workflow. Editors and websites often strip it; use the file ComfyUI saved."
    )


def _texts(image: Image.Image) -> Mapping[Any, Any]:
    if isinstance(image, PngImagePlugin.PngImageFile):
        # Text that follows the pixels is reached only by decoding them.
        return image.info if any(key in image.info for key in _KEYS) else image.text
    # A WebP has each text in an EXIF field of its own, as "name:text".
    fields = (field.partition(":") for field in image.getexif().values() if isinstance(field, str))
    return {name.lower(): text for name, _, text in fields}


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise WorkflowError(f"the workflow is larger than the limit of {MAX_BYTES >> 20} MiB.")
    too_deep = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels."
    try:
        # Given bytes, json detects UTF-8, -16 and -32, with or without a BOM.
        document = json.loads(data, parse_float=_number)
    except UnicodeDecodeError as error:
        raise WorkflowError(
            f"not a PNG, a WebP or Unicode text (bad byte at offset {error.start}). Save the workflow as UTF-8 JSON."
        ) from error
    except ValueError as error:
        raise WorkflowError(f"not valid JSON: {error}." if data.strip() else "the file is empty.") from error
    except RecursionError:
        raise WorkflowError(too_deep) from None
    if not isinstance(document, dict):
        raise WorkflowError("not a ComfyUI workflow: the JSON is not an object.")
    if _depth(document) > MAX_DEPTH:
        raise WorkflowError(too_deep)
    return document


def _number(text: str) -> float:
    """Parses 3.0 as 3. The page's JavaScript does not distinguish them, so either may be an id or a slot."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _depth(document: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = [document]
    while level:
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        depth, level = depth + 1, [child for child in children if isinstance(child, dict | list)]
    return depth
