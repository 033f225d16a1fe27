"""A real ComfyUI server with the pack in `custom_nodes`."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

from onediff_comfy.runner.locate import PACK, find_comfyui

FOLDER = "2nd-OneDiff_copy"  # Not a Python name. ComfyUI serves no files from a folder whose name needs URL quoting.


@contextmanager
def serving(base, packs, settings, environment=None, flags=()):
    """Runs a server for the `with` block. `packs` maps names in `custom_nodes` to further node files."""
    for name in ("custom_nodes", "input", "output", "user/default"):
        (base / name).mkdir(parents=True)
    for name, path in {FOLDER: PACK, **packs}.items():
        (base / "custom_nodes" / name).symlink_to(path.resolve())
    (base / "user/default/comfy.settings.json").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, find_comfyui() / "main.py", "--cpu", "--disable-api-nodes", "--listen", "127.0.0.1"]
    command += ["--port", str(port), "--base-directory", str(base), "--database-url", "sqlite:///:memory:", *flags]
    log = base / "log.txt"
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (environment or {}))
    try:
        deadline = time.monotonic() + 600
        while b"To see the GUI" not in log.read_bytes():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.2)
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", log=log, outputs=base / "output", folder=FOLDER)
    finally:
        process.kill()
        process.wait()
