// The status on each of our nodes: a widget that is neither saved with the workflow nor sent with the prompt.
import { app } from "../../scripts/app.js";
import { view } from "./board.js";
import { element, lineElements, progressLines } from "./elements.js";
import { openPanel } from "./panel.js";

const WIDGET = "onediff_status";
const MARGIN = 4;
const LEAST_HEIGHT = 20;
const MOST_HEIGHT = 190;
const NO_RUN = [{ text: "The status of a run appears here.", tone: "quiet" }];

const rootGraph = () => app.graph.rootGraph;
const widgetOf = (node) => node?.widgets?.find((widget) => widget.name === WIDGET);

// In a prompt, the id of a node in a subgraph is the path to it, such as "12:5".
function nodeAt(id) {
  let [graph, node] = [rootGraph(), null];
  for (const part of id.split(":")) {
    node = graph?.getNodeById(part);
    graph = node?.subgraph;
  }
  return node;
}

export function addStatus(node) {
  const text = element("div", {}, ...lineElements(NO_RUN));
  const box = element("div", { className: "onediff-status", title: "Click for details", onclick: openPanel }, text);
  box.style.maxHeight = `${MOST_HEIGHT}px`;
  box.dataset.captureWheel = "true";
  let height = LEAST_HEIGHT;
  const widget = node.addDOMWidget(WIDGET, WIDGET, box, {
    serialize: false,
    margin: MARGIN,
    getMinHeight: () => height + 2 * MARGIN,
  });
  widget.serialize = false;
  new ResizeObserver(() => {
    if (!text.offsetWidth) return;
    height = Math.min(Math.max(text.offsetHeight, LEAST_HEIGHT), MOST_HEIGHT);
    node.setDirtyCanvas(true, true);
  }).observe(text);
}

function linesOf(node) {
  if (node.mode !== LiteGraph.ALWAYS) return [{ text: "Switched off.", tone: "quiet" }];
  // A subgraph that is used twice has one node for both uses.
  const uses = (view().run?.nodes ?? []).filter(({ id, type }) => type === node.type && nodeAt(id) === node);
  const lines = uses.flatMap((use) => use.lines);
  const isBuilding = view().building.some((id) => nodeAt(id) === node);
  const all = [...progressLines(view(), isBuilding, lines.length), ...lines];
  return all.length ? all : NO_RUN;
}

function draw(box, node) {
  const lines = linesOf(node);
  const key = JSON.stringify(lines);
  if (box.drawn !== key) box.firstChild.replaceChildren(...lineElements(lines));
  box.drawn = key;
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
