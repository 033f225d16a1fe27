"""Whole sampler steps through real ComfyUI: stock, the strongest peer, and ours.

Each row is a process. They all start, load and (the peer) compile side by side, and are then timed one at a time.
"""

import argparse
import json
import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import table
import worker
from processes import compiling_into, spawn
from workloads import WORKS

PEER_WORKS = ("headline", "plain", "portrait", "batch4", "large", "sd15")
ROW_WORKS = {
    "stock": [name for name, work in WORKS.items() if not work.booster and name != "plain30"],
    "ours": list(WORKS),
    "restarted": ["headline"],
    "peer": PEER_WORKS,
    "fp32": (*PEER_WORKS, "fp8"),
}


def run(options: argparse.Namespace, scratch: Path, results: dict[str, Any]) -> None:
    def process(row: str, caches: str) -> ProcessPoolExecutor:
        return spawn(worker.start, row, options.size, shlex.split(options.flags), compiling_into(scratch / caches))

    def saved(row: str, name: str) -> Path:
        return scratch / f"{row}-{name}.pt"

    works = {row: [name for name in options.works if name in ROW_WORKS[row]] for row in options.rows}
    jobs = [(row, names) for row, names in works.items() if names and row != "peer"]
    jobs += [("peer", [name]) for name in works.get("peer", ())]
    pools = [process(row.replace("restarted", "ours"), row.replace("restarted", "ours")) for row, _ in jobs]

    waits, compiles, flops = [], {}, {}
    for pool, (row, names) in zip(pools, jobs, strict=True):
        waits.append(pool.submit(worker.prepare, names))
        if row == "peer":
            compiles[names[0]] = pool.submit(worker.first_image, names[0])
        elif row == "fp32":
            flops = {name: pool.submit(worker.reference, name, saved(row, name)) for name in names}
    for wait in (*waits, *compiles.values(), *flops.values()):
        wait.exception()
    results["machine"] = pools[0].submit(worker.machine).result()
    results["machine"]["tflops"] = pools[0].submit(worker.sustained_tflops).result()
    results["flops"] = {name: future.result() for name, future in flops.items() if not future.exception()}

    # The rows that already hold models on the card go first, and leave it.
    for pool, (row, names) in sorted(zip(pools, jobs, strict=True), key=lambda job: job[1][0] not in ("fp32", "peer")):
        for name in names if row != "fp32" else ():
            try:
                entry = pool.submit(worker.measure, name, saved(row, name)).result()
                if row == "peer":
                    entry["first_s"] = compiles[name].result()
                if name in options.slow_host and row != "restarted":
                    entry |= pool.submit(worker.measure_on_a_slow_host, name).result()
                if saved("fp32", name).exists():
                    entry["error"] = pool.submit(worker.error, saved(row, name), saved("fp32", name)).result()
                if row == "ours" and name in options.profile:
                    entry["profile"] = pool.submit(worker.profile, name).result()
            except Exception as error:
                print(f"{row} {name} failed: {error!r} {error.__cause__}", flush=True)
                continue
            print(f"{row} {name}: {entry['step_ms']:.1f} ms", flush=True)
            results["rows"].setdefault(row, {})[name] = entry
            options.json.write_text(json.dumps(results, indent=1))
        pool.shutdown()  # Its memory must be gone before the next row fills the card.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rows", nargs="+", choices=ROW_WORKS, default=list(ROW_WORKS))
    parser.add_argument("--profile", nargs="*", choices=WORKS, default=[], help="add our timeline to the JSON")
    parser.add_argument("--slow-host", nargs="*", choices=WORKS, default=[], help="time these at half the host's speed")
    parser.add_argument("--flags", default="", help="ComfyUI's own flags, as --flags='--lowvram'")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the script out")
    parser.add_argument("--json", type=Path, default=Path("speed.json"))
    options = parser.parse_args()
    results: dict[str, Any] = {"rows": {}}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        run(options, Path(scratch), results)
    print(table.markdown(results))


if __name__ == "__main__":
    main()
