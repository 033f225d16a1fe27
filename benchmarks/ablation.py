"""Times a workload with each optimisation switched off in turn, and prints how much slower it gets.

A pass is timed only if it changes one of the workload's graphs. The baseline is timed before and after the others.
"""

import argparse
import functools
import runpy
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["import_clone"]()

import card  # noqa: E402
import worker  # noqa: E402
from suites import WORKLOADS  # noqa: E402

Switch = Callable[[], AbstractContextManager[Any]]

_LINEAR_GEGLU = "onediff_comfy.engines.cuda.kernels.linear_geglu"


def _passes() -> dict[str, Callable[..., None]]:
    from onediff_comfy.engines.cuda import passes

    every = (*passes.CLEANUPS, *passes.FUSIONS, *passes.FINISHING)
    return {f"{each.__module__.rpartition('.')[2]}.{each.__name__}": each for each in every}


@contextmanager
def _wrapping_passes(wrap: Callable[[Any], Any]) -> Iterator[None]:
    from onediff_comfy.engines.cuda import passes

    with ExitStack() as stack:
        for group in ("CLEANUPS", "FUSIONS", "FINISHING"):
            stack.enter_context(patch.object(passes, group, tuple(map(wrap, getattr(passes, group)))))
        yield


def _without_pass(skipped: Callable[..., None]) -> AbstractContextManager[Any]:
    return _wrapping_passes(lambda each: (lambda graph: None) if each is skipped else each)


def _kernels() -> dict[str, Switch]:
    """Maps each kernel that the autotuner has chosen to a context manager that switches it off."""
    from onediff_comfy.engines.cuda import choice, tunables
    from onediff_comfy.engines.cuda.autotune import TORCH

    def without(tunable: Any, candidate: str) -> AbstractContextManager[Any]:
        if tunable is tunables.CHAIN:
            return patch("onediff_comfy.engines.cuda.passes.chains.take_chains", lambda graph, wins: None)

        def timings(device: Any, shape: Any, under_fast: bool, timed: Any = choice._timings) -> Any:
            times = timed(device, shape, under_fast)
            return {name: ms for name, ms in times.items() if (shape.tunable, name) != (tunable, candidate)}

        return patch.object(choice, "_timings", timings)

    from onediff_comfy.deploy.backends import ENGINES

    chosen = {(shape.tunable, name) for (shape, _), name in ENGINES["cuda"]._choices._winners.items() if name != TORCH}
    return {f"{each.operation.__name__}: {name}": functools.partial(without, each, name) for each, name in chosen}


def build(name: str) -> None:
    """Records the workload from scratch, and runs it until it is captured."""
    from onediff_comfy.deploy import backends
    from onediff_comfy.deploy.cycle import cache
    from onediff_comfy.host import accelerator

    cache.entries.clear()
    accelerator._deployments.clear()
    backends.ENGINES["cuda"].release_memory()
    worker._run(name, steps=3)


def measure(name: str) -> dict[str, float]:
    card.reset_peak()
    run = worker._run(name)
    found = {"step, ms": 1000 * statistics.median(run["steps"] or [run["nodes_s"]["base"]]), "peak, GiB": card.peak()}
    return found | ({"decode, ms": 1000 * seconds} if (seconds := run["nodes_s"].get("decode picture")) else {})


def switches(name: str) -> dict[str, Switch]:
    """Builds the workload, and maps each optimisation that took effect to a context manager that switches it off."""
    effective = set()

    def watched(apply: Callable[..., None]) -> Callable[..., None]:
        def call(graph: Any) -> None:
            before = str(graph)
            apply(graph)
            effective.update([apply] if str(graph) != before else [])

        return call

    with _wrapping_passes(watched), patch("onediff_comfy.engines.cuda.choice.Choices.forget"):  # Each run calls it.
        build(name)
    found = {label: functools.partial(_without_pass, each) for label, each in _passes().items() if each in effective}
    if "tokens.fuse_geglu" in found:
        found["linear_geglu"] = lambda: patch.object(sys.modules[_LINEAR_GEGLU], "_fits", lambda *operands: False)
    if name == "ltx_vae":
        found["record"] = _without_the_ltx_record
    return found | _kernels()


@contextmanager
def _without_the_ltx_record() -> Iterator[None]:
    worker.tidy("ltx_vae")  # ComfyUI would otherwise reuse the VAE that our node has made.
    with patch("onediff_comfy.host.models.ltx_vae.vae", lambda: SimpleNamespace(recognises=lambda network: False)):
        yield
    worker.tidy("ltx_vae")


def ablate(name: str, only: list[str]) -> None:
    cases = {label: off for label, off in switches(name).items() if not only or label in only}
    times = {"before": measure(name)}
    for label, off in (cases | {"after": nullcontext}).items():
        with off():
            build(name)
            times[label] = measure(name)
    baseline = {part: min(times[each][part] for each in ("before", "after")) for part in times["before"]}
    for label, parts in times.items():
        cells = [f"{part}: {value:.2f} ({value / baseline[part] - 1:+.1%})" for part, value in parts.items() if value]
        print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)
    worker.tidy(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--only", nargs="+", default=[], help="the optimisations to switch off")
    worker.add_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        worker.start("ours", [], options.workloads, options, Path(scratch))
        with patch("onediff_comfy.deploy.model.full_graph._CALLS_IN_A_LONG_RUN", 0):
            for name in options.workloads:
                ablate(name, options.only)


if __name__ == "__main__":
    main()
