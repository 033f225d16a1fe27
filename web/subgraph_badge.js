// A badge above a subgraph node that shows the most severe status line of our nodes inside it, without resizing it.
import { app } from "../../scripts/app.js";
import { view } from "./board.js";
import { progressLines } from "./elements.js";
import { nodesOnPath } from "./node_status.js";

// Badge colours by tone, most severe first.
const COLOURS = { error: "#a62b25", warning: "#7d5800", good: "#1f6b2d", plain: "#444", quiet: "#444" };
const MAX_LENGTH = 48;

const sheet = new CSSStyleSheet();
document.adoptedStyleSheets.push(sheet);
let badges = new Map();

function badgeOf(outer) {
  const inside = (view().run?.nodes ?? []).filter(({ id, type }) => {
    const path = nodesOnPath(id);
    const isActive = path.every((node) => node?.mode === LiteGraph.ALWAYS);
    return isActive && path.includes(outer) && path.at(-1).type === type;
  });
  const lines = inside.flatMap((use) => use.lines);
  if (!lines.length) return null;
  const isBuilding = view().building.some((id) => nodesOnPath(id).includes(outer));
  const bySeverity = Object.keys(COLOURS).flatMap((tone) => lines.filter((line) => line.tone === tone));
  const [{ text, tone }] = [...progressLines(view(), isBuilding, false), ...bySeverity];
  const short = text.length > MAX_LENGTH ? `${text.slice(0, MAX_LENGTH - 1)}…` : text;
  return { text: `OneDiff: ${short}`, bgColor: COLOURS[tone] };
}

export function addBadge(node) {
  node.badges.push(() => new LGraphBadge((!LiteGraph.vueNodesMode && badges.get(node)) || { text: "" }));
}

// The Vue renderer reads a node's badges only once and reserves space for them, so there the badge is a CSS rule.
const rule = ([node, { text, bgColor }]) => `.lg-node[data-node-id="${CSS.escape(node.id)}"]::after {
  content: "${CSS.escape(text)}"; background: ${bgColor}; color: white; font: 12px/20px sans-serif; white-space: nowrap;
  position: absolute; right: 0; bottom: calc(100% + 2px); padding: 0 6px; border-radius: 5px; pointer-events: none;
}`;

export function drawBadges() {
  const outers = app.canvas.graph.nodes.filter((node) => node.isSubgraphNode());
  badges = new Map(outers.map((node) => [node, badgeOf(node)]).filter(([, badge]) => badge));
  sheet.replaceSync([...badges].map(rule).join("\n"));
  if (outers.length) app.canvas.setDirty(true);
}
