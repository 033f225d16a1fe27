// Registers the page extension.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ensureId, follow, onChange } from "./board.js";
import { element } from "./elements.js";
import { addStatus, drawStatuses } from "./node_status.js";
import { addPanel, drawPanel } from "./panel.js";
import { addBadge, drawBadges } from "./subgraph_badge.js";
import { SETTING, drawSwitch, settingElement } from "./switch.js";
import { showSwitchWarnings } from "./toast.js";

const MAIN_NODES = ["ModelSpeedup", "ControlnetSpeedup", "VaeSpeedup", "UpscaleModelSpeedup"];
const SEARCH_WORDS = "OneDiff, faster, accelerate: ";
const ROW_GAP = 4;

function drawNodes() {
  drawStatuses();
  drawBadges();
}

app.registerExtension({
  name: "onediff-comfy",

  settings: [
    {
      id: SETTING,
      name: "Speed up every workflow",
      category: ["OneDiff", "Speed-up", "Every workflow"],
      tooltip: "Speeds up any model, ControlNet, VAE or upscaler when a workflow runs. The workflow is not changed.",
      type: () => settingElement,
      defaultValue: false,
    },
  ],

  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
    addPanel();
    [drawNodes, drawPanel, drawSwitch, showSwitchWarnings].forEach(onChange);
    api.addEventListener("graphChanged", drawNodes);
    app.canvasEl.addEventListener("litegraph:set-graph", drawNodes);
    follow();
  },

  // Before ComfyUI had search aliases, its search looked only at the first 40 letters or so of a node's name.
  beforeRegisterVueAppNodeDefs(definitions) {
    for (const definition of definitions.filter(({ name }) => MAIN_NODES.includes(name))) {
      if (!definition.search_aliases && !definition.display_name.startsWith(SEARCH_WORDS)) {
        definition.display_name = SEARCH_WORDS + definition.display_name;
      }
    }
  },

  nodeCreated(node) {
    ensureId();
    if (node.isSubgraphNode()) return addBadge(node);
    const definition = node.constructor.nodeData;
    if (!/^OneDiff(\/|$)/.test(definition?.category) || !definition.input.hidden?.node_id) return;
    if (node.title.startsWith(SEARCH_WORDS)) node.title = node.title.slice(SEARCH_WORDS.length);
    for (const widget of node.widgets?.filter(({ options }) => options.hidden) ?? []) {
      // The canvas of front end 1.32 ignores the `hidden` option, and reserves a row for a hidden widget.
      Object.assign(widget, { hidden: true, computeSize: () => [0, -ROW_GAP] });
    }
    addStatus(node);
  },

  afterConfigureGraph: drawNodes,
});
