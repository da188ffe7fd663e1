// Text reaches the document only through `make` and `append`, which never parse it as markup.

const POLL_MS = 1000;
const REASONS = { model: "all that the model was trained for", memory: "limited by memory", flag: "as asked for" };

const get = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en-US");

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

// A bar and its legend. `shares` maps names to amounts, and `rest` names what they leave of `total`.
function bar(total, shares, rest, format) {
  const used = Object.values(shares).reduce((sum, amount) => sum + amount, 0);
  const parts = [...Object.entries(shares), [rest, Math.max(total - used, 0)]];
  const segments = parts.map(([, amount]) => {
    const segment = make("span", "");
    segment.style.width = `${(100 * amount) / total}%`;
    return segment;
  });
  const labels = parts.map(([name, amount]) => make("span", "", `${name} ${format(amount)}`));
  return [make("div", "bar", ...segments), make("div", "legend", ...labels)];
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  get("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `the server answered ${response.status}`);
}

// The plan and the load.

let plan = null;
let lastSample = null;

async function showPlan() {
  const read = async (path) => (await call(path)).json();
  const [found, models] = await Promise.all([read("v1/context"), read("v1/models")]);
  plan = found;
  get("model").textContent = models.data[0].id;
  get("window").textContent =
    `${count(plan.window)} of ${count(plan.trained)} trained tokens, ${REASONS[plan.limited_by]}.`;
  get("window-bar").replaceChildren(...bar(plan.trained, { served: plan.window }, "not served", count));
  get("remedies").replaceChildren(...plan.remedies.map((remedy) => make("li", "", remedy)));
  get("devices").replaceChildren(...plan.devices.flatMap(describeDevice));
  get("rope").replaceChildren(...plan.rope.flatMap(describeRope));
  showMeter();
  document.querySelector("main").hidden = false;
}

function describeDevice(device) {
  const { weights_bytes: weights, kv_bytes: cache, scratch_bytes: scratch, reserve_bytes: reserve } = device;
  return [
    make("p", "", `${device.name}: ${size(device.available_bytes)} available (${device.measured_by})`),
    ...bar(device.available_bytes, { weights, cache, scratch, reserve }, "free", size),
  ];
}

function describeRope(rope) {
  const scaling = rope.type === "none" ? [] : ["factor", "original_context", "beta_fast", "beta_slow", "magnitude"];
  const settings = ["base", "dims", ...scaling]
    .filter((name) => rope[name] !== null)
    .map((name) => `${name.replace("_", " ")} ${Number(rope[name].toFixed(4))}`);
  const kind = rope.type === "none" ? "no" : rope.type;
  return [
    make("p", "", `${rope.layers.length} layers: ${kind} scaling, ${settings.join(", ")} (from the ${rope.source})`),
    ...rope.notes.map((note) => make("p", "note", note)),
  ];
}

async function showLoad() {
  const lines = (await (await call("metrics")).text()).matchAll(/^\w+:(\w+) (.+)$/gm);
  const now = Object.fromEntries([...lines].map(([, name, value]) => [name, Number(value)]));
  now.seconds = performance.now() / 1000;
  const rate = (name) => (lastSample ? (now[name] - lastSample[name]) / (now.seconds - lastSample.seconds) : 0);
  const shares = { "pages in use": now.cache_pages_in_use, cached: now.cache_pages_cached };
  get("cache").replaceChildren(...bar(now.cache_pages, shares, "free", count));
  const figures = {
    "Prefill tokens/s": rate("prefilled_tokens_total"),
    "Decode tokens/s": rate("decoded_tokens_total"),
    Running: now.requests_processing,
    Waiting: now.queue_depth,
    "Chats trimmed": now.truncations_total,
    Overflows: now.overflows_total,
  };
  const figure = ([name, value]) => make("div", "", make("dt", "", name), make("dd", "", count(value)));
  get("figures").replaceChildren(...Object.entries(figures).map(figure));
  lastSample = now;
}

async function poll() {
  try {
    if (!plan) await showPlan();
    await showLoad();
    get("status").textContent = "";
  } catch (error) {
    // The server that answers next may have another plan.
    plan = lastSample = null;
    get("status").textContent = get("unlock").hidden ? error.message : "";
  }
}

get("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", get("key").value.trim());
  get("key").value = "";
};

// The chat. `turns` is in the order of the request's messages, so the server's positions index it.

const turns = [];
let used = { prompt: 0, reply: 0 };
let running = null;

function showMeter() {
  if (plan) get("meter").replaceChildren(...bar(plan.window, used, "room left", count));
}

function addTurn(role, content) {
  const turn = { role, content, element: make("li", role, make("span", "reasoning"), content) };
  turns.push(turn);
  get("turns").append(turn.element);
  return turn;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", chunk; !(chunk = await reader.read()).done; ) {
    const whole = (pending + chunk.value).split("\n\n");
    pending = whole.pop();
    yield* whole.filter((event) => event.startsWith("data: {")).map((event) => JSON.parse(event.slice(6)));
  }
}

function showEvent(event, reply) {
  if (event.error) throw new Error(event.error.message);
  const { content, reasoning_content: reasoning } = event.choices[0].delta;
  reply.content += content ?? "";
  reply.element.firstChild.append(reasoning ?? "");
  reply.element.append(content ?? "");
  used.reply = event.timings?.predicted_n ?? used.reply + 1;
  if (event.context) {
    used.prompt = event.context.prompt_tokens;
    const dropped = new Set(event.context.truncation?.dropped_messages);
    turns.forEach((turn, position) => turn.element.classList.toggle("dropped", dropped.has(position)));
    get("notice").textContent = event.warnings.map((warning) => warning.message).join("; ");
  }
  showMeter();
  get("turns").scrollTop = get("turns").scrollHeight;
}

async function ask(question) {
  addTurn("user", question);
  const messages = turns.map(({ role, content }) => ({ role, content }));
  const reply = addTurn("assistant", "");
  used.reply = 0;
  try {
    const body = JSON.stringify({ messages, stream: true, truncation: "auto" });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const event of events(response)) showEvent(event, reply);
  } catch (error) {
    get("notice").textContent = error.name === "AbortError" ? "" : error.message;
    if (!reply.content) {
      turns.splice(-2).forEach((turn) => turn.element.remove());
      get("question").value ||= question;
    }
  }
}

function setRunning(controller) {
  running = controller;
  get("send").textContent = running ? "Stop" : "Send";
  get("clear").disabled = Boolean(running);
}

get("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const question = get("question").value.trim();
  if (!question) return;
  get("question").value = get("notice").textContent = "";
  setRunning(new AbortController());
  await ask(question);
  setRunning(null);
};

get("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) get("ask").requestSubmit();
};

get("clear").onclick = () => {
  turns.splice(0).forEach((turn) => turn.element.remove());
  used = { prompt: 0, reply: 0 };
  get("notice").textContent = "";
  showMeter();
};

for (;;) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
