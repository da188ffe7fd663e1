// Which model the page is about. A server with a single model lists it without a status.

import { get, make, setText } from "./elements.js";
import { storedModel } from "./storage.js";

let wanted = storedModel.read();

const chats = (model) => model.capabilities?.includes("completion") ?? true;

export const isLoaded = (model) => (model.status?.value ?? "loaded") === "loaded";

function describe(model) {
  const state = model.status?.value === "unloaded" ? [] : [model.status?.value ?? "loaded"];
  const notes = [...(chats(model) ? [] : model.capabilities), ...state];
  return notes.length ? `${model.id} (${notes.join(", ")})` : model.id;
}

// Returns the chosen model, if there is any.
export function showModels(models) {
  const picker = get("picker");
  const named = (id) => models.find((model) => model.id === id);
  const usable = models.filter((model) => chats(model) && model.status?.value !== "failed");
  const chosen = named(wanted) ?? named(picker.value) ?? usable.find(isLoaded) ?? usable[0] ?? models[0];
  // The options are changed in place, because replacing them would close an open list.
  picker.length = Math.min(picker.length, models.length);
  models.forEach((model, index) => {
    const option = picker.options[index] ?? picker.appendChild(make("option", ""));
    if (option.value !== model.id) option.value = model.id;
    setText(option, describe(model));
  });
  if (chosen && picker.value !== chosen.id) picker.value = chosen.id;
  picker.hidden = models.length < 2;
  setText(get("model"), models.length === 1 ? chosen.id : "");
  get("no-models").hidden = models.length > 0;
  return chosen;
}

export function onPick(listener) {
  get("picker").onchange = () => {
    wanted = get("picker").value;
    storedModel.write(wanted);
    listener(wanted);
  };
}
