// The chat's turns on the screen, and the meter of the window. A turn has `role` and `content`. A reply also has
// `reasoning`, `mark` (why it is not whole), `model` where there is a choice, and the server's report: `context`,
// `warnings` and `tokens`, which is an estimate unless `isCounted`.

import { bar, count, get, make, setText } from "./elements.js";

// In the order of the request's messages, so the server's positions index it.
export const turns = [];

const list = get("turns");
let servedWindow = null;
let isFollowing = true;
let lastTop = 0;

// Only a move upwards ends the following: the end also goes out of sight when text is added or the list shrinks.
function noteScroll() {
  const isAtEnd = list.scrollHeight - list.clientHeight - list.scrollTop < 2;
  isFollowing = isAtEnd || (isFollowing && list.scrollTop >= lastTop);
  lastTop = list.scrollTop;
}

function follow() {
  if (isFollowing) list.scrollTop = list.scrollHeight;
  lastTop = list.scrollTop;
}

list.onscroll = noteScroll;
new ResizeObserver(follow).observe(list);

export function addTurn(turn) {
  const reasoning = make("details", "", make("summary", "", "Reasoning"), make("div", "reasoning", ""));
  reasoning.open = true;
  turns.push(turn);
  list.append(make("li", turn.role, make("div", "label"), reasoning, make("div", "text", ""), make("div", "mark")));
  isFollowing = true;
  lastTop = 0;
  return turn;
}

export function removeTurns(start) {
  turns.splice(start);
  while (list.children.length > turns.length) list.lastChild.remove();
}

// A turn only grows, and appending to its text node keeps a selection in it.
function extend({ firstChild: node }, text) {
  if (text.length > node.length) node.appendData(text.slice(node.length));
}

export function showTurns() {
  noteScroll();
  const dropped = new Set(lastReport()?.context.truncation?.dropped_messages);
  turns.forEach((turn, position) => {
    const [label, reasoning, text, mark] = list.children[position].children;
    list.children[position].classList.toggle("dropped", dropped.has(position));
    setText(label, dropped.has(position) ? "Dropped from the prompt" : (turn.model ?? ""));
    reasoning.hidden = !turn.reasoning;
    extend(reasoning.lastChild, turn.reasoning ?? "");
    extend(text, turn.content);
    setText(mark, turn.mark ?? "");
  });
  showMeter();
  follow();
}

export const lastReport = () => turns.findLast((turn) => turn.context);

export function setWindow(tokens) {
  if (servedWindow === tokens) return;
  servedWindow = tokens;
  showMeter();
}

function showMeter() {
  const { context, tokens, isCounted } = lastReport() ?? { tokens: 0, isCounted: true };
  const total = context?.window ?? servedWindow;
  const about = isCounted ? "" : " about";
  const shares = { prompt: context?.prompt_tokens ?? 0, [`reply${about}`]: tokens };
  get("meter").replaceChildren(...(total ? bar(total, shares, `room left${about}`, count) : []));
  if (servedWindow && total !== servedWindow) {
    const change = `The last reply had a window of ${count(total)} tokens. The next has ${count(servedWindow)}.`;
    get("meter").append(make("p", "note", change));
  }
}
