import functools
import gc
import importlib.util
import math
import os
import runpy
from pathlib import Path

import pytest

# Test this checkout, installed or not.
runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["import_clone"]()

from onediff_comfy.runner.locate import has_gpu  # noqa: E402
from support.slow import is_slow  # noqa: E402

pytest_plugins = ["onediff_comfy.runner.pytest_plugin"]

if not has_gpu():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Tiny models gain nothing from threads, and on a busy machine they wait for each other many times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--require-oneflow", action="store_true", help="fail the OneFlow tests instead of skipping them")


_collected_functions = set()


def pytest_itemcollected(item):
    """Applies the `slow` marker. This hook sees the tests in source order, before they are shuffled or deselected."""
    if item.get_closest_marker("gpu"):  # It is skipped on a CPU, so it must not count as a test's first case.
        return
    function = item.path, item.originalname
    if is_slow(item.path.relative_to(Path(__file__).parent), item.name, function not in _collected_functions):
        item.add_marker(pytest.mark.slow)
    _collected_functions.add(function)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("oneflow") and importlib.util.find_spec("oneflow") is None:
        (pytest.fail if item.config.getoption("--require-oneflow") else pytest.skip)("needs OneFlow")


@pytest.fixture(autouse=True)
def clean_engines(monkeypatch):
    """Gives each test fresh engines, which have recorded nothing and hold no memory."""
    from onediff_comfy.deploy import backends
    from onediff_comfy.deploy.cycle import cache
    from onediff_comfy.deploy.model import full_graph
    from onediff_comfy.engines.cuda import choice
    from onediff_comfy.host import accelerator
    from support.engines import timings

    monkeypatch.setattr(choice, "_timings", timings)
    monkeypatch.setattr(full_graph, "_CALLS_IN_A_LONG_RUN", 0)  # So that one short run tests blocks and a full graph.
    for name, engine in backends.ENGINES.items():
        monkeypatch.setitem(backends.ENGINES, name, type(engine)())
    yield
    cache.entries.clear()
    accelerator._deployments.clear()
    for engine in backends.ENGINES.values():
        engine.release_memory()
        engine.limit_memory(math.inf)


@pytest.fixture(scope="session")
def comfyui(comfyui):
    """Caches the CLIP tokenizer, which never changes and takes two thirds of a tiny checkpoint's load time."""
    from transformers import CLIPTokenizer

    @functools.cache
    def tokenizer(*args, **kwargs):
        made = load(*args, **kwargs)
        made.get_vocab = functools.cache(made.get_vocab)
        return made

    load = CLIPTokenizer.from_pretrained
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CLIPTokenizer, "from_pretrained", tokenizer)
        _freeze()
        comfyui.free_memory()  # Makes a new cache. The frozen one would keep its models for good.
        yield comfyui


def pytest_collection_finish():
    _freeze()


def _freeze():
    """Exempts all existing objects from garbage collection, or each of ComfyUI's collections would take a second."""
    gc.collect()
    gc.freeze()
