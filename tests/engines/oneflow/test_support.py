"""Tests the devices, dtypes and versions that the engine rejects, and the remedies that it suggests."""

import sys

import pytest
import torch

from onediff_comfy.engines.oneflow import support

CPU = torch.device("cpu")


def test_missing_oneflow_says_what_to_install(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "oneflow", None)
    reason = engine.why_unavailable(CPU, torch.float32)
    assert "not installed" in reason.cause and "pip install oneflow==0.9.0" in reason.remedy


@pytest.mark.oneflow
def test_the_old_release_that_pip_picks_on_a_newer_python_is_refused(engine, monkeypatch):
    monkeypatch.setattr(support, "_version", lambda: "0.7.0")
    assert "0.7.0 is too old" in str(engine.why_unavailable(CPU, torch.float32))


@pytest.mark.oneflow
def test_cpu_supports_only_float32(engine):
    assert engine.why_unavailable(CPU, torch.float32) is None
    assert "--force-fp32" in str(engine.why_unavailable(CPU, torch.float16))
    assert "--force-fp32" in str(engine.why_unavailable(CPU, torch.bfloat16))
    assert "cannot drive mps" in str(engine.why_unavailable(torch.device("mps"), torch.float32))


@pytest.mark.oneflow
def test_gpu_is_rejected_unless_the_smoke_test_passes_in_a_subprocess(engine):
    assert support.passes_trial("cpu")
    assert "cannot compute on cuda:63" in str(engine.why_unavailable(torch.device("cuda:63"), torch.float16))
