// The checkboxes for "Speed up every workflow". They show the server's state, which another window may change.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { refresh } from "./board.js";
import { element } from "./elements.js";

export const SETTING = "OneDiff.SpeedUpEveryWorkflow";

const quiet = (text, properties) => element("p", { className: "onediff-quiet", ...properties }, text);
const FORCED = "The server was started with ONEDIFF_COMFY_SPEED_UP=1, which keeps this on.";
let saving = 0;

function box(properties) {
  const input = element("input", { type: "checkbox", onchange: () => save(input.checked), ...properties });
  return { input, forced: quiet(FORCED, { hidden: true }) };
}

const inPanel = box();
const inSettings = box({ ariaLabel: "Speed up every workflow" });

export const switchElements = [
  element("label", {}, inPanel.input, "Speed up every workflow"),
  inPanel.forced,
  quiet("If a workflow has a speed-up node for one kind of model, that kind is left to it."),
];
export const settingElement = element("div", { className: "onediff-setting" }, inSettings.forced, inSettings.input);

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
  for (const { input, forced } of [inPanel, inSettings]) {
    input.checked = view.switch.on;
    input.disabled = view.switch.forced;
    forced.hidden = !view.switch.forced;
  }
}
