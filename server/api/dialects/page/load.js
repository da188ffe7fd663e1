// The live figures, from `metrics`. A speed is the difference between two readings.

import { bar, count, get, make } from "./elements.js";

let previous = null;

// `run` tells one run of a model from another, whose counters start again.
export function showLoad(metrics, run) {
  const lines = [...metrics.matchAll(/^\w+:(\w+) (.+)$/gm)];
  const now = { ...Object.fromEntries(lines.map(([, name, value]) => [name, Number(value)])), run };
  now.seconds = performance.now() / 1000;
  const rate = (name) => {
    if (previous?.run !== run || now[name] < previous[name]) return NaN;
    return (now[name] - previous[name]) / (now.seconds - previous.seconds);
  };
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
  const figure = ([name, value]) =>
    make("div", "", make("dt", "", name), make("dd", "", Number.isFinite(value) ? count(value) : "–"));
  get("figures").replaceChildren(...Object.entries(figures).map(figure));
  previous = now;
}

export function showNoLoad(reason) {
  previous = null;
  get("cache").replaceChildren(make("p", "", reason));
  get("figures").replaceChildren();
}
