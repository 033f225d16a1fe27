"""Compiling kernels ahead of their first launch."""

import threading
from types import SimpleNamespace

import pytest
import torch

from onediff_comfy.engines.cuda import archive, driver, fused
from onediff_comfy.engines.cuda.kernels import KERNELS
from support.launches import imitate


def test_a_build_is_compiled_once_and_an_urgent_one_skips_the_queue(monkeypatch):
    started, go_on, compiled = threading.Event(), threading.Event(), []

    def compile(ptx):
        compiled.append((ptx, threading.current_thread() is threading.main_thread()))
        if ptx == "slow":
            started.set()
            go_on.wait(60)
        if ptx == "refused":
            raise RuntimeError("the driver refuses it")
        return ptx.upper()

    cuda = SimpleNamespace(cuCtxGetCurrent=lambda context: 0, cuCtxSetCurrent=lambda context: 0)
    for name, value in {"library": lambda: cuda, "_compiled": compile, "_ahead": {}, "_MAX_THREADS": 1}.items():
        monkeypatch.setattr(driver, name, value)
    driver.compile_ahead({"ptx": ptx} for ptx in ("refused", "slow", "urgent"))
    started.wait(60)
    assert driver._binary("urgent") == "URGENT"
    go_on.set()
    assert driver._binary("slow") == "SLOW"
    with pytest.raises(RuntimeError, match="refuses"):
        driver._binary("refused")
    assert compiled == [("refused", False), ("slow", False), ("urgent", True)]


def test_every_build_of_a_card_is_queued_and_the_tuned_kernels_come_early():
    builds = archive.builds_for(86)
    assert len(builds) == sum(bool(archive.build_for(variant, 86)) for variant in archive.contents()["kernels"])
    assert not any("f16.f16.f16.f16" in build["ptx"] for build in builds[40:])
    assert sum(".entry group_apply" in build["ptx"] for build in builds[: len(builds) // 2]) == 3


@pytest.mark.gpu
def test_a_build_compiled_on_another_thread_launches(monkeypatch):
    x = torch.randn(4, 64, device="cuda")
    imitate(monkeypatch, 75)
    driver.compile_ahead([archive.build_for("geglu float32 float32 COLUMNS=1024", 75)])
    assert list(driver._ahead.values())[-1].result().startswith(b"\x7fELF")
    torch.testing.assert_close(KERNELS[fused.geglu](x), fused.geglu(x))
