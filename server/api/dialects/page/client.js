// Requests to the server, and the form that asks for its API key.

import { get, setText } from "./elements.js";
import { storedKey } from "./storage.js";

// The server answered with an error. `details` is the body's `error` object.
export class Refusal extends Error {
  constructor(status, details = {}) {
    super(details.message ?? `The server answered with status ${status}.`);
    this.status = status;
    this.details = details;
  }
}

let key = storedKey.read();

export function onNewKey(listener) {
  get("unlock").onsubmit = (event) => {
    event.preventDefault();
    const typed = get("key").value.trim();
    // The server has no other keys, and `fetch` throws on most other characters in a header.
    const isPossible = /^[ -~]+$/.test(typed);
    setText(get("key-problem"), isPossible ? "" : "A key has only ASCII letters, digits and punctuation.");
    key = isPossible ? typed : null;
    storedKey.write(key);
    get("key").value = "";
    listener();
  };
}

export async function call(path, options) {
  const sent = key;
  const response = await fetch(path, { ...options, headers: sent ? { Authorization: `Bearer ${sent}` } : {} });
  if (sent === key) {
    get("unlock").hidden = response.status !== 401;
    if (response.status === 401 && sent) setText(get("key-problem"), "The server did not accept that key.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error);
}

// The objects of a stream of server-sent events.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", chunk; !(chunk = await reader.read()).done; ) {
    const whole = (pending + chunk.value).split("\n\n");
    pending = whole.pop();
    yield* whole.filter((event) => event.startsWith("data: {")).map((event) => JSON.parse(event.slice(6)));
  }
}
