"""A real ComfyUI server with the pack in `custom_nodes`, and its page in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest

from support.page import READY, SWITCH, TIMEOUT, VUE, User
from support.server import FOLDER, serving

SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
}
# The page fetches news and model sizes from the web. Block every host but the test server.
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
    packs = {"stand_ins.py": Path(__file__).with_name("stand_in_pack.py")}
    with serving(tmp_path_factory.mktemp("server"), packs, SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def page(chromium, server):
    page = chromium.new_page(viewport={"width": 1760, "height": 860}, base_url=server.url, locale="en-US")
    page.set_default_timeout(TIMEOUT * 1000)
    page.goto("/")
    page.wait_for_function(READY)
    return page


@pytest.fixture(scope="module")
def visitor(page):
    return User(page)


@pytest.fixture
def user(visitor):
    """Resets the page to the canvas renderer with the switch off, and fails the test if one of our scripts raises."""
    visitor.errors.clear()
    visitor.close_tabs()
    visitor.setting(VUE, False)
    visitor.setting(SWITCH, False)
    visitor.switch_elsewhere(False)
    yield visitor
    visitor.page.unroute_all(behavior="ignoreErrors")
    assert [error for error in visitor.errors if FOLDER in error] == []


@pytest.fixture(params=["canvas", "vue"])
def renderer(request, user):
    user.setting(VUE, request.param == "vue")
    return request.param
