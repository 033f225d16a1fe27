// The OneDiff tab of the sidebar: the switch, the last run in detail, and the measurement against stock.
import { app } from "../../scripts/app.js";
import { view } from "./board.js";
import { element, lineElements, progressLines } from "./elements.js";
import { measure } from "./measure.js";
import { switchElements } from "./switch.js";

const TAB = "onediff";

const manager = () => app.extensionManager;
const quiet = (text) => ({ text, tone: "quiet" });

const lastRun = element("div", { className: "onediff-last-run" });
const measured = element("div", { className: "onediff-measured" });
const button = element("button", { onclick: startMeasuring }, "Measure against stock");
const panel = element(
  "div",
  { className: "onediff-panel" },
  element("h2", {}, "OneDiff"),
  ...switchElements,
  element("h3", {}, "How much faster is this workflow?"),
  ...lineElements([quiet("This samples and decodes twice with the speed-up and twice without. Nodes that save a file are left out.")]),
  button,
  measured,
  element("h3", {}, "Last run"),
  lastRun,
);

async function startMeasuring() {
  button.disabled = true;
  try {
    await measure();
  } catch (error) {
    const summary = "OneDiff cannot measure this";
    manager().toast.add({ severity: "error", summary, detail: error.message, life: 15000 });
    drawPanel();
  }
}

function section({ id, title, added, lines, details }) {
  const heading = element("h4", {}, added ? title : `${title} #${id}`);
  return element("section", {}, heading, ...lineElements([...lines, ...details.map(quiet)]));
}

export function drawPanel() {
  const { run, running, building, measuring } = view();
  const nothing = run ? "Nothing was sped up in the last run." : "There is no run of this workflow to show.";
  lastRun.replaceChildren(
    ...lineElements(progressLines(view(), building.length, run)),
    ...(run?.nodes.length ? run.nodes.map(section) : lineElements(run || !running ? [quiet(nothing)] : [])),
  );
  button.disabled = measuring > 0;
  measured.replaceChildren(...lineElements(measuring ? [quiet(`Measuring… Runs left: ${measuring}`)] : view().measured));
}

export function openPanel() {
  manager().sidebarTab.activeSidebarTabId = TAB;
}

export function addPanel() {
  manager().registerSidebarTab({
    id: TAB,
    title: "OneDiff",
    label: "OneDiff",
    tooltip: "OneDiff: speed-up and status",
    icon: "pi pi-bolt",
    type: "custom",
    render: (parent) => parent.replaceChildren(panel),
  });
}
