"""Runs every tiny denoiser, VAE and upscaler of the zoo at two sizes, with and without our nodes, and prints a table.

Without a GPU, the `cuda` engine runs each kernel's torch reference. The script fails if any of our results is more
than twice as far from fp32 as stock's, beyond a small floor.
"""

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
runpy.run_path(str(ROOT / "__main__.py"))["import_clone"]()
sys.path.append(str(ROOT / "tests"))

from onediff_comfy.runner.headless import Headless  # noqa: E402
from zoo.denoisers import DENOISERS  # noqa: E402
from zoo.upscalers import UPSCALERS  # noqa: E402
from zoo.vaes import VAES  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*DENOISERS, *VAES, *UPSCALERS], help="NAME or NAME:int8")
    names, comfyui = parser.parse_args().names, Headless()
    import pytest

    from support import engines
    from zoo.compare import compare

    engines.make_cuda_runnable(pytest.MonkeyPatch())
    outcomes: list[Any] = []
    print("| Family | Error | Workload in graphs | Recorded; at a second size | Reasons |\n|---|---|---|---|---|")
    for name in names:
        outcomes.append(found := compare(comfyui, *name.split(":")))
        counts, reasons = "; ".join(map(str, found.recordings)), "; ".join(found.reasons)
        print(f"| {name} | {found.error:.0e} | {found.share:.0%} | {counts} | {reasons} |", flush=True)
    print(f"\n{sum(found.share >= 0.5 for found in outcomes)} of {len(outcomes)} have most of their work in graphs.")
    sys.exit(not all(found.is_right for found in outcomes))


if __name__ == "__main__":
    main()
