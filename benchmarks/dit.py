"""The diffusion transformers' steps and the Wan VAE's decode: stock, ours and TorchCompileModel.

Each model is a process with empty kernel caches, and so is each compiled one. They all load and compile side by side,
and are then timed one at a time, so choose as many as the machine can hold at once.
"""

import argparse
import json
import shlex
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import dit_worker
from processes import compiling_into, only_free, spawn

_ACTIVATIONS = 2 << 30
_TURNS = 3
"""How much of a streamed model stays in VRAM varies from load to load, so the median counts."""


def _own_rows(pool: ProcessPoolExecutor, options: argparse.Namespace, streams: bool) -> Iterator[tuple[str, Any]]:
    for row in ("stock", "ours"):
        entry = pool.submit(dit_worker.measure, row).result()
        if row in options.profile:
            entry["profile"] = pool.submit(dit_worker.profile, row).result()
        yield row, entry
    if streams:
        with only_free(pool.submit(dit_worker.unload).result() // 2 + _ACTIVATIONS):
            pool.submit(dit_worker.measure, "stock").result()  # Dynamic VRAM fills the card until it notices the limit.
            turns = [(row, pool.submit(dit_worker.measure, row).result()) for row in ("stock", "ours") * _TURNS]
        for row in ("stock", "ours"):
            entries = sorted((entry for who, entry in turns if who == row), key=lambda entry: entry["ms"])
            yield f"{row}, streamed", entries[_TURNS // 2]


def run(options: argparse.Namespace, scratch: Path) -> dict[str, dict[str, Any]]:
    def process(model: str, form: str, row: str) -> ProcessPoolExecutor:
        flags, environment = shlex.split(options.flags), compiling_into(scratch / model / form / row)
        return spawn(dit_worker.start, model, form, options.size, options.depth, flags, environment)

    jobs = [("wan_vae", form, "stock") for form in options.videos]
    for family in options.families:
        jobs += [(family, form, "stock") for form in options.forms]
        jobs += [(family, "bf16", "compiled")] if family in options.compiled else []
    pools = {job: process(*job) for job in jobs}
    prepared = {job: pool.submit(dit_worker.prepare, job[2]) for job, pool in pools.items()}
    for future in prepared.values():
        future.exception()

    results: dict[str, dict[str, Any]] = {}
    for (model, form, row), pool in pools.items():
        rows = results.setdefault(f"{model}, {form}", {})
        try:
            first_s = prepared[model, form, row].result()
            if row == "compiled":
                rows[row] = pool.submit(dit_worker.measure, row).result() | {"first_s": first_s}
            else:
                rows.update(_own_rows(pool, options, model in options.streamed))
        except Exception as error:
            print(f"{model}, {form}, {row} failed: {error!r} {error.__cause__}", flush=True)
        options.json.write_text(json.dumps(results, indent=1))
        pool.shutdown(wait=False)
    return results


def table(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "| Model | Row | ms | Stock / row | First; warm run, s | Error against fp32 | Activations, GiB |"
    yield "|---" * 7 + "|"
    for work, rows in results.items():
        for row, entry in rows.items():
            stock = rows.get(row.replace("ours", "stock").replace("compiled", "stock"), {"ms": float("nan")})
            step = f"{entry['ms']:.1f} | {stock['ms'] / entry['ms']:.2f}"
            runs = f"{entry['first_s']:.1f}; {entry['warm_s']:.2f}"
            yield f"| {work} | {row} | {step} | {runs} | {entry['error']:.1e} | {entry['peak_gib']:.2f} |"


def main() -> None:
    families, videos = list(dit_worker.TOKENS_AND_CFG), list(dit_worker.VIDEOS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="*", choices=families, default=families)
    parser.add_argument("--forms", nargs="+", choices=("bf16", "int8", "fp8"), default=["bf16", "int8"])
    parser.add_argument("--videos", nargs="*", choices=videos, default=videos, help="for the Wan VAE")
    parser.add_argument("--compiled", nargs="*", choices=families, default=[], help="also time TorchCompileModel")
    parser.add_argument("--streamed", nargs="*", choices=families, default=[], help="also with room for half of it")
    parser.add_argument("--depth", type=float, default=1, help="the share of each model's blocks to keep")
    parser.add_argument("--profile", nargs="*", choices=("stock", "ours"), default=[], help="add their timelines")
    parser.add_argument("--flags", default="", help="ComfyUI's own flags, as --flags='--highvram'")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the script out")
    parser.add_argument("--json", type=Path, default=Path("dit.json"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        print(*table(run(options, Path(scratch))), sep="\n")


if __name__ == "__main__":
    main()
