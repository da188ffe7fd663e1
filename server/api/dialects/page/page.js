// Asks the server for its state every second, and hands the answers to the parts of the page.

import { noteServerIsUp, setChatModel } from "./chat.js";
import { Refusal, call, onNewKey } from "./client.js";
import { get, setText } from "./elements.js";
import { showLoad, showNoLoad } from "./load.js";
import { isLoaded, onPick, showModels } from "./picker.js";
import { showNoPlan, showPlan } from "./plan.js";

const POLL_MS = 1000;
// A slow answer makes the figures stale long before it is given up on, as a first listing can take many seconds.
const STALE_MS = 3000;
const GIVE_UP_MS = 60_000;
const UNLOADED_PLAN_MS = 10_000;

const NOT_LOADED = {
  unloaded: "This model is not loaded. It loads with the first message.",
  loading: "This model is loading.",
  failed: "This model is not loaded.",
};

let models = null;
let planned = null;
let polling = null;

const about = (model) => `?model=${encodeURIComponent(model.id)}`;

// A loaded model's plan is read every time, as nothing else shows every restart. Any other costs the server a planning.
async function readPlan(model, signal) {
  if (model.status?.value === "failed") return { problem: `This model failed to load: ${model.status.error}` };
  const entry = JSON.stringify(model);
  if (!isLoaded(model) && planned?.entry === entry && performance.now() < planned.until) return planned;
  try {
    const plan = await (await call(`v1/context${about(model)}`, { signal })).json();
    return (planned = { plan, entry, until: performance.now() + UNLOADED_PLAN_MS });
  } catch (error) {
    if (error instanceof Refusal && error.status !== 401) return { problem: `There is no plan: ${error.message}` };
    throw error;
  }
}

async function readMetrics(model, signal) {
  if (model.status?.value === "failed") return null;
  try {
    return await (await call(`metrics${about(model)}`, { signal })).text();
  } catch (error) {
    if (error.details?.code === "model_not_loaded") return null;
    throw error;
  }
}

async function refresh(signal) {
  models = (await (await call("v1/models", { signal })).json()).data;
  const model = showModels(models);
  if (model) {
    const { plan, problem } = await readPlan(model, signal);
    signal.throwIfAborted();
    if (plan) showPlan(plan);
    else showNoPlan(problem);
    setChatModel(model, plan);
  }
  document.querySelector("main").hidden = !model;
  if (!model) return;
  const metrics = await readMetrics(model, signal);
  if (metrics === null) showNoLoad(NOT_LOADED[model.status?.value] ?? NOT_LOADED.unloaded);
  else showLoad(metrics, `${model.id} ${model.created}`);
}

function showOutage(status) {
  setText(get("status"), status);
  showNoLoad("No figures until the server answers.");
}

// Replaces the poll that is under way or due, so that an answer about one model is never shown under another.
async function poll() {
  polling?.abort();
  const { signal } = (polling = new AbortController());
  const after = (delay, action) => setTimeout(() => signal.aborted || action(), delay);
  const slow = models ? "The server is not answering." : "Waiting for the server to list its models…";
  const timers = [after(STALE_MS, () => showOutage(slow)), after(GIVE_UP_MS, poll)];
  try {
    await refresh(signal);
    setText(get("status"), "");
    noteServerIsUp();
  } catch (error) {
    if (signal.aborted) return;
    planned = null;
    if (error instanceof Refusal) showOutage(error.status === 401 ? "" : error.message);
    else showOutage("The server cannot be reached. The page keeps trying.");
  } finally {
    timers.forEach(clearTimeout);
  }
  after(POLL_MS, poll);
}

onNewKey(poll);
onPick((id) => {
  showNoPlan("Reading the plan…");
  showNoLoad("");
  setChatModel(models.find((model) => model.id === id));
  poll();
});
poll();
