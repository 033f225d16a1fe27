"""The worked example in the docs, and the ways in which a registered patch can violate its contract."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from onediff_comfy.deploy import backends
from onediff_comfy.deploy.cycle import cache
from onediff_comfy.register_comfy import ops, patches, pure_ops, register_pure
from onediff_comfy.register_comfy.sources import fingerprint
from support import rig
from support.blocks import deployed, draw
from support.engines import ENGINES, make_cuda_runnable
from support.rig import Rig
from support.workflows import FAST, patch, picture

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
FINDING, EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(params=ENGINES)
def load(request, comfyui, tmp_path, monkeypatch):
    """Loads a version of the example, and returns the rig to run it on."""
    make_cuda_runnable(monkeypatch)
    monkeypatch.setattr(rig, "_stock_runs", {})
    monkeypatch.setattr(rig, "_schemas", {})
    monkeypatch.setattr(patches, "_converters", dict(patches._converters))
    monkeypatch.setattr(ops, "_converters", dict(ops._converters))

    def load(source):
        (tmp_path / "soft_clip.py").write_text(source)
        comfyui.load_pack(tmp_path / "soft_clip.py")
        comfyui.free_memory()  # The node keeps its id, so ComfyUI's cache would serve the last version's output.
        return Rig(comfyui, request.param)

    return load


def clipped(knee):
    return picture(FAST, patch("SoftClip", knee=knee))


def test_the_example_converts_and_follows_its_widget(load):
    first, second, again = load(EXAMPLE).follows(clipped(0.5), clipped(3.0), clipped(0.5), baseline=picture())
    assert first.unet.converted == {"SoftClip"} and not first.unet.opaque
    assert second.recordings > 0 and again.recordings == 0


def test_the_registry_is_found_through_a_node(comfyui, tmp_path):
    (tmp_path / "finder.py").write_text(f"import importlib, nodes\n{FINDING}")
    found = runpy.run_path(str(tmp_path / "finder.py"))["registry"]
    assert found.register_patch is patches.register_patch


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('file="soft_clip.py"', 'file="clip.py"'),
        ("model, knee):\n", "model, knee):\n        knee = torch.tensor(knee)\n"),
    ],
    ids=["another file", "a tensor in the closure"],
)
def test_a_patch_that_does_not_qualify_runs_as_python(load, old, new):
    (run,) = load(EXAMPLE.replace(old, new)).follows(clipped(0.5), baseline=picture())
    assert run.unet.opaque == {"soft_clip"} and not run.unet.converted


@pytest.mark.parametrize(
    ("knee", "reason"),
    [
        ('knee * len(extra_options.get("sigmas", ()))', "reads the option sigmas"),
        ("knee + attended.abs().mean().item()", "item cannot be replayed (in the patch SoftClip)"),
    ],
)
def test_a_patch_that_violates_its_contract_runs_as_stock(load, knee, reason):
    source = EXAMPLE.replace("(attended, knee)", f"(attended, {knee})")
    (run,) = load(source).follows(clipped(0.5), baseline=picture(), in_graphs=False)
    assert reason in run.unet.line() and 0 < run.unet.in_graphs < run.unet.blocks and not run.unet.converted


def test_an_operation_that_is_declared_pure_needs_no_converter(monkeypatch):
    make_cuda_runnable(monkeypatch)
    monkeypatch.setattr(pure_ops, "_PURE", set(pure_ops._PURE))

    class Block(torch.nn.Module):
        def forward(self, x):
            return torch.nextafter(x, -x) * 2

    x, engine = draw(2, 8), backends.ENGINES["cuda"]
    before = deployed(Block(), engine)
    before(x)
    assert "nextafter cannot be replayed" in before.report.line()
    cache.entries.clear()
    register_pure(torch.nextafter)
    after = deployed(Block(), engine)
    assert torch.equal([after(x), after(-x)][1], Block()(-x)) and after.report.replays == 2
    with pytest.raises(TypeError, match="one or more callables"):
        register_pure("nextafter")


def test_a_fingerprint_follows_the_source_but_not_its_line_endings(tmp_path):
    def of(name, text):
        (tmp_path / name).write_bytes(text.encode())
        fingerprint.cache_clear()
        return fingerprint(runpy.run_path(str(tmp_path / name))["f"].__code__)

    unix = of("unix.py", "def f(x):\n    return x + 1\n")
    assert (
        of("windows.py", "\r\ndef f(x): \r\n\r\n    return x + 1\r\n")
        == unix
        != of("b.py", "def f(x):\n    return x + 2\n")
    )
    assert of("longer.py", "a = 1\ndef f(x):\n    return x + 1\nb = 2\n") == unix
    assert of("unix.py", "def f(x):\n    return x + 10\n") != unix  # A pack that is edited and reloaded.
    assert fingerprint(compile("x + 1", "<no file>", "eval")) == ""
