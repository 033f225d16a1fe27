"""Tests the pack's nodes and statuses in ComfyUI's own page."""

import io
import itertools
import json
import re
import uuid

import pytest
from PIL import Image

from onediff_comfy.runner.locate import PACK
from onediff_comfy.runner.workflow import read_workflow, to_prompt
from support.page import MAIN, plain, small

pytestmark = pytest.mark.browser

WORKFLOWS = sorted((PACK / "workflows").glob("*.json"))
SPEEDUPS = {"ModelSpeedup": "UNet", "ControlnetSpeedup": "ControlNet", "VaeSpeedup": "VAE"}
NO_RUN = "^The status of a run appears here"
# The server runs on the CPU, where only OneFlow makes graphs.
needs_graphs = pytest.mark.oneflow

# Typical edits to a workflow, as JavaScript for the page.
EDITS = {
    "bypass": "for (const node of app.graph.nodes) if (/Speedup|ControlNetApply/.test(node.type)) node.mode = 4",
    "mute": "find('Canny').mode = 2",
    "reroute": """
        const reroute = app.graph.add(LiteGraph.createNode('Reroute'));
        find('ModelSpeedup').connect(0, reroute, 0);
        reroute.connect(0, find('KSampler'), 'model')""",
    "primitive": """
        const primitive = app.graph.add(LiteGraph.createNode('PrimitiveNode'));
        primitive.connect(0, find('KSampler'), 'steps');
        primitive.widgets[0].value = 7""",
    "text": r"""
        find('CLIPTextEncode').widgets[0].value = '猫 {only} \\{x\\} /* out */ café // out\nend';
        find('SaveImage').widgets[0].value = '%KSampler.seed%_%Prompt.text%_%width%'""",
    "nested subgraphs": """
        const inner = app.graph.convertToSubgraph(new Set(['ModelSpeedup', 'SelfAttentionGuidance'].map(find))).node;
        app.graph.convertToSubgraph(new Set([inner, find('KSampler'), find('ControlnetSpeedup')]))""",
}


@pytest.fixture(scope="module")
def object_info(page):
    return page.request.get("/object_info").json()


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_shipped_workflow_opens_and_converts_as_in_the_runner(user, object_info, path):
    document = read_workflow(path)
    user.open(document)
    missing = user.page.evaluate(
        "app.graph.nodes.map(node => node.type).filter(type => !LiteGraph.registered_node_types[type])"
    )
    assert missing == []
    assert to_prompt(document, object_info) == user.exported()[1]


@pytest.mark.parametrize("name", EDITS)
def test_edited_workflow_converts_as_in_the_runner(user, object_info, name):
    user.open(read_workflow(MAIN))
    before = user.exported()[1]
    user.do(EDITS[name])
    saved, prompt = user.exported()
    assert prompt != before
    assert to_prompt(saved, object_info) == prompt


@needs_graphs
def test_a_status_fits_its_node_and_survives_undo_a_tab_switch_and_a_reload(user, renderer, server, object_info):
    document = small() | {"id": "5f0c1a52-8a55-4a0e-9d43-1f6f5d1c2b70"}
    first = user.open(document)
    user.page.get_by_role("button", name="Run", exact=True).first.click()
    shown = {kind: user.status(kind, f"^Not sped up: {model} in .*OneFlow") for kind, model in SPEEDUPS.items()}
    assert re.search(r"UNet in KSampler, which took [\d.]+ m?s \([\d.]+ m?s a step", shown["ModelSpeedup"])
    assert all("OneFlow on a CPU is slower than stock" in text for text in shown.values())
    picture = "find('SaveImage').imgs?.[0] ?? document.querySelector(`[data-node-id='16'] img`)"
    assert user.wait(f"({picture})?.naturalWidth") == 64
    assert_no_overlap(user)

    saved, prompt = user.exported()
    assert to_prompt(saved, object_info) == prompt and "which took" not in json.dumps([saved, prompt])

    user.edit("find('ModelSpeedup').mode = 4")
    user.status("ModelSpeedup", "^Switched off")
    user.do("await app.extensionManager.command.execute('Comfy.Undo')")
    assert user.status("ModelSpeedup", "UNet") == shown["ModelSpeedup"]

    user.open(document)  # The copy has the same id, and nodes with the same ids.
    user.status("ModelSpeedup", NO_RUN)
    user.switch_to(first)
    assert user.status("ModelSpeedup", "UNet") == shown["ModelSpeedup"]

    user.wait(f"JSON.stringify([localStorage, sessionStorage]).includes({first!r})")
    user.reload()
    assert user.status("ModelSpeedup", "UNet") == shown["ModelSpeedup"]
    user.page.get_by_text(re.compile("^Not sped up: UNet in KSampler, ")).click()
    user.page.locator(".onediff-panel section", has_text="UNet in KSampler").get_by_text("Details").click()
    user.page.locator(".onediff-panel").get_by_text("Patches inside the graphs: SAG").wait_for()


@needs_graphs
def test_run_that_ends_in_a_background_tab_shows_in_that_tab_even_in_a_subgraph(user):
    user.open(other := small())
    first = user.open(small())
    user.edit("app.graph.convertToSubgraph(new Set(['ModelSpeedup', 'SelfAttentionGuidance'].map(find)))")
    with user.page.expect_response("**/onediff_comfy/claim"):
        user.do("await app.queuePrompt(0)")
    user.open(other)
    user.wait_for_the_queue()
    user.panel().get_by_text("There is no run of this workflow").wait_for()
    user.do("app.extensionManager.sidebarTab.activeSidebarTabId = null")
    user.status("VaeSpeedup", NO_RUN)
    user.switch_to(first)
    user.status("VaeSpeedup", "VAE in VAE Decode")
    with user.page.expect_response("**/onediff_comfy/status*renamed*"):
        user.do("await workflows.renameWorkflow(workflows.activeWorkflow, `workflows/${value} renamed.json`)", first)
    user.do("app.canvas.setGraph(app.graph.nodes.find(node => node.subgraph).subgraph)")
    user.status("ModelSpeedup", "UNet in KSampler, .*OneFlow")


@needs_graphs
def test_status_reflects_each_run(user):
    user.open(small())
    user.edit("""
        const meddler = add('Meddler'), second = add('KSampler');
        for (const input of ['model', 'positive', 'negative']) feed(source(find('KSampler'), input), second, input);
        find('KSampler').connect(0, second, 'latent_image');
        second.connect(0, find('VAEDecode'), 'samples');
        Object.assign(second, {title: '<b>Refine</b>', pos: [1500, 620]});
        second.widgets.find(w => w.name == 'steps').value = 1;
        find('ModelSpeedup').connect(0, meddler, 0);
        meddler.connect(0, find('SelfAttentionGuidance'), 0);
        meddler.mode = find('SelfAttentionGuidance').mode = 4;
        find('ModelSpeedup').pos = [800, -90];
        set('ControlNetApplyAdvanced', 'strength', 0)""")
    user.run()
    user.status("ModelSpeedup", "UNet in KSampler, .*OneFlow.*UNet in <b>Refine</b>, .*OneFlow")
    user.status("ControlnetSpeedup", "^ControlNet: not used in the last run. Its strength may be 0")
    user.run()
    user.status("ModelSpeedup", r"UNet in KSampler \(cached from an earlier run\).*OneFlow")

    for how, pattern in {
        "reload": "^Model: not used in the last run. No sampler called it[^:]*$",
        "cancel": r"^The last run was cancelled\.$",
        "replace": "^Not sped up: UNet in KSampler, [^:]*Code from stand_in.*py runs part of this model(?!.*OneFlow)",
        "fail": "^The run failed in KSampler: <img src=x .* the pack stand_ins.py. An update of that pack may help.$",
    }.items():
        user.edit(f"find('Meddler').mode = 0; set('Meddler', 'how', {how!r})")
        user.run()
        user.status("ModelSpeedup", pattern)


def open_without_a_preview(user):
    """Opens a workflow with no image preview, because the page resizes a node that shows one."""
    user.open(plain())
    user.edit("find('KSampler').connect(0, add('SaveAndHandOn'), 0); find('SaveImage').mode = 2")


@needs_graphs
def test_long_status_scrolls_and_does_not_modify_a_saved_workflow(user, renderer):
    open_without_a_preview(user)
    user.edit("""
        find('KSampler').title = 'A sampler with a long name. '.repeat(12);
        find('KSampler').setSize([2600, 262])""")
    user.open(user.exported()[0])  # Undo loads a workflow afresh, which tidies sizes and the order of the nodes.
    user.status("ModelSpeedup", NO_RUN)
    user.click_the_canvas()
    user.do("await workflows.saveWorkflow(workflows.activeWorkflow)")
    user.edit("set('KSampler', 'cfg', 3)")
    user.do("await app.extensionManager.command.execute('Comfy.Undo')")
    user.status("ModelSpeedup", NO_RUN)
    before = dict(user.boxes())["ModelSpeedup"]

    user.run()
    user.status("ModelSpeedup", "UNet in A sampler")
    user.click_the_canvas()
    assert dict(user.boxes())["ModelSpeedup"] == before
    assert not user.do("return workflows.activeWorkflow.isModified")
    user.do("await app.extensionManager.command.execute('Comfy.Redo')")
    assert user.exported()[1]["14"]["inputs"]["cfg"] == 3

    user.status("ModelSpeedup", "UNet in A sampler")
    status = user.page.locator(".onediff-status", has_text="UNet in A sampler")
    status.focus()
    status.hover()
    user.page.mouse.wheel(0, 1000)
    user.until(lambda: status.evaluate("box => box.scrollTop"))


def test_nodes_that_become_a_subgraph_stay_cached(user):
    user.open(plain())
    user.run()
    user.edit("app.graph.convertToSubgraph(new Set(['KSampler', 'EmptyLatentImage'].map(find)))")
    user.run()
    for kind in ("ModelSpeedup", "VaeSpeedup"):
        assert "not used" not in user.status(kind, r"\(cached from an earlier run\)")


@needs_graphs
def test_a_subgraph_shows_the_status_of_our_nodes_on_a_badge(user, renderer):
    open_without_a_preview(user)
    user.edit("app.graph.remove(find('LoadImage'))")  # It shows a picture too, and only a bypassed node reads it.
    user.edit("app.graph.convertToSubgraph(new Set(['ModelSpeedup', 'SelfAttentionGuidance'].map(find)))")
    user.badge("^$")
    user.click_the_canvas()
    before = user.exported()[0]["nodes"]
    user.run()
    user.badge("^OneDiff: Not sped up: UNet in KSampler, ")
    user.click_the_canvas()
    assert user.exported()[0]["nodes"] == before
    user.edit("app.graph.nodes.find(node => node.subgraph).mode = 4")
    user.badge("^$")


def test_second_model_of_a_merge_is_not_reported_as_unused(user):
    user.open(plain())
    user.edit("""
        const merge = insert('ModelMergeSimple', find('KSampler'), 'model'), second = add('ModelSpeedup');
        add('CheckpointLoaderSimple').connect(0, second, 0);
        second.connect(0, merge, 1)""")
    user.run()
    user.status("ModelSpeedup", "UNet in KSampler")
    statuses = user.page.locator(".onediff-status")
    statuses.locator(".onediff-quiet", has_text="merged").wait_for()
    assert not statuses.get_by_text("Model: not used").count()


def test_our_loader_says_that_a_later_speedup_took_over(user):
    user.open(plain())
    user.edit("""
        const loader = add('OneDiffCheckpointLoaderSimple');
        loader.connect(0, find('ModelSpeedup'), 0);
        loader.pos = [800, -190]""")
    user.run()
    user.status("ModelSpeedup", "UNet in KSampler")
    user.panel().get_by_text("Model: Model Speedup #6 took over").wait_for()
    assert "merged" not in user.panel().inner_text()


def test_a_workflow_in_api_format_keeps_its_status_through_undo_and_a_change_of_tabs(user):
    user.open(plain())
    prompt, name = user.exported()[1], uuid.uuid4().hex[:8]
    user.do("await app.loadApiJson(value.prompt, value.name)", {"prompt": prompt, "name": name})
    user.wait(f"workflows.activeWorkflow.filename == {name!r}")
    user.run()
    shown = user.panel().get_by_text(re.compile("sped up: UNet in KSampler"))
    shown.wait_for()
    user.edit("set('KSampler', 'cfg', 3)")
    user.do("await app.extensionManager.command.execute('Comfy.Undo')")
    user.open(plain())
    user.panel().get_by_text("There is no run of this workflow").wait_for()
    user.switch_to(name)
    shown.wait_for()


def test_a_new_node_has_room_for_a_verdict_and_its_reason(user, renderer):
    user.open(plain())
    user.edit("""
        const old = find('ModelSpeedup'), made = insert('ModelSpeedup', find('KSampler'), 'model');
        feed(source(old, 'model'), made, 0);
        app.graph.remove(old);
        made.pos = [1300, 640]""")
    user.run()
    user.status("ModelSpeedup", "UNet in KSampler")
    status = user.page.locator(".onediff-status", has_text="UNet in KSampler")
    fits = "box => box.scrollHeight <= box.clientHeight"
    assert status.evaluate(fits)
    status.evaluate("box => box.lastChild.innerText = 'A reason\\nof three\\nlines'")
    assert status.evaluate(fits)


def test_unavailable_engine_names_the_remedy(user):
    user.open(plain())
    user.edit("set('ModelSpeedup', 'engine', 'cuda')")
    user.run()
    user.status("ModelSpeedup", "[Ss]et engine to auto")
    assert "report" not in user.status("VaeSpeedup", "^The run failed")


def test_the_properties_panel_has_no_input_for_the_status(user):
    toggle = user.page.get_by_role("button", name="Toggle properties panel").first
    if not toggle.count():
        pytest.skip("this front end has no properties panel")
    user.open(plain())
    user.do("app.canvas.selectItems([find('ModelSpeedup')])")
    panel = user.page.get_by_test_id("properties-panel")
    if not panel.is_visible():
        toggle.click()
    panel.get_by_text("engine", exact=True).wait_for()
    text = panel.inner_text()
    toggle.click()
    assert "onediff_status" not in text


def test_show_image_difference_drops_its_old_picture_when_it_fails(user):
    user.open({"nodes": [], "links": [], "version": 0.4, "last_node_id": 0, "last_link_id": 0})
    user.edit("""
        const difference = Object.assign(add('ShowImageDiff'), {pos: [400, 100]});
        for (const slot of [0, 1]) add('EmptyImage').connect(0, difference, slot);
        app.canvas.centerOnNode(difference)""")
    seen = "none"
    for change, line, colour in [
        ("set('EmptyImage', 'color', 0)", "^SSIM 1.0000", (0, 0, 0)),
        ("set('EmptyImage', 'color', 0xFFFFFF)", "^Failed: The pictures differ", (255, 255, 255)),
        ("set('EmptyImage', 'width', 64)", "^Failed: The pictures must match", (255, 0, 0)),
    ]:
        user.edit(change)
        user.run()
        user.status("ShowImageDiff", line)
        url = user.wait(f"find('ShowImageDiff').imgs?.map(image => image.src).find(url => !url.includes({seen!r}))")
        seen = re.search("filename=[^&]+", url)[0]
        assert Image.open(io.BytesIO(user.page.request.get(url).body())).getpixel((0, 0)) == colour


def test_the_search_finds_the_three_main_nodes(user):
    user.open(read_workflow(PACK / "workflows/sdxl.json"))
    user.do("await app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    box, results = (
        user.page.get_by_placeholder(re.compile("^(Search Nodes|Add a node)")),
        user.page.get_by_role("option"),
    )
    for word in ("onediff", "faster", "accelerate"):
        box.fill("KSampler")
        results.get_by_text("Model Speedup").first.wait_for(state="detached")
        box.fill(word)
        for title in ("ControlNet Speedup", "VAE Speedup", "Model Speedup"):
            result = results.get_by_text(re.compile(f"(^|: ){title}$"))
            result.wait_for()
    result.click()
    assert user.wait("find('ModelSpeedup')?.title") == "Model Speedup"
    user.page.mouse.click(1400, 740)  # A newer page holds the node until it is put down.


def test_inplace_widget_is_hidden_and_a_version_1_file_keeps_its_values(user, renderer):
    saved = read_workflow(PACK / "tests/interface/version_1/sdxl_sag_controlnet.ui.json")
    next(node for node in saved["nodes"] if node["type"] == "ModelSpeedup")["widgets_values"] = [
        False,
        "cuda",
        "a status",
    ]
    user.open(saved)
    user.status("ModelSpeedup", NO_RUN)
    visible = (
        "const node = find('ModelSpeedup'); return node.widgets.filter(w => node.isWidgetVisible(w)).map(w => w.name)"
    )
    assert user.do(visible) == ["engine", "onediff_status"]
    if renderer == "vue":
        drawn = user.page.locator('.lg-node[data-node-id="6"]')
        drawn.get_by_text("engine", exact=True).wait_for()
        assert "inplace" not in drawn.inner_text()
    workflow, prompt = user.exported()
    assert prompt["6"]["inputs"] == {"inplace": False, "engine": "cuda", "model": ["1", 0]}
    assert next(node for node in workflow["nodes"] if node["id"] == 6)["widgets_values"] == [False, "cuda"]


def test_the_page_finds_every_help_page(page, server, object_info):
    ours = [name for name, info in object_info.items() if info["python_module"].endswith(server.folder)]
    assert "ModelSpeedup" in ours
    for name in ours:
        urls = (f"/extensions/{server.folder}/docs/{name}{ending}" for ending in ("/en.md", ".md"))
        assert any(page.request.get(url).text().startswith("# ") for url in urls), name


def assert_no_overlap(user):
    for (first, a), (second, b) in itertools.combinations(user.boxes(), 2):
        apart = a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
        assert apart, (first, second)


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_a_template_has_a_thumbnail_and_opens_readable_with_no_overlap(user, renderer, server, path):
    user.do("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    dialog = user.page.get_by_role("dialog")
    dialog.get_by_text(server.folder).first.click()
    user.wait(f"document.querySelector('img[src^=blob][alt={path.stem}]')?.naturalWidth == 512")
    dialog.get_by_text(path.stem, exact=True).first.click()
    is_open = f"return workflows.activeWorkflow.filename == {path.stem!r}"
    just_open = dialog.get_by_role("button", name="Just open")  # Front end 1.62 first offers to fetch missing models.
    user.until(lambda: user.do(is_open) or just_open.is_visible())
    if not user.do(is_open):
        just_open.click()
        user.until(lambda: user.do(is_open))
    user.status("ModelSpeedup" if "ModelSpeedup" in path.read_text() else "OneDiffCheckpointLoaderSimple", NO_RUN)
    assert_no_overlap(user)
    assert user.do("return app.canvas.ds.scale >= 0.58 && !app.canvas.low_quality")
    window = user.page.viewport_size
    for kind, box in user.boxes():
        assert 0 <= box["left"] < box["right"] <= window["width"], kind
        assert 0 <= box["top"] < box["bottom"] <= window["height"], kind
