"""The pack as a user meets it in ComfyUI's own page."""

import importlib.util
import json
import re

import pytest

from onediff_comfy.runner.locate import PACK
from onediff_comfy.runner.workflow import read_workflow, to_prompt

pytestmark = pytest.mark.browser

WORKFLOWS = sorted((PACK / "workflows").glob("*.json"))
MAIN = PACK / "workflows/sdxl_sag_controlnet.json"
FIND = "const find = type => app.graph.findNodesByType(type)[0];"

# What people do to a workflow, as calls into the page.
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


def load(page, document):
    page.evaluate("document => app.loadGraphData(document, true, true, 'test')", document)


def edit(page, script):
    page.evaluate(f"() => {{ {FIND} {script} }}")


def exported(page):
    """The workflow as the page would save it, and the prompt that it would queue."""
    result = json.loads(page.evaluate("async () => JSON.stringify(await app.graphToPrompt())"))
    return result["workflow"], result["output"]


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_shipped_workflow_opens_and_converts_as_in_the_runner(page, object_info, path):
    document = read_workflow(path)
    load(page, document)
    missing = page.evaluate(
        "app.graph.nodes.map(node => node.type).filter(type => !LiteGraph.registered_node_types[type])"
    )
    assert missing == []
    assert to_prompt(document, object_info) == exported(page)[1]


@pytest.mark.parametrize("name", EDITS)
def test_edited_workflow_converts_as_in_the_runner(page, object_info, name):
    load(page, read_workflow(MAIN))
    before = exported(page)[1]
    edit(page, EDITS[name])
    saved, prompt = exported(page)
    assert prompt != before
    assert to_prompt(saved, object_info) == prompt


def test_run_shows_the_picture_and_a_status_line_on_each_of_our_nodes(page, server, object_info):
    load(page, read_workflow(MAIN))
    edit(page, "find('EmptyLatentImage').widgets.slice(0, 2).forEach(widget => widget.value = 64)")
    edit(page, "find('KSampler').widgets.find(widget => widget.name == 'steps').value = 1")
    edit(
        page,
        "for (const end of ['success', 'error']) app.api.addEventListener('execution_' + end, () => window.end = end)",
    )
    page.get_by_role("button", name="Run", exact=True).first.click()
    assert page.wait_for_function("window.end").json_value() == "success", server.log.read_text()

    width = page.wait_for_function(f"() => {{ {FIND} return find('SaveImage').imgs?.[0]?.naturalWidth }}")
    assert width.json_value() == 64
    assert len(list(server.outputs.glob("sdxl_sag_controlnet*.png"))) == 1
    accelerated = importlib.util.find_spec("oneflow")  # The server runs on the CPU.
    outcome = r"oneflow: (\d+)/\1 blocks in graphs" if accelerated else "stock: .*because"
    for kind, model in {"ModelSpeedup": "UNet", "ControlnetSpeedup": "ControlNet", "VaeSpeedup": "VAE"}.items():
        line = page.evaluate(f"() => {{ {FIND} return find('{kind}').widgets.at(-1).value }}")
        assert re.match(f"{model} on {outcome}", line)
        assert page.get_by_text(line, exact=True).is_visible()
        assert server.log.read_text("utf-8").count(f"onediff-comfy: {model} on") == 1
    assert not accelerated or page.get_by_text("converted: SAG").is_visible()

    saved, prompt = exported(page)  # The page saves the status line among the widget values.
    assert to_prompt(saved, object_info) == prompt


def test_the_page_finds_every_help_page(page, server, object_info):
    ours = [name for name, info in object_info.items() if info["python_module"].endswith(server.folder)]
    assert "ModelSpeedup" in ours
    for name in ours:
        urls = (f"/extensions/{server.folder}/docs/{name}{ending}" for ending in ("/en.md", ".md"))
        assert any(page.request.get(url).text().startswith("# ") for url in urls), name


def test_template_browser_offers_our_workflows(page, server):
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text(server.folder).first.click()
    for path in WORKFLOWS:
        dialog.get_by_text(path.stem, exact=True).first.wait_for()
    dialog.get_by_text(MAIN.stem, exact=True).first.click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=MAIN.stem)
    assert "SelfAttentionGuidance" in page.evaluate("app.graph.nodes.map(node => node.type)")
