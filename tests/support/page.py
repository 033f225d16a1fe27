"""Drives ComfyUI's page as a user would, and reads what it shows."""

import json
import time
import uuid

from onediff_comfy.runner.locate import PACK
from onediff_comfy.runner.workflow import read_workflow

MAIN = PACK / "workflows/sdxl_sag_controlnet.json"
TIMEOUT = 300
"""The timeout of every wait, in seconds."""
READY = "window.app?.extensionManager?.workflow?.activeWorkflow"
SWITCH = "OneDiff.SpeedUpEveryWorkflow"
VUE = "Comfy.VueNodes.Enabled"

_HELPERS = """
    const workflows = app.extensionManager.workflow;
    const find = type => app.canvas.graph.findNodesByType(type)[0];
    const set = (type, name, value) => find(type).widgets.find(widget => widget.name == name).value = value;
    const add = type => app.graph.add(LiteGraph.createNode(type, undefined, {pos: [1200, 700]}));
    const source = (node, input) => app.graph.links.get(node.inputs.find(({name}) => name == input).link);
    const feed = (link, node, input) => app.graph.getNodeById(link.origin_id).connect(link.origin_slot, node, input);
    const insert = (type, node, input) => {
        const made = add(type);
        feed(source(node, input), made, 0);
        made.connect(0, node, input);
        return made;
    };
    const bypass = pattern => app.graph.nodes.filter(node => pattern.test(node.type)).forEach(node => node.mode = 4);
"""
# Where each node is on the screen, as the renderer in use draws it.
_BOXES = """
    const {scale, offset} = app.canvas.ds, canvas = app.canvasEl.getBoundingClientRect();
    const box = node => {
        const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`)?.getBoundingClientRect();
        const [x, y, width, height] = node.getBounding();
        const [left, top] = [canvas.left + (x + offset[0]) * scale, canvas.top + (y + offset[1]) * scale];
        return drawn ?? {left, top, right: left + width * scale, bottom: top + height * scale};
    };
"""


def small(path=MAIN):
    """Returns a workflow that takes two steps at 64 pixels, with a seed that no other test has."""
    document = read_workflow(path)
    for node in document["nodes"]:
        if node["type"] == "EmptyLatentImage":
            node["widgets_values"][:2] = 64, 64
        elif node["type"] == "KSampler":
            node["widgets_values"][:3] = uuid.uuid4().int % 2**40, "fixed", 2
    return document


def plain():
    """Returns `small()` with its ControlNet and SAG bypassed."""
    document = small()
    for node in document["nodes"]:
        if node["type"] in ("ControlNetApplyAdvanced", "SelfAttentionGuidance"):
            node["mode"] = 4
    return document


class User:
    def __init__(self, page):
        self.page, self.errors = page, []
        page.on("pageerror", lambda error: self.errors.append(error.stack))

    def do(self, script, value=None):
        return self.page.evaluate(f"async value => {{ {_HELPERS} {script} }}", value)

    def wait(self, condition):
        return self.page.wait_for_function(f"() => {{ {_HELPERS} {_BOXES} return {condition} }}").json_value()

    def edit(self, script):
        """Runs `script`, and records its changes as one undo step."""
        self.do(f"""{script};
            const tracker = workflows.activeWorkflow.changeTracker;
            (tracker.captureCanvasState ?? tracker.checkState).call(tracker)""")

    def open(self, document):
        """Opens `document` in a new tab, and returns the tab's name."""
        name = uuid.uuid4().hex[:8]
        self.do("await app.loadGraphData(value.document, true, true, value.name)", {"document": document, "name": name})
        return name

    def switch_to(self, name):
        self.page.locator(".workflow-tabs").get_by_text(name, exact=True).click()
        self.wait(f"workflows.activeWorkflow.filename == {name!r}")

    def setting(self, name, value):
        self.do("await app.extensionManager.setting.set(value.name, value.value)", {"name": name, "value": value})

    def switch_elsewhere(self, on):
        """Sets the switch as another window would, which leaves this window's settings stale."""
        assert self.page.request.post(f"/settings/{SWITCH}", data=json.dumps(on)).ok

    def reload(self):
        self.page.reload()
        self.page.wait_for_function(READY)

    def exported(self):
        """Returns the workflow as the page would save it, and the prompt that it would queue."""
        result = json.loads(self.do("return JSON.stringify(await app.graphToPrompt())"))
        return result["workflow"], result["output"]

    def run(self):
        """Queues the workflow, and returns its history entry once it has ended."""
        with self.page.expect_response("**/api/prompt") as response:
            self.do("await app.queuePrompt(0)")
        prompt_id = response.value.json()["prompt_id"]
        return self.until(lambda: self.page.request.get(f"/history/{prompt_id}").json())[prompt_id]

    def until(self, condition):
        """Polls `condition` until it is truthy, and returns its value."""
        deadline = time.monotonic() + TIMEOUT
        while not (found := condition()):
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(100)
        return found

    def wait_for_the_queue(self):
        self.until(lambda: not self.page.request.get("/prompt").json()["exec_info"]["queue_remaining"])

    def status(self, kind, pattern):
        """Waits until the status text of a node of type `kind` matches `pattern`, and returns the text."""
        return self.wait(f"""(() => {{
            const node = find({kind!r}), outer = node && box(node);
            const shown = node && [...document.querySelectorAll('.onediff-status')].find(status => {{
                const inner = status.getBoundingClientRect();
                return inner.height && inner.left >= outer.left && inner.right <= outer.right + 1
                    && inner.top >= outer.top && inner.bottom <= outer.bottom + 1;
            }});
            return shown && new RegExp({json.dumps(pattern)}, 's').test(shown.innerText) && shown.innerText;
        }})()""")

    def badge(self, pattern):
        """Waits until our badge on the subgraph's node matches, as the renderer in use draws it."""
        return self.wait(f"""(() => {{
            const node = app.canvas.graph.nodes.find(node => node.subgraph);
            const drawn = document.querySelector(`.lg-node[data-node-id="${{node.id}}"]`);
            const texts = drawn
                ? [getComputedStyle(drawn, '::after').content.slice(1, -1)]
                : node.badges.map(badge => (badge.call?.() ?? badge).text);
            return new RegExp({json.dumps(pattern)}).test(texts.find(text => text.startsWith('OneDiff')) ?? '');
        }})()""")

    def click_the_canvas(self):
        """Clicks on the canvas, which makes the page check the workflow for changes."""
        self.do("for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame)")
        self.page.mouse.click(self.page.viewport_size["width"] / 2, self.page.viewport_size["height"] - 3)

    def boxes(self):
        return self.do(
            f"{_BOXES} return app.graph.nodes.map(node => [node.type, JSON.parse(JSON.stringify(box(node)))])"
        )

    def panel(self):
        if not self.page.locator(".onediff-panel").is_visible():
            self.page.locator(".onediff-tab-button, [data-testid=onediff-tab-button]").click()
        return self.page.locator(".onediff-panel")

    def close_tabs(self):
        """Closes all tabs but an empty one, because a template that is already open would reopen under another name."""
        self.page.keyboard.press("Escape")
        self.open({"nodes": [], "links": [], "last_node_id": 0, "last_link_id": 0, "version": 0.4})
        self.do("""
            app.extensionManager.sidebarTab.activeSidebarTabId = null;
            const {toast} = app.extensionManager;
            (toast.dismissAll ?? toast.removeAll)();
            for (const other of workflows.openWorkflows.filter(open => open != workflows.activeWorkflow))
                await workflows.closeWorkflow(other)""")
