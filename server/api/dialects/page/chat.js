// Sending a message and reading its reply. What was typed is always in a turn or in the box, and both are stored.

import { Refusal, call, events } from "./client.js";
import { get, setText } from "./elements.js";
import { describeOverflow } from "./overflow.js";
import { isLoaded } from "./picker.js";
import { storedChat } from "./storage.js";
import { addTurn, lastReport, removeTurns, setWindow, showTurns, turns } from "./transcript.js";

const RETURNED = "Your message is back in the box.";
const UNREACHABLE = `The server cannot be reached. ${RETURNED}`;
const PARAGRAPH = "\n\n";

const box = get("question");
let model = null;
let running = null;

const notify = (...contents) => get("notice").replaceChildren(...contents);
const warnings = (reply) => (reply?.warnings ?? []).map((warning) => warning.message).join("; ");
const withdrawOffer = () => get("notice").querySelector(".offer")?.remove();

function save() {
  get("unsaved").hidden = storedChat.write({ turns, draft: box.value, isRunning: Boolean(running) });
}

export function setChatModel(chosen, plan) {
  if (chosen.id !== model?.id || (plan && plan.window !== model.window)) withdrawOffer();
  model = { ...chosen, window: plan?.window };
  setWindow(plan?.window);
  const gives = plan?.embedder?.pooling === "rank" ? "scores for documents" : "embeddings";
  setText(get("no-chat"), `This model cannot chat. It gives ${gives}, and no text.`);
  get("no-chat").hidden = !plan?.embedder;
  get("ask").hidden = get("meter").hidden = Boolean(plan?.embedder) && !running;
}

export function noteServerIsUp() {
  if (get("notice").textContent === UNREACHABLE) notify(`The server is answering again. ${RETURNED}`);
}

function setRunning(controller) {
  running = controller;
  get("send").disabled = get("clear").disabled = Boolean(running);
  get("stop").disabled = !running;
  showTurns();
  save();
}

function readEvent(event, reply) {
  if (event.error) throw new Refusal(200, event.error);
  const { delta = {}, finish_reason: finish } = event.choices?.[0] ?? {};
  reply.content += delta.content ?? "";
  reply.reasoning += delta.reasoning_content ?? "";
  reply.mark = finish === "length" ? "Cut off at its length limit" : "";
  // An event is usually one token, but only the last one has the count.
  reply.tokens = event.timings?.predicted_n ?? reply.tokens + 1;
  reply.isCounted = Boolean(event.timings);
  if (event.context) {
    Object.assign(reply, { context: event.context, warnings: event.warnings });
    setText(get("notice"), warnings(reply));
  }
  showTurns();
  return Boolean(finish);
}

async function readReply(messages, reply) {
  const body = JSON.stringify({ model: model.id, messages, stream: true, truncation: "auto" });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  for await (const event of events(response)) {
    if (!readEvent(event, reply)) continue;
    if (!reply.content && !reply.reasoning) reply.mark ||= "The reply was empty";
    return;
  }
  throw new Error("the stream ended early");
}

// Marks the last reply as unfinished. If it had not begun, its question goes back to the box, and this returns true.
function abandon(mark, separator = PARAGRAPH) {
  const [question, reply] = turns.slice(-2);
  reply.mark = mark;
  if (reply.content || reply.reasoning) return false;
  removeTurns(-2);
  box.value = question.content + (box.value && separator + box.value);
  return true;
}

function explain(error, question, separator) {
  if (running.signal.aborted) {
    if (abandon("Stopped", separator)) notify(`Stopped before the reply began. ${RETURNED}`);
  } else if (!(error instanceof Refusal)) {
    if (abandon("Cut off: the connection was lost", separator)) notify(UNREACHABLE);
  } else if (abandon(`Cut off: ${error.message}`, separator)) {
    if (error.details.n_ctx) notify(...describeOverflow(error.details, turns, question, sendBeginning));
    else notify(`${error.message.replace(/\.$/, "")}. ${RETURNED}`);
  }
}

// Sends the beginning of what is in the box, which may be all of it.
async function sendBeginning(question) {
  box.value = box.value.slice(question.length);
  const rest = box.value;
  notify();
  addTurn({ role: "user", content: question });
  const messages = turns.map(({ role, content, reasoning }) => ({
    role,
    content,
    reasoning_content: reasoning || undefined,
  }));
  const mark = isLoaded(model) ? "Waiting for the reply…" : "Waiting for the model to load…";
  const name = model.status && model.id;
  const reply = addTurn({ role: "assistant", content: "", reasoning: "", tokens: 0, mark, model: name });
  setRunning(new AbortController());
  box.focus({ preventScroll: true });
  get("chat").scrollIntoView({ block: "nearest" });
  try {
    await readReply(messages, reply);
  } catch (error) {
    explain(error, question, rest && box.value.startsWith(rest) ? "" : PARAGRAPH);
  }
  setRunning(null);
}

get("ask").onsubmit = (event) => {
  event.preventDefault();
  if (!running && box.value.trim()) sendBeginning(box.value);
};

box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  get("ask").requestSubmit();
};

// The offer's numbers are about the text as it was refused.
box.oninput = withdrawOffer;

get("stop").onclick = () => running.abort();

get("clear").onclick = () => {
  removeTurns(0);
  notify();
  setRunning(null);
};

// A phone may discard a hidden tab without a `pagehide`.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);

const stored = storedChat.read();
stored?.turns.forEach(addTurn);
box.value = stored?.draft ?? "";
const wasReturned = stored?.isRunning && abandon("Cut off: the page was reloaded");
notify(wasReturned ? RETURNED : warnings(lastReport()));
showTurns();
