"""The speed benchmark's results as Markdown."""

from collections.abc import Callable, Iterable
from typing import Any

from workloads import WORKS

ROWS = {"stock": "Stock", "peer": "Strongest peer", "ours": "Ours"}


def markdown(results: dict[str, Any]) -> str:
    rows, machine = results["rows"], results["machine"]
    names = [name for name in WORKS if name in rows.get("ours", ())]

    def cells(name: str, show: Callable[[dict[str, Any]], str], among: Iterable[str] = ROWS) -> list[str]:
        return [show(rows[row][name]) if name in rows.get(row, ()) else "" for row in among]

    def step(name: str) -> list[str]:
        ours, flops = rows["ours"][name]["step_ms"], results["flops"].get(name)
        times = cells(name, lambda entry: f"{entry['step_ms']:.1f} ± {entry['spread_ms'] / 2:.1f}")
        ratios = cells(name, lambda entry: f"{entry['step_ms'] / ours:.2f}", ("stock", "peer"))
        return [*times, *ratios, f"{flops / machine['tflops'] / 1e9:.1f}" if flops else ""]

    def section(title: str, show: Callable[[dict[str, Any]], str], among: dict[str, str] = ROWS) -> str:
        return _table([title, *among.values()], {name: cells(name, show, among) for name in names})

    steps = ["Step, ms", *ROWS.values(), "Stock / ours", "Peer / ours", "Floor"]
    waits = ROWS | {"restarted": "Ours, restarted"}
    return "\n\n".join(
        [
            ", ".join(f"{key} {value:.0f}" if key == "tflops" else f"{key} {value}" for key, value in machine.items()),
            _table(steps, {name: step(name) for name in names if not WORKS[name].booster or name == "fp8"}),
            section("Step on a slowed host, ms", _on_a_slow_host),
            section("Whole sampler, s", lambda entry: f"{entry['sampler_s']:.2f}"),
            section("VAE decode, ms", lambda entry: f"{entry['decode_ms']:.0f}"),
            section("Error against fp32", lambda entry: f"{entry['error']:.2e}" if "error" in entry else ""),
            section("Peak VRAM (warm), GiB", lambda entry: f"{entry['peak_gib']:.2f} ({entry['warm_peak_gib']:.2f})"),
            section("First image (warm), s", lambda entry: f"{entry['first_s']:.1f} ({entry['warm_s']:.1f})", waits),
            section("Warm runs equal (first too)", lambda entry: f"{entry['repeatable']} ({entry['first_repeats']})"),
        ]
    )


def _on_a_slow_host(entry: dict[str, Any]) -> str:
    return f"{entry['slow_step_ms']:.1f} at {entry['slow_host_speed']:.0%}" if "slow_step_ms" in entry else ""


def _table(header: list[str], lines: dict[str, list[str]]) -> str:
    body = [[WORKS[name].title, *cells] for name, cells in lines.items() if any(cells)]
    return "\n".join("| " + " | ".join(line) + " |" for line in [header, ["---"] * len(header), *body])
