"""Calls short OneFlow graphs in a loop and checks every result. Unpatched, OneFlow 0.9.0 segfaults within seconds.

python benchmarks/oneflow_soak.py [--calls 200000] [--unmended]
"""

import argparse
import faulthandler
import resource
import runpy
import time
from pathlib import Path

import torch

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["import_clone"]()

from onediff_comfy.engines.derived import DerivedWeights  # noqa: E402
from onediff_comfy.engines.oneflow import runtime  # noqa: E402
from onediff_comfy.engines.oneflow.engine import OneFlowEngine  # noqa: E402
from onediff_comfy.graph.trace import trace  # noqa: E402

FUNCTIONS = (lambda x: x + 1, lambda x: x * 2, lambda x: -x, lambda x: x + x + x)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=200_000)
    parser.add_argument("--unmended", action="store_true", help="leave OneFlow's race condition unpatched")
    options = parser.parse_args()
    faulthandler.enable()
    if options.unmended:
        runtime.close_launch_race = lambda: False

    engine = OneFlowEngine()
    if reason := engine.why_unavailable(torch.device("cpu"), torch.float32):
        raise SystemExit(str(reason))
    runners = [engine.compile(trace(function, torch.zeros(4))[0]).bind(DerivedWeights()) for function in FUNCTIONS]

    start, memory = time.perf_counter(), peak_megabytes()
    for call in range(options.calls):
        x, which = torch.full((4,), float(call)), call % len(FUNCTIONS)
        if not torch.equal(runners[which]([x], [])[0], FUNCTIONS[which](x)):
            raise SystemExit(f"call {call} gave a wrong result")
        if call and call % 20_000 == 0:
            print(f"{call:,} calls", flush=True)
    print(
        f"{engine.counters.graph_calls:,} calls of {engine.counters.graphs_built} graphs, all correct, "
        f"in {time.perf_counter() - start:.0f} s; peak memory grew by {peak_megabytes() - memory:.0f} MB"
    )


if __name__ == "__main__":
    main()
