"""Draws the step times of a speed benchmark's JSON: python benchmarks/chart.py speed.json speed.svg"""

import json
import sys
from pathlib import Path
from typing import Any

from table import ROWS
from workloads import WORKS

_COLOURS = {"stock": "#9aa0a6", "peer": "#9aa0a6", "ours": "#1a7f37"}
_LEFT, _WIDTH, _LINE = 150, 420, 22


def svg(results: dict[str, Any]) -> str:
    names = ("headline", "plain")
    rows = results["rows"]
    longest = max(rows[row][name]["step_ms"] for row in ROWS for name in names if name in rows.get(row, ()))
    parts, y = [], _LINE
    for name in names:
        title = f"{WORKS[name].title}: one sampler step on {results['machine']['card']}"
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{title}</text>')
        for row in (row for row in ROWS if name in rows.get(row, ())):
            y, time = y + _LINE, rows[row][name]["step_ms"]
            width = _WIDTH * time / longest
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{ROWS[row]}</text>',
                f'<rect x="{_LEFT}" y="{y - 13}" width="{width:.0f}" height="16" fill="{_COLOURS[row]}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y}">{time:.0f} ms</text>',
            ]
        y += 2 * _LINE
    size = f'width="{_LEFT + _WIDTH + 70}" height="{y - _LINE}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(svg(json.loads(Path(sys.argv[1]).read_text())))
