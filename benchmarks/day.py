"""A working day's fifteen queues, each timed whole, for stock and for us.

Each side is a ComfyUI of its own. They boot side by side and take turns at each queue, so that a drifting host slows
all alike. As in a server, garbage is collected between queues. To imitate a small card, this process holds the rest.
Every side starts with an empty cache of the driver's, as on a machine that has never run the pack.
"""

import argparse
import functools
import gc
import json
import shlex
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import card_slice
import worker  # It imports this clone under the package's name.
from processes import compiling_into, only_free, spawn

from onediff_comfy.runner.bench.queues import DAY, Files, prompt
from onediff_comfy.runner.bench.timing import Timing, time_queue

FLAGS = {"default": [], "highvram": ["--highvram"]}
_LORA = "seeded_lora.safetensors"
_state: dict[str, Any] = {}


@dataclass(frozen=True)
class Side:
    who: str
    flags: str
    free: float
    """GiB, or 0 for the whole card."""

    def __str__(self) -> str:
        return ", ".join([self.who, self.flags, *([f"{self.free:g} GiB"] if self.free else [])])


def boot(side: Side, size: str, flags: str, cores: int, caches: Path) -> None:
    comfyui = worker.start(side.who, size, [*FLAGS[side.flags], *shlex.split(flags)], compiling_into(caches))
    if cores:
        card_slice.keep_to(cores)
    from onediff_comfy.runner.bench.lora import write_lora

    files = Files(f"{size}_sdxl.safetensors", f"{size}_controlnet.safetensors", _LORA, "edges.png")
    comfyui.stand_in(files.controlnet)
    write_lora(comfyui.stand_in(files.checkpoint), comfyui.models / "loras" / _LORA)
    comfyui.object_info = functools.cache(comfyui.object_info)
    comfyui.object_info()
    gc.collect()
    _state.update(comfyui=comfyui, files=files, ours=side.who == "ours", shrink=8 if size == "tiny" else 1)


def run_queue(number: int, steps: int | None = None) -> Timing:
    queue = replace(DAY[number], steps=steps or DAY[number].steps)
    nodes = prompt(queue, _state["files"], number, ours=_state["ours"], shrink=_state["shrink"])
    return time_queue(_state["comfyui"], nodes)


def _free() -> int:
    import torch

    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def _lowest_free(future: Future[Timing]) -> int:
    lowest = _free()
    while not future.done():
        time.sleep(0.01)
        lowest = min(lowest, _free())
    return lowest


@dataclass
class Account:
    """What one side has run, and the bytes that it has taken from the card since it booted."""

    pool: ProcessPoolExecutor
    timings: dict[int, Timing] = field(default_factory=dict)
    held: int = 0
    peak: int = 0


def take_turn(side: Side, account: Account, number: int) -> None:
    import torch

    account.pool.submit(int).result()  # Its collection is over.
    is_capped = side.free and torch.cuda.is_available()
    with only_free(int(side.free * 2**30) - account.held) if is_capped else nullcontext():
        empty = _free() + account.held
        future = account.pool.submit(run_queue, number)
        account.peak = max(account.peak, empty - _lowest_free(future))
        account.held = empty - _free()
        account.pool.submit(gc.collect)
    if error := future.exception():
        print(f"{side}: {DAY[number].title} failed: {error}", flush=True)
    else:
        timing = account.timings[number] = future.result()
        print(f"{side}: {DAY[number].title}: {timing.seconds:.2f} s, {timing.step_ms:.1f} ms a step", flush=True)


def table(results: dict[Side, tuple[dict[int, Timing], float]], numbers: list[int]) -> str:
    def row(title: str, cell: Any) -> str:
        return f"| {title} | " + " | ".join(cell(side, *result) for side, result in results.items()) + " |"

    def total(timings: dict[int, Timing]) -> float:
        return sum(timing.seconds for timing in timings.values()) if len(timings) == len(numbers) else float("nan")

    def against_stock(measure: Any) -> Any:
        def cell(side: Side, timings: dict[int, Timing], peak: float) -> str:
            stock = results.get(replace(side, who="stock"), ({}, 0))[0]
            return measure(timings, stock) if side.who == "ours" and timings.keys() & stock.keys() else ""

        return cell

    def each(number: int, show: Any) -> Any:
        return lambda side, timings, peak: show(timings[number]) if number in timings else "failed"

    def distance(ours: dict[int, Timing], stock: dict[int, Timing]) -> str:
        return f"{max(ours[number].distance(stock[number]) for number in ours.keys() & stock.keys()):.1e}"

    steps = [number for number in (1, len(DAY) - 1) if number in numbers]
    lines = [
        row("Seconds", lambda side, *_: str(side)),
        row("---", lambda *_: "---"),
        *(row(DAY[number].title, each(number, lambda timing: f"{timing.seconds:.2f}")) for number in numbers),
        row("**The day**", lambda side, timings, peak: f"**{total(timings):.1f}**"),
        row("Times as fast as stock", against_stock(lambda ours, stock: f"{total(stock) / total(ours):.2f}")),
        *(row(f"Step of '{DAY[n].title}', ms", each(n, lambda timing: f"{timing.step_ms:.1f}")) for n in steps),
        row("Peak VRAM, GiB", lambda side, timings, peak: f"{peak:.1f}"),
        row("Largest distance from stock's latents", against_stock(distance)),
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--who", nargs="+", choices=("stock", "ours"), default=["ours", "stock"])
    parser.add_argument("--modes", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--free", nargs="+", type=float, default=[0, 11, 7], help="GiB; 0 is the whole card")
    parser.add_argument("--queues", nargs="+", type=int, choices=range(len(DAY)), default=list(range(len(DAY))))
    parser.add_argument("--flags", default="", help="more of ComfyUI's own flags, as --flags='--fast'")
    parser.add_argument("--slice", type=int, default=0, help="keep to this many multiprocessors, as on an RTX card")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the script out")
    parser.add_argument("--json", type=Path, default=Path("day.json"))
    options = parser.parse_args()

    sides = [Side(who, mode, free) for free in options.free for mode in options.modes for who in options.who]
    caches = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    pools = {
        side: spawn(boot, side, options.size, options.flags, options.slice, Path(caches.name, str(number)))
        for number, side in enumerate(sides)
    }
    booted = [pool.submit(worker.machine) for pool in pools.values()]
    machines = [future.result() for future in booted]
    print(machines[0], flush=True)
    for side, pool in pools.items() if options.slice else ():
        rate = pool.submit(card_slice.check_that_graphs_stay_inside).result()
        print(f"{side}: a graph sustains {rate:.0f} TFLOP/s", flush=True)

    accounts = {side: Account(pool) for side, pool in pools.items()}
    for number in options.queues:
        for side, account in accounts.items():
            take_turn(side, account, number)
        saved = {
            str(side): {
                DAY[n].title: asdict(timing) | {"latents": None, "picture": None}
                for n, timing in account.timings.items()
            }
            for side, account in accounts.items()
        }
        options.json.write_text(json.dumps(saved, indent=1))
    print(table({side: (account.timings, account.peak / 2**30) for side, account in accounts.items()}, options.queues))


if __name__ == "__main__":
    main()
