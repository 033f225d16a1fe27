"""The engine's kernel table, and how a kernel's refusal is reported."""

import ast
import logging
from pathlib import Path

import pytest
import torch

from onediff_comfy.engines.cuda import choice, dispatch, fused, kernels
from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.runner.cli import kernel_check
from support.launches import imitate, without_a_driver

CPU = torch.device("cpu")
SMALL_GEMM = fused.two_level_linear, torch.ones(2, 64).half(), torch.ones(64, 64).half(), None, None
UNALIGNED = "an address, size or stride is not a multiple of 16 bytes"


@pytest.fixture(autouse=True)
def rtx_30(monkeypatch, caplog):
    imitate(monkeypatch, 86)
    without_a_driver(monkeypatch)
    dispatch.log_refusal.cache_clear()
    caplog.set_level(logging.DEBUG, "onediff_comfy")


def test_a_refusal_is_logged_once_for_each_reason_and_the_reference_runs(caplog):
    node, notes = torch.fx.Graph().call_function(fused.geglu), set()
    for x in [torch.randn(2, 36), torch.randn(0, 32)] * 2:
        assert torch.equal(dispatch.resolve(node, kernels.KERNELS, notes)(x), fused.geglu(x))
    assert caplog.messages == [f"The geglu kernel does not fit: {why}" for why in (UNALIGNED, "the input is empty")]
    assert {record.levelno for record in caplog.records} == {logging.DEBUG} and not notes


def test_a_tuned_kernels_refusal_is_logged_once_and_the_library_runs(caplog):
    operation, *args = SMALL_GEMM
    for _ in range(2):
        assert torch.equal(choice.Choices(CPU, "ours").call(operation, *args), operation(*args))
    assert caplog.messages == ["The two_level_linear kernel does not fit: there are too few tiles to fill the GPU"]


def test_doctor_says_why_a_kernel_refuses(monkeypatch):
    monkeypatch.setattr(kernel_check, "cases", lambda device: [(fused.geglu, torch.ones(2, 36)), SMALL_GEMM])
    assert kernel_check.check_kernels(CPU)[1][:2] == [
        f"geglu on float32 of shape (2, 36) does not fit its kernel: {UNALIGNED}",
        "two_level_linear on float16 of shape (2, 64) does not fit its kernel: there are too few tiles to fill the GPU",
    ]


def test_every_reason_is_a_string_literal():
    nodes = [
        node for file in Path(kernels.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("require")]
    assert calls and not [ast.unparse(call) for call in calls if not isinstance(call.args[-1], ast.Constant)]


def test_each_engine_builds_its_own_kernel_table_once(monkeypatch):
    monkeypatch.setattr(CudaEngine, "has_fp8", lambda engine: True)
    monkeypatch.setattr(CudaEngine, "_call_tuned", lambda engine, operation: engine)
    engine = CudaEngine()
    assert engine.kernels() is engine.kernels()
    for each in (engine, engine.quantized(100, 0)):
        assert each.kernel_for(fused.attention)() is each
