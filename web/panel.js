// The OneDiff tab of the sidebar: the switch, the last run in detail, and the measurement against stock.
import { app } from "../../scripts/app.js";
import { view } from "./board.js";
import { chartElements } from "./chart.js";
import { element, lineElements, progressLines } from "./elements.js";
import { measure } from "./measure.js";
import { switchElements } from "./switch.js";

const TAB = "onediff";

const manager = () => app.extensionManager;
const quiet = (text) => ({ text, tone: "quiet" });

const NO_RUN = quiet("There is no run of this workflow to show.");

const progress = element("div", {});
const lastRun = element("div", { className: "onediff-last-run" });
const measured = element("div", { className: "onediff-measured" });
const button = element("button", { onclick: startMeasuring }, "Measure against stock");
const panel = element(
  "div",
  { className: "onediff-panel" },
  element("h2", {}, "OneDiff"),
  ...switchElements,
  element("h3", {}, "Last run"),
  progress,
  lastRun,
  element("h3", {}, "How much faster is this workflow?"),
  ...lineElements([quiet("This samples and decodes twice with the speed-up and twice without. Nodes that save a file are left out.")]),
  button,
  measured,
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

// Each node's lines start with how the run ended. The panel shows that once, so it is dropped here.
function section({ heading, lines, details, ending = [] }) {
  const own = lines.slice(ending.length);
  if (!own.length) return [];
  const more = element("details", {}, element("summary", {}, "Details"), ...lineElements(details.map(quiet)));
  return element("section", {}, element("h4", {}, heading), ...lineElements(own), ...(details.length ? [more] : []));
}

function runElements(run) {
  return [...lineElements(run.lines), ...chartElements(run.chart), ...run.nodes.flatMap(section)];
}

export function drawPanel() {
  const { run, running, building, measuring, measured: lines, measured_chart } = view();
  progress.replaceChildren(...lineElements(progressLines(view(), building.length, run)));
  const drawn = JSON.stringify(run ?? running);
  if (lastRun.drawn !== drawn) { // Drawing it again would close its details.
    lastRun.replaceChildren(...(run ? runElements(run) : lineElements(running ? [] : [NO_RUN])));
    lastRun.drawn = drawn;
  }
  button.disabled = measuring > 0;
  const [answer, ...notes] = lineElements(measuring ? [quiet(`Measuring… Runs left: ${measuring}`)] : lines);
  measured.replaceChildren(...(answer ? [answer, ...chartElements(measured_chart), ...notes] : []));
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
