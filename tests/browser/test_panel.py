"""Tests the sidebar tab: the switch, and the measurement against stock."""

import json
import re

import pytest
from PIL import Image

from support.page import SWITCH, plain, small

pytestmark = pytest.mark.browser

ADDED = "OneDiffSwitch"
# The server runs on the CPU, where only OneFlow makes graphs.
needs_graphs = pytest.mark.oneflow


def switch(user):
    return user.panel().get_by_label("Speed up every workflow")


def in_settings(user):
    user.do("app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    dialog = user.page.get_by_role("dialog")
    dialog.get_by_text("OneDiff", exact=True).first.click()
    return dialog.get_by_role("checkbox", name="Speed up every workflow")


def measure(user):
    user.panel().get_by_role("button", name="Measure against stock").click()


def without_our_nodes(user):
    user.edit("""
        for (const node of app.graph.nodes.filter(node => /Speedup/.test(node.type))) {
            node.connectInputToOutput();
            app.graph.remove(node);
        }""")


@needs_graphs
def test_the_switch_speeds_up_a_stock_workflow_and_leaves_no_trace_in_it(user, server):
    def ran(history):
        assert history["status"]["status_str"] == "success"
        (saved,) = history["outputs"]["16"]["images"]
        return {node["class_type"] for node in history["prompt"][2].values()}, Image.open(
            server.outputs / saved["filename"]
        )

    name = user.open(small())
    without_our_nodes(user)
    user.edit("""
        const second = add('CheckpointLoaderSimple');
        second.widgets[0].value = 'second.safetensors';
        second.connect(2, find('VAEDecode'), 'vae')""")
    types, stock = ran(user.run())
    assert ADDED not in types
    user.panel().get_by_text("Nothing was sped up: the switch was off").wait_for()

    with user.page.expect_response(f"**/settings/{SWITCH}"):
        switch(user).check()
    user.do("""
        sessionStorage.removeItem('onediff_comfy.warnings');  // Another test may have been shown the same warning.
        const toast = app.extensionManager.toast, show = toast.add;
        toast.add = (message) => show({ ...message, life: undefined })  // The run may outlast it.
    """)
    types, ours = ran(user.run())
    user.page.get_by_role("alert").get_by_text("OneFlow on a CPU is slower than stock").wait_for()
    assert ADDED in types
    for model in ("UNet", "ControlNet", "VAE"):
        user.panel().get_by_text(re.compile(f"^Not sped up: {model} in ")).wait_for()
    files = ["diffusers_xl_canny_full.safetensors", "sd_xl_base_1.0.safetensors", "second.safetensors"]
    assert sorted(user.panel().locator("h4").all_inner_texts()) == files
    assert max(abs(a - b) for a, b in zip(ours.tobytes(), stock.tobytes(), strict=True)) <= 1
    saved = ours.info["workflow"] + ours.info["prompt"] + json.dumps(user.exported())
    assert not re.search(f"Speedup|{ADDED}", saved)
    assert "KSampler" in ours.info["prompt"]

    user.wait(f"JSON.stringify([localStorage, sessionStorage]).includes({name!r})")
    user.reload()
    user.panel().get_by_text(re.compile("^Not sped up: VAE in ")).wait_for()
    assert not user.page.get_by_text("The OneDiff tab of the sidebar has the details").count()


@needs_graphs
def test_switch_accelerates_only_models_without_a_wired_or_bypassed_speedup_node(user):
    def replayed():
        return {report["model"] for report in user.run()["onediff"]["reports"] if report["replays"]}

    user.switch_elsewhere(True)
    user.open(plain())
    user.edit("find('CheckpointLoaderSimple').connect(0, find('KSampler'), 'model')")
    assert replayed() == {"UNet", "VAE"}
    user.edit("bypass(/ModelSpeedup/)")
    assert replayed() == {"VAE"}
    user.panel().get_by_text("to your node Model Speedup #6, which is bypassed").wait_for()


def test_two_files_with_the_same_name_get_separate_headings(user):
    user.switch_elsewhere(True)
    user.open(plain())
    without_our_nodes(user)
    user.edit("""
        set('CheckpointLoaderSimple', 'ckpt_name', 'a/model.safetensors');
        const second = add('CheckpointLoaderSimple');
        second.widgets[0].value = 'b/model.safetensors';
        second.connect(2, find('VAEDecode'), 'vae')""")
    user.run()
    for file, model in ("a/model.safetensors", "UNet"), ("b/model.safetensors", "VAE"):
        user.panel().locator("section", has_text=file).get_by_text(f"sped up: {model} in ").wait_for()


def test_a_run_that_fails_in_its_loader_says_so(user):
    user.switch_elsewhere(True)
    user.open(plain())
    without_our_nodes(user)
    user.edit("set('CheckpointLoaderSimple', 'ckpt_name', 'corrupt.safetensors')")
    user.panel()
    user.run()
    panel = user.page.locator(".onediff-panel")
    panel.get_by_text("The run failed in Load Checkpoint").wait_for()
    assert "Nothing was sped up" not in panel.inner_text()


def test_settings_dialog_shows_a_change_from_another_window(user):
    user.switch_elsewhere(True)
    box = in_settings(user)
    user.until(box.is_checked)
    box.uncheck()
    user.until(lambda: user.page.request.get(f"/settings/{SWITCH}").json() is False)


def test_checkbox_follows_another_window_and_writes_only_on_click(user):
    def stored():
        return user.page.request.get(f"/settings/{SWITCH}").json()

    box, written = switch(user), []
    user.page.route(f"**/settings/{SWITCH}", lambda route: (written.append(route.request.post_data), route.fallback()))
    user.switch_elsewhere(True)
    user.until(box.is_checked)
    box.uncheck()  # This window's settings still say that it is off.
    user.until(lambda: stored() is False)
    box.check()
    user.until(stored)

    user.do("workflows.activeWorkflow = null")
    user.switch_elsewhere(False)
    user.until(lambda: not box.is_checked())
    box.check()
    user.until(stored)
    assert written == ["false", "true", "true"]


def test_forced_switch_is_checked_and_says_why(user):
    def force(route):
        route.fulfill(json=route.fetch().json() | {"switch": {"on": True, "forced": True}})

    reason = user.panel().get_by_text("ONEDIFF_COMFY_SPEED_UP=1")
    assert not reason.is_visible()
    user.page.route("**/onediff_comfy/status*", force)
    user.open(plain())
    reason.wait_for()
    assert switch(user).is_checked() and switch(user).is_disabled()
    box = in_settings(user)
    assert box.is_checked() and box.is_disabled()
    assert user.page.request.get(f"/settings/{SWITCH}").json() is False


@needs_graphs
def test_the_page_measures_a_workflow_against_stock_and_saves_nothing(user, server):
    user.open(plain())
    user.edit("""
        insert('SaveAndHandOn', find('VAEDecode'), 'samples');
        if (find('SaveImage').outputs?.length) find('SaveImage').connect(0, add('PreviewImage'), 0)""")
    user.switch_elsewhere(True)  # It must not reach the stock runs.
    files, before = set(server.outputs.iterdir()), user.page.request.get("/history").json()
    measure(user)
    answer = user.panel().get_by_text(re.compile(r"^A run took")).inner_text()
    runs = [run for key, run in user.page.request.get("/history").json().items() if key not in before]
    kinds = [" ".join(node["class_type"] for node in run["prompt"][2].values()) for run in runs]
    assert [bool(re.search(f"Speedup|{ADDED}", each)) for each in kinds] == [True, True, False, False]
    messages = [dict(run["status"]["messages"]) for run in runs[1::2]]
    assert not any({"14", "15"} & set(said["execution_cached"]["nodes"]) for said in messages)
    seconds = [sum(stage["seconds"] for stage in run["onediff"]["stages"]) for run in runs[1::2]]
    assert [float(number) for number in re.findall(r"\d+\.\d+", answer)] == pytest.approx(seconds, abs=0.006)
    assert set(server.outputs.iterdir()) == files
    assert not any(run["outputs"] for run in runs)  # The page would list each of those runs among the assets.


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("find('SaveImage').mode = 2", "There is nothing to measure"),
        ("set('CheckpointLoaderSimple', 'ckpt_name', 'gone.safetensors')", "Load Checkpoint.*gone.safetensors"),
        ("find('KSampler').disconnectInput('positive')", "KSampler.*positive"),
    ],
    ids=["no output", "missing model", "broken link"],
)
def test_a_workflow_that_cannot_be_measured_says_why(user, edit, message):
    user.open(plain())
    user.edit(edit)
    measure(user)
    toast = user.page.locator("[role=alert], [role=status]", has_text="OneDiff cannot measure this")
    toast.get_by_text(re.compile(message)).first.wait_for()
    assert user.panel().get_by_role("button", name="Measure against stock").is_enabled()


@pytest.mark.parametrize("note", ["bypassed", "the switch is off"])
def test_measurement_warns_if_the_workflow_as_saved_is_not_accelerated(user, note):
    user.open(plain())
    if note == "bypassed":
        user.edit("bypass(/Speedup/)")
    else:
        without_our_nodes(user)
    measure(user)
    assert note in user.panel().locator(".onediff-measured", has_text="A run took").inner_text()


def test_measurement_adds_no_assets(user):
    def listed():
        """Returns the ids of the page's assets, which are the finished jobs that have a preview."""
        return [job["id"] for job in user.page.request.get("/api/jobs").json()["jobs"] if job.get("preview_output")]

    if not user.page.request.get("/api/jobs").ok:
        pytest.skip("this ComfyUI has no list of jobs")
    user.open(plain())
    own, before = user.run()["prompt"][1], listed()
    measure(user)
    user.panel().get_by_text(re.compile("^A run took")).wait_for()
    assert own in before and listed() == before


def test_a_cancel_stops_the_whole_measurement(user, server):
    user.open(plain())
    user.edit("insert('WaitForCancel', find('KSampler'), 'latent_image')")
    before = user.page.request.get("/history").json()
    measure(user)
    user.panel().get_by_text("Runs left: 4").wait_for()
    user.until(lambda: b"Waiting for a cancel" in server.log.read_bytes())
    user.do("await app.extensionManager.command.execute('Comfy.Interrupt')")
    user.panel().get_by_text("The measurement was cancelled").wait_for()
    user.wait_for_the_queue()
    runs = [run for key, run in user.page.request.get("/history").json().items() if key not in before]
    assert {run["status"]["status_str"] for run in runs} == {"error"}


def test_next_run_clears_a_failed_measurement(user):
    user.open(plain())
    user.edit("insert('Meddler', find('KSampler'), 'model'); set('Meddler', 'how', 'fail')")
    measure(user)
    failure = user.panel().locator(".onediff-measured .onediff-error")
    assert "<img src=x onerror=alert(1)> is no tensor" in failure.inner_text()
    user.edit("bypass(/Meddler/)")
    user.run()
    user.panel().get_by_text(re.compile("sped up: UNet in KSampler")).first.wait_for()
    assert not failure.count()
