"""From a file to a JSON document: formats, encodings and limits."""

import json
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image, PngImagePlugin

from .errors import WorkflowError

MAX_BYTES = 16 * 2**20
MAX_PNG_BYTES = 256 * 2**20
MAX_DEPTH = 64

_PNG_SIGNATURE = b"\x89PNG"
_PNG_KEYS = ("prompt", "workflow")  # "prompt" first: it holds the very values that made the picture.


def read_workflow(path: Path) -> dict[str, Any]:
    """Read a UI-format or API-format JSON file, or the workflow inside a PNG that ComfyUI saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
            if data.startswith(_PNG_SIGNATURE):
                data = _embedded(file)
        return _parse(data)
    except OSError as error:
        raise WorkflowError(f"{path}: {error.strerror or error}.") from error
    except WorkflowError as error:
        raise WorkflowError(f"{path}: {error}") from error


def _embedded(file: BinaryIO) -> bytes:
    if file.seek(0, 2) > MAX_PNG_BYTES:
        raise WorkflowError(f"the PNG is larger than the limit of {MAX_PNG_BYTES >> 20} MiB.")
    file.seek(0)
    try:
        image = Image.open(file, formats=["PNG"])
        assert isinstance(image, PngImagePlugin.PngImageFile)
        # Text that follows the pixels is reached only by decoding them.
        chunks = image.info if any(key in image.info for key in _PNG_KEYS) else image.text
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise WorkflowError(f"the PNG cannot be read ({error}).") from error
    for key in _PNG_KEYS:
        if text := chunks.get(key):
            # Pillow decodes plain chunks as Latin-1, but the tools that write workflows put UTF-8 there.
            return text.encode("utf-8" if isinstance(text, PngImagePlugin.iTXt) else "latin-1")
    raise WorkflowError("the PNG holds no workflow. Editors and websites often strip it; use the file ComfyUI saved.")


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise WorkflowError(f"the workflow is larger than the limit of {MAX_BYTES >> 20} MiB.")
    too_deep = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels."
    try:
        # Given bytes, json detects UTF-8, -16 and -32, with or without a BOM.
        document = json.loads(data, parse_float=_number)
    except UnicodeDecodeError as error:
        raise WorkflowError(
            f"neither a PNG nor Unicode text (bad byte at offset {error.start}). Save the workflow as UTF-8 JSON."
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
    """The page's JavaScript cannot tell 3.0 from 3, so either may be an id or a slot."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _depth(document: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = [document]
    while level:
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        depth, level = depth + 1, [child for child in children if isinstance(child, dict | list)]
    return depth
