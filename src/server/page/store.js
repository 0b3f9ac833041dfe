// Keeps chats in localStorage, each under its own key, so that tabs do not overwrite each other's.
// A chat that cannot be written stays in memory, and is listed in `unsaved`.
import { DEFAULT_SETTINGS, isRunning, lastAnswers, newId } from "./chat.js";

const PREFIX = "kbit.chat.";

const STEP_SHAPE = { reasoning: "", content: "", tokens: 0, rate: 0, calls: [{ name: "", arguments: "" }] };
const SIDE_SHAPE = { shown: 0, versions: [{ model: "", state: "", error: "", steps: [STEP_SHAPE] }] };
const CHAT_SHAPE = {
  updated: 0,
  models: [""],
  settings: DEFAULT_SETTINGS,
  turns: [{ question: "", sides: [SIDE_SHAPE] }],
};

function hasShape(value, shape) {
  if (Array.isArray(shape)) return Array.isArray(value) && value.every((item) => hasShape(item, shape[0]));
  if (typeof shape !== "object") return typeof value === typeof shape;
  return Object.keys(shape).every((key) => hasShape(value?.[key], shape[key]));
}

/** Returns null if the text is not a chat. */
function parseChat(id, text) {
  try {
    const chat = { ...JSON.parse(text), id };
    const isAnswered = ({ sides }) => sides.length > 0 && sides.every(({ versions, shown }) => versions[shown]);
    if (!hasShape(chat, CHAT_SHAPE) || !chat.turns.every(isAnswered)) return null;
    for (const answer of lastAnswers(chat)) if (answer.state === "running") answer.state = "interrupted";
    return chat;
  } catch {
    return null;
  }
}

export class Store {
  /** The chats, by id. */
  chats = new Map();
  /** For each chat whose last save failed, the reason. */
  unsaved = new Map();
  /** How many stored chats could not be read. They are left as they are. */
  unreadable = 0;
  /** Each chat's stored text, as this tab last saw it. */
  #seen = new Map();

  /** `onChange` is called when another tab has changed a chat. */
  constructor(onChange) {
    try {
      for (const [key, text] of Object.entries(localStorage)) this.#read(key, text);
    } catch {
      // Storage is disabled, which the first save reports.
    }
    addEventListener("storage", ({ key, newValue }) => {
      if (key === null) for (const chat of this.chats.values()) this.unsaved.set(chat, "its storage was cleared");
      else this.#read(key, newValue);
      onChange();
    });
  }

  #read(key, text, isChangedHere = false) {
    if (!key.startsWith(PREFIX)) return;
    const id = key.slice(PREFIX.length);
    const known = this.chats.get(id);
    this.chats.delete(id);
    // If this tab has changed the chat too, both versions are kept.
    if (known && (isChangedHere || isRunning(known) || this.unsaved.has(known)))
      this.save(Object.assign(known, { id: newId() }));
    if (text === null) return;
    this.#seen.set(id, text);
    const chat = parseChat(id, text);
    if (chat) this.chats.set(id, chat);
    else this.unreadable += 1;
  }

  newestFirst() {
    return [...this.chats.values()].sort((a, b) => b.updated - a.updated);
  }

  has(chat) {
    return this.chats.get(chat.id) === chat;
  }

  save(chat) {
    this.chats.set(chat.id, chat);
    try {
      const [key, text] = [PREFIX + chat.id, JSON.stringify(chat)];
      // A suspended tab misses the events of other tabs' changes.
      const stored = localStorage.getItem(key);
      if (stored !== null && stored !== this.#seen.get(chat.id)) return this.#read(key, stored, true);
      localStorage.setItem(key, text);
      this.#seen.set(chat.id, text);
      this.unsaved.delete(chat);
    } catch ({ name }) {
      this.unsaved.set(chat, name === "QuotaExceededError" ? "its storage is full" : "its storage is disabled");
    }
  }

  remove(chat) {
    this.chats.delete(chat.id);
    this.unsaved.delete(chat);
    try {
      localStorage.removeItem(PREFIX + chat.id);
    } catch {
      // Disabled storage holds nothing.
    }
    for (const waiting of [...this.unsaved.keys()]) this.save(waiting);
  }
}
