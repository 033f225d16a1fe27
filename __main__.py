"""The command line: `python -m onediff_comfy`, or `python FOLDER` for a clone that is not installed."""

import importlib
import importlib.util
import sys
from pathlib import Path

NAME = "onediff_comfy"


def import_clone() -> None:
    """Imports this folder under the package's name, whatever the folder is called."""
    folder = Path(__file__).absolute().parent
    # On the path, the folder's `nodes` would hide ComfyUI's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder.resolve()]
    spec = importlib.util.spec_from_file_location(NAME, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])


if __name__ == "__main__":
    if not __package__:
        import_clone()
    try:
        cli = importlib.import_module(f"{NAME}.runner.cli")
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: {sys.executable} has no {error.name}. "
            r"Use ComfyUI's own Python, which in portable ComfyUI is python_embeded\python.exe"
        )
    sys.exit(cli.main())
