"""The README's chart of speedups."""

import json
import runpy

from onediff_comfy.runner.locate import PACK


def test_the_chart_is_drawn_from_the_stored_timings():
    chart = runpy.run_path(str(PACK / "benchmarks/table.py"))["chart"]
    assert (PACK / "docs/gains.svg").read_text().strip() == chart(json.loads((PACK / "docs/gains.json").read_text()))
