"""A real ComfyUI server with the pack in `custom_nodes`, and its page in headless Chromium."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from onediff_comfy.runner.locate import PACK, find_comfyui
from support.page import READY, SWITCH, VUE, User

FOLDER = "2nd-OneDiff_copy"  # Not a Python name. ComfyUI serves no files from a folder whose name needs URL quoting.
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
}
# The page asks the web for news and for the sizes of models. Nothing but our server may be reached.
CHROMIUM_FLAGS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def chromium(request):
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs Chromium on PATH or in CHROMIUM")
    # Playwright holds an event loop, so it has to end before the headless runner's tests go on.
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    pytest.importorskip("comfyui_frontend_package")
    base = tmp_path_factory.mktemp("server")
    for name in ("custom_nodes", "input", "output", "user/default"):
        (base / name).mkdir(parents=True)
    (base / "custom_nodes" / FOLDER).symlink_to(PACK.resolve())
    (base / "custom_nodes/stand_ins.py").symlink_to(Path(__file__).with_name("stand_in_pack.py").resolve())
    (base / "user/default/comfy.settings.json").write_text(json.dumps(SETTINGS))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--cpu", "--disable-api-nodes", "--listen", "127.0.0.1", "--port", str(port)]
    flags += ["--base-directory", str(base), "--database-url", "sqlite:///:memory:"]
    log = base / "log.txt"
    with log.open("wb") as output:
        process = subprocess.Popen([sys.executable, find_comfyui() / "main.py", *flags], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 600
        while b"To see the GUI" not in log.read_bytes():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.2)
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", log=log, outputs=base / "output", folder=FOLDER)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def page(chromium, server):
    page = chromium.new_page(viewport={"width": 1760, "height": 860}, base_url=server.url, locale="en-US")
    page.set_default_timeout(300_000)
    page.goto("/")
    page.wait_for_function(READY)
    return page


@pytest.fixture(scope="module")
def visitor(page):
    return User(page)


@pytest.fixture
def user(visitor):
    """Each test starts on the canvas renderer with the switch off, and no script of ours may raise during it."""
    visitor.errors.clear()
    visitor.clear_away()
    visitor.setting(VUE, False)
    visitor.setting(SWITCH, False)
    yield visitor
    assert [error for error in visitor.errors if FOLDER in error] == []


@pytest.fixture(params=["canvas", "vue"])
def renderer(request, user):
    user.setting(VUE, request.param == "vue")
    return request.param
