"""Triton on users' machines, which are imitated: what is installed, what the node says, and what a failure costs."""

import runpy
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from onediff_comfy.engines.cuda import fused, startup, triton_setup
from onediff_comfy.runner.locate import PACK
from support.blocks import CLOSE, Residual, deployed, distance, ready

triton = pytest.importorskip("triton")

from onediff_comfy.engines.cuda import kernels  # noqa: E402
from onediff_comfy.engines.cuda.kernels import ahead, launch  # noqa: E402

LIBRARY = f"libs/python3{sys.version_info.minor}.lib"


class Machine:
    """Portable ComfyUI on Windows as it is unpacked: torch 2.8, no Triton, and a Python without headers."""

    def __init__(self, folder, patch):
        self.folder, self.patch, self.capability = folder, patch, (8, 6)
        patch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
        patch.setattr(sysconfig, "get_path", lambda *_: str(folder / "include"))
        for name in ("exec_prefix", "base_exec_prefix", "base_prefix"):
            patch.setattr(sys, name, str(folder))
        patch.setattr(sys, "executable", str(folder / "python.exe"))
        patch.setattr(sys, "path", [str(folder)])
        patch.delitem(sys.modules, "triton")
        patch.setattr(torch, "__version__", "2.8.0+cu129")
        patch.setattr(torch.version, "cuda", "12.9")
        patch.setattr(torch.cuda, "set_device", lambda device: None)
        patch.setattr(torch.cuda, "get_device_capability", lambda: self.capability)

    def add(self, *names, text=""):
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def add_headers(self):
        self.add("include/Python.h", LIBRARY)

    def add_triton(self, version="3.4.0", on_import="", on_start="pass"):
        code = f"__version__ = {version!r}\n{on_import}\ndef get_current_target():\n    {on_start}\n"
        self.add("triton/__init__.py", text=code + "import triton as runtime, triton as driver, triton as active")
        self.add(f"triton_windows-{version}.dist-info/METADATA", text=f"Name: triton-windows\nVersion: {version}")

    def start(self):
        return startup._load.__wrapped__(0)

    def install(self):
        """The commands that install.py runs."""
        commands = []
        self.patch.setattr(subprocess, "run", commands.append)
        self.patch.setitem(sys.modules, "onediff_comfy", sys.modules["onediff_comfy"])
        runpy.run_path(str(PACK / "install.py"), run_name="__main__")
        return commands


@pytest.fixture
def machine(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        yield Machine(tmp_path / "Comfy UI" / "python_embeded", patch)


def test_portable_comfyui_is_told_the_command_for_its_torch_and_the_two_folders(machine):
    said = machine.start()
    assert said.startswith("Triton is not installed")
    assert f'"{sys.executable}" -m pip install --no-deps "triton-windows==3.4.*"' in said
    assert "include and libs" in said and said.endswith(f"into {machine.folder})")
    machine.add_headers()
    assert "include and libs" not in machine.start()


@pytest.mark.parametrize(
    "fault, remedy",
    [
        ({"on_import": "raise ImportError('DLL load failed while importing libtriton: no module')"}, "vc_redist"),
        ({"on_start": "raise ImportError('DLL load failed while importing cuda_utils: no module')"}, "Triton's cache"),
        ({"on_import": "import setuptools_that_is_absent"}, "No module named 'setuptools_that_is_absent'"),
        ({"version": "3.6.0", "on_import": "raise TypeError('odd')"}, "triton-windows==3.4.*"),
        ({"version": "3.1.0"}, "3.1.0 is too old (run: "),
    ],
)
def test_a_triton_that_does_not_start_is_not_called_missing(machine, fault, remedy):
    machine.add_headers()
    machine.add_triton(**fault)
    said = machine.start()
    assert remedy in said and "not installed" not in said
    assert ("pip install" in said) == ("version" in fault)


@pytest.mark.parametrize("present", ["include/Python.h", LIBRARY])
def test_a_failed_build_names_the_missing_folders(machine, present):
    machine.add(present)
    machine.add_triton(on_start="raise RuntimeError('tcc.exe returned non-zero exit status 1')")
    assert "tcc.exe returned" in (said := machine.start()) and "include and libs" in said


def test_linux_is_told_its_own_packages(machine):
    machine.patch.setattr(sysconfig, "get_platform", lambda: "linux-x86_64")
    assert '"triton==3.4.*"' in (said := machine.start()) and "-dev" in said
    machine.add_headers()
    assert machine.install() == []


def test_rtx_20_gets_the_kernels_and_gtx_10_the_reason(machine):
    machine.add_triton("3.2.0")
    machine.capability = (7, 5)
    assert machine.start() is kernels.KERNELS
    machine.capability = (6, 1)
    assert "RTX 20 series" in machine.start()


def test_the_installer_adds_only_the_triton_of_this_torch(machine):
    machine.add_headers()
    assert machine.install() == [[sys.executable, "-m", "pip", "install", "--no-deps", "triton-windows==3.4.*"]]


@pytest.mark.parametrize("doubt", ["no headers", "a Triton", "an unknown torch", "no CUDA", "ARM"])
def test_the_installer_does_nothing_when_in_doubt(machine, doubt):
    if doubt != "no headers":
        machine.add_headers()
    if doubt == "a Triton":
        machine.add_triton("3.2.0")
    if doubt == "an unknown torch":
        machine.patch.setattr(torch, "__version__", "2.99.0.dev20300101")
    if doubt == "no CUDA":
        machine.patch.setattr(torch.version, "cuda", None)
    if doubt == "ARM":
        machine.patch.setattr(sysconfig, "get_platform", lambda: "win-arm64")
    assert machine.install() == []


def test_the_command_agrees_with_what_this_torch_requires():
    wanted = Requirement(triton_setup.install_command()[-1])
    assert wanted.specifier and triton_setup.installed_version() in wanted.specifier


def test_a_kernel_that_does_not_import_costs_only_itself(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{kernels.__name__}.norm_groups", None)
    table = {**engine.kernels(), fused.norm_groups: kernels.load("norm_groups")}
    monkeypatch.setattr(engine, "kernels", lambda: table)
    block = deployed(ready(Residual()), engine)
    inputs = block.module.inputs()
    assert distance(block(*inputs), block.module(*inputs)) < CLOSE and block.report.replays == 1
    (note,) = block.report.notes
    assert note.startswith("norm_groups runs on torch because its kernel failed: ModuleNotFoundError")


def test_a_kernel_that_does_not_compile_is_tried_once_and_names_the_cause(monkeypatch):
    attempts = []

    def warmup(*args, **settings):
        attempts.append(args)
        raise triton.CompilationError(
            "def kernel(x):\n    tl.new(x)", SimpleNamespace(lineno=2, col_offset=4), "no new"
        )

    function = object.__new__(triton.JITFunction)
    function.warmup = warmup
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    kernel = launch.Kernel(function)
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"^Triton \S+ cannot compile it: no new$"):
            kernel((1, 1, 1), torch.ones(4), 4)
    assert len(attempts) == 1


def test_compiling_ahead_goes_on_after_a_failure(monkeypatch):
    tried = []

    def kernel_for(plain):
        def fail():
            tried.append(plain)
            raise RuntimeError("it does not compile")

        return lambda *args: launch.compile_only.get().append(fail)

    table = {plain: kernel_for(plain) for plain in kernels.KERNELS} | {fused.add_bias: kernels.load("absent")}
    monkeypatch.setattr(ahead, "KERNELS", table)
    monkeypatch.setattr(launch, "hopper_cores", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    ahead.compile_common(torch.float16, "unet")
    assert {plain.__name__ for plain in tried} == set(
        "upsample_convolve norm_groups norm_rows attention grouped_linear geglu".split()
    )
