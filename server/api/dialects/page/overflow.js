// The refusal of a message that is too long for the window even alone, and the offer to send its beginning.

import { count, make } from "./elements.js";

// The server's own trimming also leaves a quarter of the window for the reply.
const PROMPT_SHARE = 0.75;
const QUOTED = 24;

// The page has no tokenizer, so this takes the tokens to be spread evenly. If it is wrong, the next refusal cuts more.
function beginning(text, most) {
  const cut = new Intl.Segmenter().segment(text).containing(Math.floor(most)).index;
  const wordStart = Math.max(text.lastIndexOf(" ", cut - 1), text.lastIndexOf("\n", cut - 1)) + 1;
  return text.slice(0, wordStart > cut * 0.8 ? Math.min(wordStart, cut) : cut);
}

// Returns the notice's contents. `details` counts the `earlier` turns too. If the offer is taken, `send` is given the
// beginning of `message`.
export function describeOverflow(details, earlier, message, send) {
  const { n_prompt_tokens: tokens, n_ctx: window, n_prompt_tokens_is_lower_bound: isBound } = details;
  const limit = { memory: " (limited by memory)", flag: " (set by --ctx)" }[details.limited_by] ?? "";
  const prompt = `${earlier.length ? "With the chat so far it" : "It"} makes a prompt of${isBound ? " at least" : ""}`;
  const facts =
    `This message is too long for the window of ${count(window)} tokens${limit}. ` +
    `${prompt} ${count(tokens)} tokens. Nothing was dropped, and it is back in the box.`;
  const characters = earlier.reduce((sum, turn) => sum + turn.content.length, message.length);
  const head = beginning(message, Math.min((characters * window) / tokens, message.length) * PROMPT_SHARE);
  if (!head.trim()) return [facts];
  const rest = [...message.slice(head.length)];
  const quote = rest.slice(0, QUOTED).join("") + (rest.length > QUOTED ? "…" : "");
  const cut = ` Trimming leaves its last ${count(rest.length)} characters in the box, unsent, from “${quote}”.`;
  const turns = earlier.length ? " Earlier turns that no longer fit are dropped from the prompt, and marked." : "";
  const button = make("button", "", `Trim, and send the first ${count([...head].length)} characters`);
  button.onclick = () => send(head);
  return [facts, make("span", "offer", cut, turns, button)];
}
