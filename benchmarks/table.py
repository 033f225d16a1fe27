"""Formats benchmark results as Markdown or as a chart: python benchmarks/table.py RESULTS.json ... > chart.svg"""

import html
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MEASUREMENTS = {
    "ms": "A step, or a node without steps, ms",
    "spread_ms": "Its standard deviation, ms",
    "slow_ms": "A step on a slowed CPU, ms",
    "first_s": "The first run, s",
    "warm_s": "A warm run, s",
    "node_ms": "The whole timed node, ms",
    "decode_ms": "VAE Decode, ms",
    "error": "Error against fp32",
    "distance": "Distance from the first row's result",
    "peak_gib": "Peak of torch's memory and the graphs' in a warm run, GiB",
    "card_gib": "Peak VRAM, GiB",
    "repeats": "The first run and the first warm one equal the last",
}
_TIMES = ("ms", "slow_ms", "first_s", "warm_s", "node_ms", "decode_ms")


def markdown(results: dict[str, Any]) -> Iterator[str]:
    """Yields a table for each measurement. Each time shows its speedup over the first row with the same VRAM."""
    machine, sides = results["machine"], results["sides"]
    yield "; ".join(f"{name}: {_formatted(value)}" for name, value in machine.items() if value)
    for key, title in _MEASUREMENTS.items():
        columns = {
            side: {name: each[key] for name, each in workloads.items() if each.get(key)}
            for side, workloads in sides.items()
        }
        names = list(dict.fromkeys(name for column in columns.values() for name in column))
        for column in columns.values() if key == "first_s" else ():
            column |= {"all": sum(column.values())} if len(column) == len(names) > 1 else {}
        if key == "ms" and "TFLOP/s" in machine:
            columns["floor"] = {
                name: flops / machine["TFLOP/s"] / 1e9 for name, flops in results["flops"].items() if flops
            }
        yield from ["", f"| {title} | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"] if names else ()
        for name in dict.fromkeys(name for column in columns.values() for name in column):
            yield f"| {name} | {' | '.join(_cell(columns, side, name, key in _TIMES) for side in columns)} |"


def _cell(columns: dict[str, dict[str, Any]], side: str, name: str, is_time: bool) -> str:
    first = next(other for other in columns if other.partition(",")[2] == side.partition(",")[2] or side == "floor")
    value, baseline = columns[side].get(name), columns[first].get(name)
    return (
        ""
        if value is None
        else _formatted(value) + (f" ({baseline / value:.2f})" if is_time and baseline and side != first else "")
    )


def _formatted(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def chart(*runs: dict[str, Any]) -> str:
    """Returns an SVG with one bar for each workload: the speedup of the row `ours` over the row `stock`."""
    bars = [
        (ours["title"], sides["stock"][name]["ms"] / ours["ms"])
        for sides in (results["sides"] for results in runs)
        for name, ours in sides["ours"].items()
    ]
    left, scale, bottom = 290, 350 / max(speedup for _, speedup in bars), 24 * len(bars) + 10
    parts = []
    for line, (title, speedup) in enumerate(bars, 1):
        y, width = 24 * line, round(speedup * scale)
        parts.append(f'<text x="{left - 8}" y="{y}" text-anchor="end">{html.escape(title)}</text>')
        parts.append(f'<rect x="{left}" y="{y - 13}" width="{width}" height="17" fill="#1a7f37"/>')
        parts.append(f'<text x="{left + width + 6}" y="{y}">{speedup:.2f}</text>')
    parts.append(f'<path d="M{left + scale:.0f} 6V{bottom}" stroke="black" stroke-dasharray="3"/>')
    parts.append(f'<text x="{left + scale:.0f}" y="{bottom + 15}" text-anchor="middle">stock\'s speed</text>')
    size = f'width="690" height="{bottom + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(chart(*(json.loads(Path(file).read_text()) for file in sys.argv[1:])))
