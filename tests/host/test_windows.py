"""Tests with mocks of Windows' memory limits and of portable Python. Nothing here runs on Windows itself."""

import contextlib
import ctypes
import os
import py_compile
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch

from onediff_comfy.host.vram import headroom, nvml
from onediff_comfy.runner.locate import PACK

MB = 1 << 20


def unavailable_mib(budget, nvml_free, nvml_fault=None):
    """Returns `headroom.unavailable` in MiB, when CUDA reports 2,000 MiB free and dynamic VRAM uses 5,000."""
    from comfy.cli_args import args

    def open_adapter(adapter):
        adapter._obj.handle = 7 * (list(adapter._obj.luid) == [3, 4])

    def query(memory):
        memory._obj.budget = budget * MB * (memory._obj.adapter == 7)

    def get_luid(luid, mask, device):
        luid[:] = 3, 4

    def get_handle(uuid, handle):
        handle._obj.value = 9
        return uuid != b"GPU-12-ab" or nvml_fault == "card"

    def get_memory(handle, memory):
        memory._obj.free = nvml_free * MB
        return handle.value != 9 or nvml_fault == "query"

    def load_nvml():
        if nvml_fault == "library":
            raise FileNotFoundError("nvml.dll")
        return SimpleNamespace(nvmlDeviceGetHandleByUUID=get_handle, nvmlDeviceGetMemoryInfo=get_memory)

    gdi = SimpleNamespace(D3DKMTOpenAdapterFromLuid=open_adapter, D3DKMTQueryVideoMemoryInfo=query)
    control = SimpleNamespace(get_total_vram_usage=lambda: 5000 * MB)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(headroom, "sys", SimpleNamespace(platform="win32"))
        monkeypatch.setattr(headroom, "_gdi", lambda: gdi)
        monkeypatch.setattr(headroom, "_adapter", headroom._adapter.__wrapped__)
        monkeypatch.setattr(headroom.driver, "library", lambda: SimpleNamespace(cuDeviceGetLuid=get_luid))
        monkeypatch.setattr(nvml, "_library", load_nvml)
        monkeypatch.setattr("comfy.memory_management", SimpleNamespace(aimdo_enabled=True), raising=False)
        monkeypatch.setitem(sys.modules, "comfy_aimdo", SimpleNamespace(control=control))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2000 * MB, 8192 * MB))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="12-ab"))
        monkeypatch.setattr(args, "disable_nvml_pressure", nvml_fault == "flag", raising=False)
        return headroom.unavailable(torch.device("cuda", 0)) / MB


@pytest.mark.parametrize(
    "budget, nvml_free, unavailable",
    [
        pytest.param(7000, 3000, 512, id="the budget binds"),
        pytest.param(8000, 3000, 0, id="both are ample"),
        pytest.param(0, 3000, 0, id="there is no budget"),
        pytest.param(7000, 900, 1612, id="another program fills the card"),
        pytest.param(0, 2000, 512, id="NVML alone"),
        pytest.param(8000, 0, 2512, id="already evicting"),
    ],
)
def test_headroom_stays_below_the_eviction_threshold_of_dynamic_vram(comfyui, budget, nvml_free, unavailable):
    assert unavailable_mib(budget, nvml_free) == unavailable
    assert list(map(ctypes.sizeof, (headroom._Adapter, headroom._VideoMemory, nvml._Memory))) == [12, 56, 24]


@pytest.mark.parametrize("fault", ["library", "card", "query", "flag"])
def test_nvml_is_ignored_when_dynamic_vram_ignores_it(comfyui, fault):
    assert unavailable_mib(7000, 900, fault) == 512


@pytest.mark.gpu
def test_nvml_reads_the_gpu_that_torch_uses():
    """On Linux, CUDA also reports the whole GPU's free memory. The tolerance allows for other tests' allocations."""
    device = torch.device("cuda", torch.cuda.current_device())
    free, _ = torch.cuda.mem_get_info(device)
    assert nvml.free_memory(device) == pytest.approx(free, abs=1024 * MB)


ZIPPED_CONTEXTLIB = """
import contextlib, os, runpy, sys, torch
assert ".zip" in contextlib.__file__
runpy.run_path(sys.argv[1])["import_clone"]()
from onediff_comfy.deploy.guards.trust import Trust
from onediff_comfy.graph.swap import swapped

os.chdir("..")
print(swapped.__code__.co_filename, Trust().owner(swapped), Trust().untrusted(contextlib.__file__))
print(Trust().untrusted("/ComfyUI/custom_nodes/other/contextlib.py"))
"""


@pytest.mark.parametrize("compiled_as", ["contextlib.py", r"D:\build\Lib\contextlib.py"])
def test_zipped_contextlib_is_trusted_but_a_packs_file_of_that_name_is_not(tmp_path, compiled_as):
    with zipfile.ZipFile(tmp_path / "python.zip", "w") as archive:
        archive.write(py_compile.compile(contextlib.__file__, tmp_path / "code", compiled_as), "contextlib.pyc")
    command = [sys.executable, "-c", ZIPPED_CONTEXTLIB, PACK / "__main__.py"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "python.zip")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [compiled_as, "None", "None", "other"], done.stderr
