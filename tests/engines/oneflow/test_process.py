"""Tests OneFlow's process-wide side effects, each in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.oneflow

ROOT = Path(__file__).parents[3]
PRELUDE = f"""
import os, runpy, signal, sys, threading, time, torch
runpy.run_path({str(ROOT / "__main__.py")!r})["import_clone"]()
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.engines.oneflow.engine import OneFlowEngine
from onediff_comfy.graph.trace import trace
from onediff_comfy.register_comfy import register_op

x = torch.zeros(1, 2, 3)

def build(function):
    runner = OneFlowEngine().compile(trace(function, x)[0]).bind(None)
    return lambda: runner([x], [])[0].sum().item()
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_using_oneflow_has_no_side_effects_on_the_process(tmp_path):
    script = """
def state():
    return dict(os.environ), sys.exit, sys.excepthook

before = state()
print(build(torch.cos)(), state() == before)
"""
    launched = {"WORLD_SIZE": "2", "RANK": "1"}
    done = python("-c", PRELUDE + script, cwd=tmp_path, env={**os.environ, **launched})
    assert (done.stdout, done.stderr, list(tmp_path.iterdir())) == ("6.0 True\n", "", [])


def test_ctrl_c_interrupts_a_call_and_the_graph_still_works():
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
call = build(torch.cos)
try:
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    while True:
        call()
except KeyboardInterrupt:
    print("interrupted", call())
"""
    assert python("-c", PRELUDE + script).stdout == "interrupted 6.0\n"


def test_ctrl_c_ends_a_server_whose_worker_thread_loaded_oneflow_and_is_still_calling_it():
    script = """
def work():
    call = build(torch.cos)
    while call():
        busy.set()

signal.signal(signal.SIGINT, signal.default_int_handler)
busy = threading.Event()
threading.Thread(target=work, daemon=True).start()
busy.wait()
try:
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python("-c", PRELUDE + script).stdout == "interrupted\n"


def test_no_failed_build_aborts_the_process():
    script = """
def attempt(function):
    try:
        print(build(function)())
    except Fallback as reason:
        print(reason)

def missing_kernel(flow, x):
    return flow._C.group_norm(x, None, None, False, 1, 1e-5)

register_op(torch.digamma)(missing_kernel)
register_op(torch.lgamma)(lambda flow, x: 1 / 0 if x.is_lazy else x)
register_op(torch.sinc)(lambda flow, x: missing_kernel(flow, x) if x.is_lazy else x)
for function in (torch.digamma, torch.exp, torch.lgamma, torch.cos, torch.sinc, torch.sin, torch.cos):
    attempt(function)
"""
    expected = ["has no kernel", "6.0", "ZeroDivisionError", "6.0", "could not plan", "can build no more", "6.0"]
    lines = python("-c", PRELUDE + script).stdout.splitlines()
    assert all(part in line for part, line in zip(expected, lines, strict=True)), lines


def test_memory_stays_within_the_budget_and_another_packs_graph_is_never_freed():
    script = """
os.environ["ONEDIFF_COMFY_ONEFLOW_BUDGET_GB"] = "0.25"
resident = []
for extra in range(16):
    x = torch.zeros(2**22 + extra)
    build(torch.cos)()
    resident.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
print(max(resident) - resident[0] < 2**28)

import oneflow as flow

class Theirs(flow.nn.Graph):
    def build(self, y):
        return y + 1

theirs = Theirs()
theirs(flow.ones(1))
try:
    for function in (torch.sin, torch.exp, torch.tanh):
        build(function)
except Fallback as reason:
    print("memory budget" in str(reason), theirs(flow.ones(1)).item())
"""
    assert python("-c", PRELUDE + script).stdout == "True\nTrue 2.0\n"


def test_short_graphs_survive_a_soak():
    done = python(str(ROOT / "benchmarks" / "oneflow_soak.py"), "--calls", "4000")
    assert "4,000 calls of 4 graphs, all correct" in done.stdout
    assert done.stderr == ""
