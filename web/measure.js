// Queues the runs that measure the active workflow against stock.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { nameOf, post, refresh } from "./board.js";

export async function measure() {
  const name = await nameOf();
  const { output, workflow } = await app.graphToPrompt();
  const requests = await post("/onediff_comfy/plan", { name, prompt: output, workflow });
  for (const request of requests) await post("/prompt", { ...request, client_id: api.clientId });
  await refresh();
}
