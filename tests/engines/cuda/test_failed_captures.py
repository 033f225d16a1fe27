"""Failed captures. Each case runs in a subprocess, since the allocator is fixed at start-up and a fault may abort."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import runpy, sys, threading, torch
runpy.run_path("../__main__.py")["import_clone"]()
from onediff_comfy.engines.cuda import executable, fused
from onediff_comfy.engines.cuda.engine import CudaEngine
from support.blocks import CLOSE, Residual, Transformer, deployed, distance, ready

fault, engine = sys.argv[1], CudaEngine()
kernels, matrix = engine.kernels(), torch.ones(64, 64, device="cuda")

def faulty(x, *rest):
    result = kernels[fused.norm_groups](x, *rest)
    if torch.cuda.is_current_stream_capturing() and fault == "waits":
        result.sum().item()
    if torch.cuda.is_current_stream_capturing() and fault == "raises":
        raise ValueError("not in a capture")
    if torch.cuda.is_current_stream_capturing() and fault == "another thread multiplies":
        thread = threading.Thread(target=torch.mm, args=(matrix, matrix))
        thread.start()
        thread.join()
    return result

# Under cudaMallocAsync, cuDNN's search first allocates all that it may, and other tests share the card.
torch.cuda.set_per_process_memory_fraction(0.05)
torch.backends.cudnn.benchmark = True
replays, replay = [], torch.cuda.CUDAGraph.replay
torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
blocks = [deployed(ready(kind()), engine, 1) for kind in (Residual, Transformer)]
resolve = executable.resolve
executable.resolve = lambda node, *rest: faulty if node.target is fused.norm_groups else resolve(node, *rest)
for block in blocks:
    for _ in range(4):
        inputs = block.module.inputs()
        assert distance(block(*inputs), block.module(*inputs)) < CLOSE
    print(block.report.replays, len(replays), len(block.report.reasons), *block.report.notes)
    replays.clear()
assert torch.randn(8, device="cuda").std() > 0
"""
HARMLESS = "none", "another thread multiplies"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "allocator, fault",
    [
        *[("cudaMallocAsync", fault) for fault in (*HARMLESS, "raises")],
        *[("native", fault) for fault in ("another thread multiplies", "raises", "waits")],
    ],
)
def test_a_failed_capture_affects_only_its_own_block(allocator, fault):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    tests = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, fault], cwd=tests, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, second = done.stdout.splitlines()
    assert first == "4 2 0" if fault in HARMLESS else first.startswith("4 0 0 some kernels are launched one by one")
    assert second == "4 2 0"
