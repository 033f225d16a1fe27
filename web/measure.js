// Queues the runs that measure the active workflow against stock.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { nameOf, post, refresh } from "./board.js";

export async function measure() {
  const workflow = await nameOf();
  const { output } = await app.graphToPrompt();
  const requests = await post("/onediff_comfy/plan", { prompt: output });
  for (const request of requests) await post("/prompt", { ...request, client_id: api.clientId });
  await post("/onediff_comfy/claim", { workflow, measurement: requests.map((request) => request.prompt_id) });
  await refresh();
}
