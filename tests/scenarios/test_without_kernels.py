"""Cards, drivers and installations on which the kernels cannot load. Without a GPU, the card is imitated."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from onediff_comfy.engines.cuda import archive, driver, support
from onediff_comfy.engines.cuda.engine import CudaEngine
from support.launches import imitate
from support.transformers import drawn_by
from support.workflows import FAST, control, decoded, picture


@pytest.fixture(autouse=True)
def untried(engine_in_use, monkeypatch):
    imitate(monkeypatch, 86)
    monkeypatch.setattr(engine_in_use, "require", lambda device: CudaEngine.require(engine_in_use, device))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA GeForce RTX 3060")
    for cached in (support.require_kernels, archive.contents):
        cached.cache_clear()


def a_gtx_10(monkeypatch, folder):
    imitate(monkeypatch, 61)


def zluda(monkeypatch, folder):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "AMD Radeon RX 6800 [ZLUDA]")


def an_old_driver(monkeypatch, folder):
    def describe(status, message):
        message._obj.value = b"the provided PTX was compiled with an unsupported toolchain."

    working = dict.fromkeys(["cuCtxGetCurrent", "cuLinkCreate_v2", "cuLinkDestroy", "cuModuleLoadData"], lambda *_: 0)
    library = SimpleNamespace(**working, cuLinkAddData_v2=lambda *_: 222, cuGetErrorString=describe)
    monkeypatch.setattr(driver, "library", lambda: library)


def _archive(change):
    def replace(monkeypatch, folder):
        if change:
            (folder / "kernels.xz").write_bytes(change(archive.FILE.read_bytes()))
        monkeypatch.setattr(archive, "FILE", folder / "kernels.xz")

    return replace


CAUSES = {
    "GTX 10": (a_gtx_10, "RTX 20 series"),
    "ZLUDA": (zluda, "through ZLUDA"),
    "old driver": (an_old_driver, "unsupported toolchain. (update the driver)"),
    "no archive": (_archive(None), "missing or damaged"),
    "half an archive": (_archive(lambda data: data[: len(data) // 2]), "missing or damaged"),
    "changed line ends": (_archive(lambda data: data.replace(b"\n", b"\r\n")), "(install the pack again)"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_every_model_runs_as_stock_and_says_why(rig, cause, monkeypatch, tmp_path):
    spoil, said = CAUSES[cause]
    spoil(monkeypatch, tmp_path)
    for workflow in (decoded(picture(FAST, controls=[control()])), drawn_by("flux", FAST)):
        (run,) = rig.follows(workflow, in_graphs=False)
        assert {report.model for report in run.reports} == run.sped_up
        assert all(report.engine == "stock" and said in report.line() for report in run.reports), run.lines
