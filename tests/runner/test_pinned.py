"""Tests the pinned ComfyUI's download, with pip reading a local folder of wheels."""

import hashlib
import zipfile
from dataclasses import replace

import pytest

from onediff_comfy.runner.errors import RunnerError
from onediff_comfy.runner.pinned import Pin, pinned_copy


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    path = tmp_path / "carrier-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("carrier/ui/main.py", "print('main')")
        archive.writestr("carrier/ui/comfy/ops.py", "print('ops')")
        archive.writestr("carrier/ui/extra_model_paths.yaml", "")
        archive.writestr("carrier/other.py", "")
        archive.writestr("carrier-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: carrier\nVersion: 1.0\n")
        archive.writestr("carrier-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("ONEDIFF_COMFY_CACHE", str(tmp_path / "cache"))
    return path


@pytest.fixture
def pin(wheel):
    return Pin("9.9", "carrier==1.0", hashlib.sha256(wheel.read_bytes()).hexdigest(), "carrier/ui/")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


INTACT = {"main.py": "print('main')", "comfy/ops.py": "print('ops')"}


def test_damaged_files_are_restored_without_another_download(pin, wheel):
    folder = pinned_copy(pin)
    assert contents(folder) == INTACT

    wheel.unlink()
    (folder / "main.py").write_text("print('mean')")
    (folder / "comfy" / "ops.py").unlink()
    assert contents(pinned_copy(pin)) == INTACT


def test_truncated_download_is_fetched_again(pin, wheel, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "comfyui-9.9.zip").write_bytes(wheel.read_bytes()[:100])
    assert contents(pinned_copy(pin)) == INTACT


def test_a_download_with_another_hash_is_not_unpacked(pin, tmp_path):
    with pytest.raises(RunnerError, match="SHA-256"):
        pinned_copy(replace(pin, sha256="0" * 64))
    assert not list((tmp_path / "cache").rglob("*.py"))


def test_failed_download_gives_the_cause_and_a_workaround(pin, wheel):
    wheel.unlink()
    with pytest.raises(RunnerError, match=r"No matching distribution.*--comfyui"):
        pinned_copy(pin)


def test_a_cache_that_cannot_be_made_is_named(pin, wheel, monkeypatch):
    monkeypatch.setenv("ONEDIFF_COMFY_CACHE", str(wheel / "below a file"))
    with pytest.raises(RunnerError, match="ONEDIFF_COMFY_CACHE"):
        pinned_copy(pin)
