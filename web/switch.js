// The box for "Speed up every workflow". It shows what the server will do, because another window may change that.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { refresh } from "./board.js";
import { element } from "./elements.js";

export const SETTING = "OneDiff.SpeedUpEveryWorkflow";

const quiet = (text, properties) => element("p", { className: "onediff-quiet", ...properties }, text);
const checkbox = element("input", { type: "checkbox", onchange: () => save(checkbox.checked) });
const forced = quiet("The server was started with ONEDIFF_COMFY_SPEED_UP=1, which keeps this on.", { hidden: true });
let saving = 0;

export const switchElements = [
  element("label", {}, checkbox, "Speed up every workflow"),
  forced,
  quiet("A workflow that has its own speed-up nodes is left as it is."),
];

async function save(on) {
  const { setting } = app.extensionManager;
  saving++;
  try {
    // This window's settings may be out of date, and they send nothing for a value that they already hold.
    await (setting.get(SETTING) === on ? api.storeSetting(SETTING, on) : setting.set(SETTING, on));
  } finally {
    saving--;
    refresh();
  }
}

export function drawSwitch(view) {
  if (!view.switch || saving) return;
  checkbox.checked = view.switch.on;
  checkbox.disabled = view.switch.forced;
  forced.hidden = !view.switch.forced;
}
