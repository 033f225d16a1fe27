// The status on each of our nodes: a widget that is neither saved with the workflow nor sent with the prompt.
import { app } from "../../scripts/app.js";
import { view } from "./board.js";
import { element, lineElements, progressLines } from "./elements.js";
import { openPanel } from "./panel.js";

const WIDGET = "onediff_status";
const MARGIN = 4;
const MIN_HEIGHT = 60;
// A new node has room for a verdict and its reason. A saved one keeps its own size.
const NEW_WIDTH = 330;
const NEW_HEIGHT = 135;
const NO_RUN = [{ text: "The status of a run appears here.", tone: "quiet" }];

const rootGraph = () => app.graph.rootGraph;
const widgetOf = (node) => node?.widgets?.find((widget) => widget.name === WIDGET);

// Returns the nodes along a prompt id. The id of a node in a subgraph is a path, such as "12:5".
export function nodesOnPath(id) {
  let graph = rootGraph();
  return id.split(":").map((part) => {
    const node = graph?.getNodeById(part);
    graph = node?.subgraph;
    return node;
  });
}

export function addStatus(node) {
  const properties = { className: "onediff-status widget-expands", title: "Click for details", onclick: openPanel };
  const box = element("div", properties, ...lineElements(NO_RUN));
  // A node's size is saved with the workflow, so the text must not change it, even before the style sheet has loaded.
  Object.assign(box.style, { contain: "size", minHeight: `${MIN_HEIGHT}px` });
  // Newer front ends pass wheel events to an element only while it has the focus.
  box.dataset.captureWheel = "true";
  box.tabIndex = 0;
  const widget = node.addDOMWidget(WIDGET, WIDGET, box, {
    serialize: false,
    hideInPanel: true,
    margin: MARGIN,
    getMinHeight: () => MIN_HEIGHT + 2 * MARGIN,
  });
  widget.serialize = false;
  const [width, height] = node.computeSize();
  node.setSize([Math.max(width, NEW_WIDTH), height + NEW_HEIGHT - MIN_HEIGHT]);
}

function linesOf(node) {
  if (node.mode !== LiteGraph.ALWAYS) return [{ text: "Switched off.", tone: "quiet" }];
  const isThis = (id) => nodesOnPath(id).at(-1) === node;
  // A subgraph that is used twice shares one node between both uses.
  const uses = (view().run?.nodes ?? []).filter(({ id, type }) => type === node.type && isThis(id));
  const lines = uses.flatMap((use) => use.lines);
  const all = [...progressLines(view(), view().building.some(isThis), lines.length), ...lines];
  return all.length ? all : NO_RUN;
}

function draw(box, node) {
  const lines = linesOf(node);
  const key = JSON.stringify(lines);
  if (box.drawn === key) return;
  box.replaceChildren(...lineElements(lines));
  Object.assign(box, { drawn: key, scrollTop: 0 });
}

export function drawStatuses() {
  for (const graph of [rootGraph(), ...rootGraph().subgraphs.values()]) {
    for (const node of graph.nodes.filter(widgetOf)) draw(widgetOf(node).element, node);
  }
  // The Vue renderer keeps showing the old element when undo or another graph brings a new node with the same id.
  for (const shown of document.querySelectorAll("[data-node-id] .onediff-status")) {
    const current = widgetOf(app.canvas.graph.getNodeById(shown.closest("[data-node-id]").dataset.nodeId))?.element;
    if (current && current !== shown) shown.replaceWith(current);
  }
}
