// The switch has no node on the canvas, so each of its warnings is shown once as a toast.
import { app } from "../../scripts/app.js";
import { isOwn } from "./board.js";

const SHOWN = "onediff_comfy.warnings";

// Shown warnings are kept in sessionStorage, which survives a reload.
export function showSwitchWarnings({ run }) {
  if (!run || !isOwn(run.id)) return;
  const shown = JSON.parse(sessionStorage.getItem(SHOWN) ?? "[]");
  const warnings = run.nodes.filter(({ added }) => added).flatMap(({ problems }) => problems);
  const unseen = warnings.filter((text) => !shown.includes(text));
  if (!unseen.length) return;
  sessionStorage.setItem(SHOWN, JSON.stringify([...shown, ...unseen]));
  const detail = `${unseen[0]} The OneDiff tab of the sidebar has the details.`;
  app.extensionManager.toast.add({ severity: "warn", summary: "OneDiff", detail, life: 10000 });
}
