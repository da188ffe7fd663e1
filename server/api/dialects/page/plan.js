// The plan, from `v1/context`: the window, each device's memory and the RoPE settings.

import { bar, count, get, make, setText, size } from "./elements.js";

const MEASURED_BY = {
  system: "on the system",
  cgroup: "in the cgroup",
  driver: "on the card",
  shared: "in the memory that it shares with the host",
  "memory-limit": "under --memory-limit",
  "assume-memory": "by --assume-memory",
  "assume-host-memory": "by --assume-host-memory",
};

const decimal = (number) => Number(number.toFixed(4));

let shown = null;

export function showPlan(plan) {
  get("no-plan").hidden = true;
  get("plan").hidden = false;
  if (shown === JSON.stringify(plan)) return;
  shown = JSON.stringify(plan);
  const { type, bytes_per_token: each, pool_tokens: pool } = plan.kv;
  get("window").textContent = describeWindow(plan);
  get("window-bar").replaceChildren(...bar(plan.trained, { served: plan.window }, "not served", count));
  get("remedies").replaceChildren(...plan.remedies.map((remedy) => make("li", "", remedy)));
  get("devices").replaceChildren(...plan.devices.map((device) => describeDevice(device, plan.devices.length > 1)));
  get("kv").textContent = `Cache type ${type}: ${count(pool)} tokens for all requests, ${size(each)} each.`;
  get("rope").replaceChildren(...plan.rope.flatMap(describeRope));
}

export function showNoPlan(reason) {
  get("plan").hidden = true;
  get("no-plan").hidden = false;
  setText(get("no-plan"), reason);
}

// Once a flag sets the scaling, `trained` is what the flags make of the window, and says nothing about training.
function describeWindow({ window, trained, limited_by: limit, rope }) {
  const isFlagged = ({ sources }) => [sources.type, sources.factor, sources.original_context].includes("flag");
  const flagged = rope.find(isFlagged);
  const reason = { memory: "limited by memory", flag: "set by --ctx" }[limit];
  const share = `${count(window)} of ${count(trained)}`;
  if (!flagged) return `${share} trained tokens, ${reason ?? "all that the model was trained for"}.`;
  const allowed = `${share} tokens that the RoPE flags allow${reason ? `, ${reason}` : ""}.`;
  if (flagged.factor <= 1) return allowed;
  const stretch = `${count(trained / flagged.factor)} tokens by ${decimal(flagged.factor)}`;
  return `${allowed} They stretch ${stretch}, and replies may be worse for it.`;
}

// `layers 0 to 5, 8, 10 to 19`.
function layerRuns(layers) {
  const runs = [];
  for (const layer of layers) {
    if (runs.at(-1)?.last === layer - 1) runs.at(-1).last = layer;
    else runs.push({ first: layer, last: layer });
  }
  const words = runs.map(({ first, last }) => (first === last ? first : `${first} to ${last}`));
  return `${layers.length === 1 ? "layer" : "layers"} ${words.join(", ")}`;
}

function describeDevice(device, isOneOfSeveral) {
  const { available_bytes: available, state_bytes: state, layers, experts } = device;
  const shares = {
    weights: device.weights_bytes,
    cache: device.kv_bytes - state,
    scratch: device.scratch_bytes,
    [device.reserve_is_estimate ? "estimated reserve" : "reserve"]: device.reserve_bytes,
    ...(state ? { state } : {}),
  };
  const holds = [layers.length && layerRuns(layers), experts.length && `the experts of ${layerRuns(experts)}`];
  const work = isOneOfSeveral ? `, for ${holds.filter(Boolean).join(" and ") || "no layers"}` : "";
  const where = MEASURED_BY[device.measured_by] ?? `(${device.measured_by})`;
  const heading = make("p", "", `${device.name}: ${size(available)} available ${where}${work}`);
  return make("div", "device", heading, ...bar(available, shares, "free", size));
}

function describeRope(rope) {
  const settings = make("p", "", `${layerRuns(rope.layers)}: ${ropeSettings(rope)}`);
  return [settings, ...rope.notes.map((note) => make("p", "note", note))];
}

function ropeSettings(rope) {
  if (rope.learned_positions) return "none, as each position has a learned embedding";
  if (rope.dims === 0) return "no position embedding";
  const applies = { factor: rope.factor !== 1, magnitude: rope.magnitude !== 1 };
  const settings = ["factor", "original_context", "base", "dims", "beta_fast", "beta_slow", "magnitude"]
    .filter((name) => applies[name] ?? rope[name] !== null)
    .map((name) => [`${name.replace("_", " ")} ${decimal(rope[name])}`, rope.sources[name]]);
  settings.unshift([`${rope.type === "none" ? "no" : rope.type} scaling`, rope.sources.type]);
  const group = (source) => settings.filter(([, from]) => from === source).map(([words]) => words);
  const sources = new Set(settings.map(([, source]) => source));
  return [...sources].map((source) => `${group(source).join(", ")} (${source})`).join("; ");
}
