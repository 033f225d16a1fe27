// The page's copy of the server's state: the switch, and the status of the workflow in the active tab.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const EMPTY = { run: null, running: false, building: [], measuring: 0, measured: [] };
const NO_ID = "00000000-0000-0000-0000-000000000000";
const claimed = new Set();
const names = new WeakMap();
const listeners = [];
let known = { name: null, view: EMPTY };
let requests = 0;

const workflows = () => app.extensionManager.workflow;

// The page loads another workflow's nodes before it makes that workflow the active one.
export const view = () => (known.name?.startsWith(app.graph.rootGraph.id) ? known.view : EMPTY);
export const onChange = (listener) => listeners.push(listener);

export const isOwn = (promptId) => claimed.has(promptId);

// A workflow in API format has no id, and the page would generate a new one at each undo or tab change.
export function ensureId() {
  const graph = app.graph?.rootGraph;
  if (graph?.id === NO_ID) graph.id = LiteGraph.uuidv4();
}

export async function post(route, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await api.fetchApi(route, { method: "POST", headers, body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// Copies of a workflow share its id, and a new tab reuses the path of a closed one, so a name has both.
export async function nameOf(workflow = workflows().activeWorkflow) {
  if (!workflow?.activeState) return null;
  const { id } = workflow.activeState;
  const name = `${id} ${workflow.path}`;
  const before = names.get(workflow);
  if (before?.name !== name) {
    const renamed = before && before.id === id && post("/onediff_comfy/rename", { workflow: name, was: before.name });
    names.set(workflow, { id, name, renamed });
  }
  await Promise.allSettled([names.get(workflow).renamed]);
  return name;
}

function show(name, view) {
  known = { name, view };
  for (const listener of listeners) listener(view);
}

export async function refresh() {
  const request = ++requests;
  const name = await nameOf();
  if (name !== known.name) show(name, EMPTY);
  const response = await api.fetchApi(`/onediff_comfy/status?${new URLSearchParams({ workflow: name ?? "" })}`);
  const view = response.ok ? await response.json() : EMPTY;
  if (request === requests) show(name, view);
}

async function claim({ detail }) {
  const { activeWorkflow, openWorkflows } = workflows();
  const workflow = [activeWorkflow, ...openWorkflows].find((open) => open?.activeState?.id === detail.graph);
  if (!workflow) return;
  claimed.add(detail.prompt_id);
  await post("/onediff_comfy/claim", { workflow: await nameOf(workflow), prompt_id: detail.prompt_id });
  await refresh();
}

export function follow() {
  api.addEventListener("onediff_comfy.queued", claim);
  // ComfyUI sends "status" when a prompt is queued, starts or ends. Its detail is null when the server disconnects.
  api.addEventListener("status", ({ detail }) => detail && refresh());
  api.addEventListener("onediff_comfy.changed", refresh);
  workflows().$subscribe(async () => (await nameOf()) !== known.name && refresh());
  refresh();
}
