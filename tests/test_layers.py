"""Imports point one way, between layers and within them."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["runner", "nodes", "host", "deploy", "engines", "register_comfy", "graph"]

COMFYUI = ["comfy", "comfy_api", "comfy_execution", "comfy_extras", "execution", "folder_paths", "nodes", "server"]
IMPORTERS = {
    **dict.fromkeys(COMFYUI, ("runner", "nodes", "host")),
    "oneflow": ("engines", "register_comfy"),
    "triton": ("engines",),
    "importlib": ("runner", "deploy", "engines"),  # It would hide an import from these tests.
    "onediff_comfy": (),  # ComfyUI loads the pack under another name.
}


def violations(source, package):
    """The imports that a module in `package`, a tuple of folders, may not make."""
    layer = package[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*package[: len(package) + 1 - node.level], *filter(None, (node.module or "").split("."))]
            targets = base[:1] or [alias.name for alias in node.names]
            yield from (target for target in targets if target not in LAYERS[LAYERS.index(layer) :])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name for name in names if layer not in IMPORTERS.get(name.split(".")[0], LAYERS))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_what_lies_below_it(layer):
    files = [path.relative_to(ROOT) for path in (ROOT / layer).rglob("*.py")]
    found = [(str(file), name) for file in files for name in violations((ROOT / file).read_bytes(), file.parts[:-1])]
    assert files and not found


@pytest.mark.parametrize(
    "source, found",
    [
        ("from ...graph.spec import Spec\nfrom ..base import Engine\nfrom . import kernels\nimport triton", []),
        ("from ...deploy.report import Report", ["deploy"]),
        ("def late():\n    from ... import graph, host", ["host"]),
        ("import comfy.ops", ["comfy.ops"]),
        ("from onediff_comfy.graph import spec", ["onediff_comfy.graph"]),
    ],
)
def test_the_check_sees_each_way_to_import(source, found):
    assert list(violations(source, ("engines", "cuda"))) == found


def imported_modules(file, is_script=False):
    """The modules that `file` imports anywhere in its body, as paths without a suffix.

    A script's absolute imports count too, because they find the files beside it.
    """
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                is_module = (base / alias.name).is_dir() or (base / f"{alias.name}.py").exists()
                yield base / alias.name if is_module else base
        elif isinstance(node, ast.Import | ast.ImportFrom) and is_script:
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (file.parent / name for name in names)


def check_for_circles(files, are_scripts=False):
    modules = {file.parent if file.stem == "__init__" else file.with_suffix(""): file for file in files}
    imports = {name: set(imported_modules(file, are_scripts)) for name, file in modules.items()}
    assert any(imported & modules.keys() for imported in imports.values())
    graphlib.TopologicalSorter(imports).prepare()


def test_only_the_kernels_sources_import_triton_and_nothing_imports_them():
    sources = ROOT / "engines/cuda/sources"
    files = [file for layer in LAYERS for file in (ROOT / layer).rglob("*.py") if file.parent != sources]
    assert not any(re.search(r"^\s*(import|from) triton", file.read_text(), re.MULTILINE) for file in files)
    assert not any(module.is_relative_to(sources) for file in files for module in imported_modules(file))


def test_no_modules_import_each_other_in_a_circle():
    check_for_circles(file for layer in LAYERS for file in (ROOT / layer).rglob("*.py"))


def test_no_benchmark_scripts_import_each_other_in_a_circle():
    check_for_circles((ROOT / "benchmarks").glob("*.py"), are_scripts=True)


def test_the_check_sees_a_circle_between_scripts(tmp_path):
    (tmp_path / "registry.py").write_text("def load():\n    import plugin")
    (tmp_path / "plugin.py").write_text("from registry import register")
    with pytest.raises(graphlib.CycleError):
        check_for_circles(tmp_path.glob("*.py"), are_scripts=True)


def test_the_check_sees_a_circle_through_a_package_and_a_late_import(tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "table.py").write_text("def load():\n    from . import ops")
    (tmp_path / "ops/__init__.py").write_text("from . import add")
    (tmp_path / "ops/add.py").write_text("from ..table import register")
    with pytest.raises(graphlib.CycleError):
        check_for_circles(tmp_path.rglob("*.py"))
