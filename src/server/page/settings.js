// The open chat's models, in the header, and its other settings, in a dialog.
import { DEFAULT_SETTINGS } from "./chat.js";
import { byId, element, setText } from "./dom.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const selects = [...byId("models").querySelectorAll("select")];
const NAMES = Object.keys(DEFAULT_SETTINGS);

/** The label that each setting has above the message field, while it is set. */
const LABELS = {
  system: () => "System message",
  temperature: (value) => `Temperature ${value}`,
  maxTokens: (value) => `Max tokens ${value}`,
  schema: () => "JSON schema",
  tools: () => "Tools",
};

function problemWithJson(text, opener, expected) {
  if (!text) return "";
  try {
    JSON.parse(text);
    return text.startsWith(opener) ? "" : `This must be ${expected}.`;
  } catch ({ message }) {
    return `This is not JSON: ${message}`;
  }
}

function validate() {
  const { schema, tools } = form.elements;
  schema.setCustomValidity(problemWithJson(schema.value.trim(), "{", "a JSON object"));
  tools.setCustomValidity(problemWithJson(tools.value.trim(), "[", "a JSON list of tools"));
}

function readSettings() {
  const valueOf = (name) => (name === "system" ? form.elements[name].value : form.elements[name].value.trim());
  return Object.fromEntries(NAMES.map((name) => [name, valueOf(name)]));
}

function openDialog(name = "system") {
  dialog.showModal();
  form.elements[name].focus();
}

/** Opens the dialog at the first invalid setting, if there is one. Returns whether all are valid. */
export function checkSettings() {
  validate();
  if (form.checkValidity()) return true;
  openDialog();
  return form.reportValidity();
}

/** With an adapter, it is compared with its base. */
export function defaultModels(served) {
  const adapter = served.find(({ parent }) => parent);
  return [adapter?.parent ?? served[0].id, adapter?.id ?? ""];
}

/** A chat's model that is no longer served stays selected, so that no other answers in its place. */
function showModels(models, served) {
  const ids = served.map(({ id }) => id);
  selects.forEach((select, side) => {
    const chosen = models[side] ?? "";
    const options = ids.map((id) => new Option(id, id));
    if (chosen && !ids.includes(chosen)) options.push(new Option(ids.length ? `${chosen} (not served)` : chosen, chosen));
    if (side === 1) options.push(new Option("No comparison", ""));
    // Replacing unchanged options would close the list while the user chooses.
    const isSame = options.length === select.length && options.every((option, i) => option.isEqualNode(select[i]));
    if (!isSame) select.replaceChildren(...options);
    select.value = chosen;
    select.parentElement.hidden = !chosen && ids.length <= side;
  });
  const [first, second] = models;
  const who = second ? `${first} and ${second} answer side by side, each with its own history.` : `${first} will answer.`;
  setText(byId("welcome").querySelector("p"), first ? who : "");
}

const chips = Object.fromEntries(
  NAMES.map((name) => [name, element("button", { type: "button", hidden: true, onclick: () => openDialog(name) })]),
);
byId("in-force").append(...Object.values(chips));

export function showSettings({ models, settings }, served) {
  showModels(models, served);
  for (const name of NAMES) {
    if (!dialog.open) form.elements[name].value = settings[name];
    chips[name].hidden = !settings[name];
    setText(chips[name], LABELS[name](settings[name]));
  }
  validate();
}

/** `onChange` gets the chat's changed members. Invalid text is passed on too, so that it is kept. */
export function watchSettings(onChange) {
  byId("show-settings").onclick = () => openDialog();
  byId("models").onchange = () => onChange({ models: selects.map(({ value }) => value) });
  form.oninput = () => onChange({ settings: readSettings() });
}
