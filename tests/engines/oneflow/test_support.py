"""What the engine refuses, and what it says would mend that."""

import sys

import pytest
import torch

from onediff_comfy.engines.oneflow import support

CPU = torch.device("cpu")


def test_without_oneflow_it_says_what_to_install(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "oneflow", None)
    reason = engine.why_unavailable(CPU, torch.float32)
    assert "not installed" in reason.cause and "pip install oneflow==0.9.0" in reason.remedy


@pytest.mark.oneflow
def test_the_old_release_that_pip_picks_on_a_newer_python_is_refused(engine, monkeypatch):
    monkeypatch.setattr(support, "_version", lambda: "0.7.0")
    assert "0.7.0 is too old" in str(engine.why_unavailable(CPU, torch.float32))


@pytest.mark.oneflow
def test_on_the_cpu_it_takes_float32_alone(engine):
    assert engine.why_unavailable(CPU, torch.float32) is None
    assert "--force-fp32" in str(engine.why_unavailable(CPU, torch.float16))
    assert "--force-fp32" in str(engine.why_unavailable(CPU, torch.bfloat16))
    assert "cannot drive mps" in str(engine.why_unavailable(torch.device("mps"), torch.float32))


@pytest.mark.oneflow
def test_a_card_is_refused_unless_a_trial_in_another_process_passes(engine):
    assert support.passes_trial("cpu")
    assert "cannot compute on cuda:63" in str(engine.why_unavailable(torch.device("cuda:63"), torch.float16))
