"""What Triton needs of this Python, and what the user can do when it does not start. This never imports Triton."""

import shlex
import subprocess
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from ...graph.fallback import Reason, first_line

OLDEST_CARD = (7, 5)
OLDEST_TRITON = (3, 2)

# torch.compile breaks under any other Triton than the one that its torch was released with.
_TRITON_FOR_TORCH = {
    (2, 6): "3.2",
    (2, 7): "3.3",
    (2, 8): "3.4",
    (2, 9): "3.5",
    (2, 10): "3.6",
    (2, 11): "3.6",
    (2, 12): "3.7",
    (2, 13): "3.7",
    (2, 14): "3.8",
}
_WINDOWS_HEADERS = "https://github.com/woct0rdho/triton-windows/releases/v3.0.0-windows.post1"
_WINDOWS_RUNTIME = "https://aka.ms/vs/17/release/vc_redist.x64.exe"


def release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def installed_version() -> str | None:
    names = ("triton", "triton-windows", "pytorch-triton")
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)


def install_command() -> list[str]:
    """It leaves every other package as it is."""
    package, wanted = "triton-windows" if _on_windows() else "triton", _wanted()
    return [sys.executable, "-m", "pip", "install", "--no-deps", f"{package}=={wanted}.*" if wanted else package]


def is_safe_to_install() -> bool:
    """Other packs use any Triton that they find, so one that cannot work would break them."""
    fits = sysconfig.get_platform() == "win-amd64" and torch.version.cuda is not None and _wanted() is not None
    return fits and find_spec("triton") is None and not _missing_headers()


def too_old(version: str) -> Reason:
    return Reason(f"Triton {version} is too old", _install_remedy() if _wanted() else "update torch and Triton")


def explain(error: Exception) -> Reason:
    """`error` came from importing Triton or from starting its driver."""
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        return Reason("Triton is not installed", "; then ".join(filter(None, [_install_remedy(), _missing_headers()])))
    return Reason(f"Triton does not start: {first_line(error)}", _remedy(str(error)))


def _remedy(message: str) -> str:
    if "DLL load failed" in message and "libtriton" in message:
        copy = f"copy msvcp140.dll, vcruntime140.dll and vcruntime140_1.dll from System32 into {sys.base_prefix}"
        return f"install {_WINDOWS_RUNTIME}, then {copy}"
    if headers := _missing_headers():
        return headers
    if "DLL load failed" in message:
        return f"delete Triton's cache, {Path.home() / '.triton' / 'cache'}"
    if "C compiler" in message and not _on_windows():
        return "install gcc"
    version, wanted = installed_version(), _wanted()
    return "" if version and (not wanted or release(version) == release(wanted)) else _install_remedy()


def _install_remedy() -> str:
    *command, requirement = install_command()
    return f'run: {(subprocess.list2cmdline if _on_windows() else shlex.join)(command)} "{requirement}"'


def _missing_headers() -> str:
    """Triton builds a C extension, and portable ComfyUI's Python comes without the files for that."""
    include = Path(sysconfig.get_path("include", "nt" if _on_windows() else "posix_prefix"))
    version = sysconfig.get_python_version()
    if not _on_windows():
        return "" if (include / "Python.h").exists() else f"install Python's headers, as in python{version}-dev"
    folders = (Path(sys.exec_prefix), Path(sys.base_exec_prefix), Path(sys.executable).parent)
    library = f"libs/python{version.replace('.', '')}.lib"
    if (include / "Python.h").exists() and any((folder / library).exists() for folder in folders):
        return ""
    return f"put Python {version}'s folders include and libs from {_WINDOWS_HEADERS} into {include.parent}"


def _wanted() -> str | None:
    return _TRITON_FOR_TORCH.get(release(torch.__version__))


def _on_windows() -> bool:
    return sysconfig.get_platform().startswith("win")
