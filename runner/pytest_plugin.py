"""The `comfyui` fixture. Enable it with `pytest_plugins = ["onediff_comfy.runner.pytest_plugin"]`."""

import functools

import pytest

from .errors import RunnerError
from .headless import Headless
from .locate import has_gpu


@functools.cache
def _headless() -> Headless:
    return Headless()


def pytest_sessionstart() -> None:
    # Collecting tests imports torch, and after that it is too late for ComfyUI to choose the GPU's allocator.
    if has_gpu():
        try:
            _headless()
        except RunnerError as error:
            raise pytest.UsageError(str(error)) from error


@pytest.fixture(scope="session")
def comfyui() -> Headless:
    """A real ComfyUI in this process. After it, `comfy` and ComfyUI's other modules can be imported."""
    headless = _headless()
    for name in ("tiny_sdxl", "tiny_sdxl_b", "tiny_controlnet"):
        headless.stand_in(f"{name}.safetensors")
    return headless
