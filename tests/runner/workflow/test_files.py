"""Tests the formats, encodings and size limits of workflow files."""

import io
import json
import struct
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from onediff_comfy.runner.workflow import WorkflowError, files, read_workflow

DOCUMENT = {"1": {"class_type": "Text", "inputs": {"text": 'café 猫 🐈\r\n"quoted" [{'}}}
TEXT = json.dumps(DOCUMENT, ensure_ascii=False, indent=1)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "mön workflow"

    def read(data):
        path.write_bytes(data)
        return read_workflow(path)

    return read


def png(compress=False, **texts):
    info, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    for key, text in texts.items():
        info.add_text(key, text, zip=compress)
    Image.new("RGB", (4, 4)).save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def webp(*fields):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif.update({0x0110 - number: field for number, field in enumerate(fields)})
    Image.new("RGB", (4, 4)).save(buffer, "WEBP", exif=exif)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "fields",
    [['workflow:{"nodes": []}', f"prompt:{json.dumps(DOCUMENT)}"], ["a camera", f"Workflow:{TEXT}".encode()]],
    ids=["comfyui", "raw-utf8"],
)
def test_webp(read, fields):
    assert read(webp(*fields)) == DOCUMENT


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_unicode_encoding_reads_the_same(read, encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == DOCUMENT


@seeded
@given(st.text(), st.sampled_from(ENCODINGS), st.booleans())
def test_any_text_survives(read, text, encoding, escape):
    assert read(json.dumps({"text": text}, ensure_ascii=escape).encode(encoding)) == {"text": text}


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("text", [TEXT, json.dumps(DOCUMENT), TEXT.encode()], ids=["itxt", "ascii", "raw-utf8"])
def test_png(read, text, compress):
    assert read(png(compress, workflow=text)) == DOCUMENT


def test_integral_floats_are_read_as_ints(read):
    assert repr(read(b'{"a": [3.0, 3.5, 1e300]}')) == "{'a': [3, 3.5, 1e+300]}"


def test_png_prefers_the_prompt_to_the_workflow(read):
    assert read(png(workflow='{"nodes": []}', prompt=TEXT)) == DOCUMENT


def test_png_with_the_text_after_the_pixels(read):
    body = b"tEXtprompt\0" + TEXT.encode()
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    assert read(png()[:-12] + chunk + png()[-12:]) == DOCUMENT


BAD = {
    "empty": (b" \n", "the file is empty"),
    "syntax": (b'{\n"a": 1,\n}', "not valid JSON.*line [23]"),
    "list": (b"[1]", "not a ComfyUI workflow"),
    "codepage": ('{"a": "café"}'.encode("cp1252"), "offset 10.*UTF-8"),
    "bare-png": (png(), "PNG holds no workflow"),
    "bare-webp": (webp(), "WebP holds no workflow"),
    "cut-webp": (webp("prompt:{}")[:30], "WebP cannot be read"),
    "cut-png": (png(prompt=TEXT)[:60], "PNG cannot be read"),
    "png-syntax": (png(prompt="{"), "not valid JSON"),
    "deep": (b'{"a":' + b"[" * files.MAX_DEPTH + b"]" * files.MAX_DEPTH + b"}", "limit of 64 levels"),
    "very-deep": (b"[" * 500_000, "limit of 64 levels"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_file_is_named_with_the_cause(read, case):
    data, cause = BAD[case]
    with pytest.raises(WorkflowError, match=f"mön workflow: .*{cause}"):
        read(data)


def test_nesting_at_the_limit_is_read(read):
    assert "a" in read(b'{"a":' * files.MAX_DEPTH + b"1" + b"}" * files.MAX_DEPTH)


@pytest.mark.parametrize(
    ("start", "limit"), [(b"{}", files.MAX_BYTES), (png(prompt=TEXT), files.MAX_PICTURE_BYTES)], ids=["json", "png"]
)
def test_oversized_file(tmp_path, start, limit):
    with (tmp_path / "large").open("wb") as file:
        file.write(start)
        file.truncate(limit + 1)
    with pytest.raises(WorkflowError, match=f"limit of {limit >> 20} MiB"):
        read_workflow(tmp_path / "large")


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_path_that_is_not_a_file(tmp_path, name):
    with pytest.raises(WorkflowError, match=tmp_path.name):
        read_workflow(tmp_path / name)


@seeded
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@given(
    st.sampled_from(
        [TEXT.encode(), TEXT.encode("utf-16"), png(prompt=TEXT), png(True, prompt=TEXT), webp("prompt:{}")]
    ),
    st.data(),
)
def test_corrupt_file_gives_a_document_or_a_workflow_error(read, intact, data):
    start = data.draw(st.integers(0, len(intact)))
    damaged = intact[:start] + data.draw(st.binary(max_size=4)) + intact[start + data.draw(st.integers(0, 40)) :]
    try:
        assert isinstance(read(damaged), dict)
    except WorkflowError as error:
        assert "mön workflow: " in str(error)
