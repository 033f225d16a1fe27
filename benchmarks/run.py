"""Times ComfyUI prompts for stock, for us and for our peers, and prints a table for each measurement.

Each row runs in its own ComfyUI process with empty kernel caches, as on a machine that has never run the pack. The rows
load and compile in parallel, and then alternate on each workload, so that drift in the machine's speed affects all.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

_CLONE = "ONEDIFF_COMFY_BENCHMARKED"
runpy.run_path(str(Path(os.environ.get(_CLONE, Path(__file__).parents[1]), "__main__.py")))["import_clone"]()

import table  # noqa: E402
import worker  # noqa: E402
from suites import SUITES, WORKLOADS  # noqa: E402

ROWS = {
    "stock": [],
    "highvram": ["--highvram"],  # Stock.
    "ours": [],
    "switch": [],  # Ours, through the switch.
    "all_ours": [],
    "library": [],
    "restarted": [],  # Ours in a second process, with the disk caches that the row `ours` wrote.
    "other": [],  # Ours from another checkout.
    "peer": ["--disable-cuda-malloc", "--highvram"],
    "compiled": [],
    "fp32": ["--force-fp32", "--fp32-vae"],  # Not timed: the reference for errors, and the FLOP count.
}
_KERNELS = {"all_ours": "ours", "library": "library"}
_CACHES = ("CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


class Side:
    """The worker process of one row. `held` is the VRAM in bytes that it has allocated since it booted."""

    def __init__(self, row: str, free: float, workloads: list[str], options: argparse.Namespace, scratch: Path) -> None:
        self.row, self.free, self.workloads, self.held = row, free, workloads, 0
        self.name = f"{row}, {free:g} GiB" if free else row
        caches = {name: str(scratch / row.replace("restarted", "ours") / workloads[0] / name) for name in _CACHES}
        caches |= {"TORCHINDUCTOR_COMPILE_THREADS": "4"} | ({_CLONE: options.other} if row == "other" else {})
        caches |= {"ONEDIFF_COMFY_KERNELS": _KERNELS[row]} if row in _KERNELS else {}
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with patch.dict(os.environ, caches, TQDM_DISABLE="1"):
            self.ready = self.pool.submit(worker.start, row, ROWS[row], workloads, options, scratch)
        if row == "fp32":
            self.pool.shutdown(wait=False)

    def take_turn(self, name: str) -> dict[str, Any]:
        with _only_free(int(self.free * 2**30) - self.held) if self.free and _free() else nullcontext():
            empty = lowest = _free()
            future = self.pool.submit(worker.measure, name)
            while not future.done():
                time.sleep(0.01)
                lowest = min(lowest, _free())
            self.pool.submit(worker.tidy, name).result()  # Freeing a model would slow the next row down.
            peak, self.held = self.held + empty - lowest, self.held + empty - _free()
        return future.result() | {"card_gib": peak / 2**30}


def _free() -> int:
    import torch

    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


@contextmanager
def _only_free(nbytes: int) -> Iterator[None]:
    """Emulates a small GPU by allocating all free VRAM but `nbytes` in this process."""
    import torch

    ballast = torch.empty(_free() - nbytes, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


def run(names: list[str], options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    sides = [
        Side(row, free, workloads, options, scratch)
        for row in options.rows
        for free in ([0] if row == "fp32" else options.free)
        for workloads in ([[name] for name in names] if row in (*worker.COMPILING, "fp32") else [names])
    ]
    prepared = {side: side.ready.result() for side in sides}
    flops = {name: count for side in sides if side.row == "fp32" for name, count in prepared.pop(side).items()}
    machines = [side.pool.submit(worker.machine).result() for side in prepared]
    results: dict[str, Any] = {"machine": machines[0], "flops": flops, "sides": {side.name: {} for side in prepared}}
    for name in names:
        for side in (side for side in prepared if name in side.workloads):
            try:
                entry = results["sides"][side.name][name] = side.take_turn(name) | prepared[side]
                print(f"{side.name}, {name}: {entry['first_s']:.2f} s, {entry['ms']:.1f} ms", flush=True)
            except Exception as error:
                print(f"{side.name}, {name} failed: {error!r} {error.__cause__}", flush=True)
            if name == side.workloads[-1]:
                side.pool.shutdown()
        options.json.write_text(json.dumps(results, indent=1))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*SUITES, *WORKLOADS], help="suites or single workloads")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["stock", "ours"], help="the first is the baseline")
    parser.add_argument("--other", help="the checkout for the row `other`")
    parser.add_argument("--free", nargs="+", type=float, default=[0], help="GiB of VRAM; 0 is the whole card")
    parser.add_argument("--slow-host", action="store_true", help="also time each step at half the CPU's speed")
    parser.add_argument("--profile", action="store_true", help="add kernel times and GPU idle gaps to the JSON")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    worker.add_options(parser)
    options = parser.parse_args()
    names = [name for given in options.workloads for name in SUITES.get(given, [given])]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        print(*table.markdown(run(names, options, Path(scratch))), sep="\n")


if __name__ == "__main__":
    main()
