"""Tests the run-time chart, on a server with two users and no cache, where the cuda engine runs on the CPU."""

import re
from pathlib import Path

import pytest
import requests

from support.page import READY, TIMEOUT, User, plain, small
from support.server import FOLDER, serving

pytestmark = pytest.mark.browser

HERE = Path(__file__).parent
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Workflow.ShowMissingModelsWarning": False}


@pytest.fixture(scope="module")
def server(chromium, tmp_path_factory):
    pytest.importorskip("comfyui_frontend_package")
    packs = {"stand_ins.py": HERE / "stand_in_pack.py", "cuda_engine.py": HERE / "cuda_engine_pack.py"}
    with serving(tmp_path_factory.mktemp("server"), packs, {}, flags=["--multi-user", "--cache-none"]) as server:
        yield server


@pytest.fixture(scope="module")
def users(chromium, server):
    def log_in(name):
        session = requests.Session()
        session.trust_env = False
        header = {"comfy-user": session.post(f"{server.url}/users", json={"username": name}).json()}
        session.post(f"{server.url}/settings", json=SETTINGS, headers=header)
        page = chromium.new_page(viewport={"width": 1400, "height": 1100}, base_url=server.url, locale="en-US")
        page.set_default_timeout(TIMEOUT * 1000)
        page.add_init_script(f"localStorage['Comfy.userId'] = {header['comfy-user']!r}")
        page.goto("/")
        page.wait_for_function(READY)
        return User(page)

    both = [log_in(name) for name in ("ada", "bo")]
    yield both
    assert [error for user in both for error in user.errors if FOLDER in error] == []


def rows(chart):
    return [row.locator("th, td").all_inner_texts()[1:] for row in chart.locator("tr").all()]


def seconds(text):
    number, unit = text.split()
    return float(number) / (1000 if unit == "ms" else 1)


def test_chart_matches_the_stage_times_in_the_history_and_marks_accelerated_stages(users):
    user = users[0]
    user.open(small())  # No other test here has SAG, so this one has something to build.
    user.edit("find('KSampler').title = '<b>Base</b>'; bypass(/VaeSpeedup|ControlNetApply/)")
    stages = user.run()["onediff"]["stages"]
    chart = user.panel().locator(".onediff-last-run .onediff-chart")
    chart.wait_for()
    labels = [label.partition("\n")[0] for label, _ in rows(chart)]
    assert labels[:4] == ["Loading", "Text encoding", "<b>Base</b>", "Decoding"] and labels[-1] == "The rest"
    wanted = [stage["seconds"] for stage in stages]
    assert [seconds(time) for _, time in rows(chart)] == pytest.approx(wanted, abs=0.051)
    assert re.search(r"\nsped up, [\d.]+ m?s building$", rows(chart)[2][0])
    user.panel().get_by_text(re.compile("^Sped up: UNet in <b>Base</b>, ")).wait_for()

    widths = [segment.bounding_box()["width"] for segment in chart.locator(".onediff-segment").all()]
    assert [width / sum(widths) for width in widths] == pytest.approx([s / sum(wanted) for s in wanted], abs=0.01)
    fills = chart.locator(".onediff-fill").evaluate_all("all => all.map(each => getComputedStyle(each).background)")
    assert fills[0] == fills[1] == fills[3] != fills[2]
    assert chart.locator(".onediff-full .onediff-building").count() == 1

    user.panel().evaluate("panel => panel.style.width = '200px'")
    assert user.panel().evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    user.panel().evaluate("panel => panel.style.width = ''")


def test_slow_unaccelerated_node_is_named_with_its_pack(users):
    user = users[0]
    user.open(plain())
    before = sum(stage["seconds"] for stage in user.run()["onediff"]["stages"])
    user.edit(f"insert('Interpolate', find('SaveImage'), 'images'); set('Interpolate', 'seconds', {1 + before})")
    user.run()
    section = user.panel().locator("section", has_text="Not sped up: Interpolate, ")
    assert "this node from stand_ins" in section.inner_text()
    assert "Interpolate" in [label for label, _ in rows(user.panel().locator(".onediff-last-run .onediff-chart"))]


def test_measurement_shows_both_bars_and_excludes_loading_without_a_cache(users):
    user = users[0]
    user.open(plain())
    user.panel().get_by_role("button", name="Measure against stock").click()
    measured = user.panel().locator(".onediff-measured")
    times = measured.get_by_text(re.compile("^A run took")).inner_text()
    assert [name.partition(":")[0] for name in measured.locator(".onediff-bar-name").all_inner_texts()] == [
        "OneDiff",
        "Stock",
    ]
    _, loading, _, *timed = rows(measured)
    assert (
        loading[0] == "Loading" and "--cache-none" in measured.inner_text() and "warm run" not in measured.inner_text()
    )
    sums = [sum(seconds(row[side]) for row in timed if row[side]) for side in (1, 2)]
    assert [float(number) for number in re.findall(r"\d+\.\d+", times)] == pytest.approx(sums, abs=0.16)


def test_two_users_of_one_file_each_see_their_own_run(users):
    document = plain() | {"id": "7b1c1a52-8a55-4a0e-9d43-1f6f5d1c2b70"}
    for user in users:
        user.do("await app.loadGraphData(value, true, true, 'shared')", document)
    for user, title in zip(users, ("First", "Second"), strict=True):
        user.panel().get_by_text("There is no run of this workflow").wait_for()
        user.edit(f"find('KSampler').title = {title!r}")
        user.run()
        user.panel().get_by_text(f"UNet in {title}").first.wait_for()
    with users[0].page.expect_response("**/onediff_comfy/status*") as response:
        users[0].do("app.api.dispatchCustomEvent('onediff_comfy.changed', {})")
    assert "UNet in First" in response.value.text() and "Second" not in response.value.text()
