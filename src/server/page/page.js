// The chat page's entry point. It holds the state, and turns the user's actions into changes of it.
import { statusOf } from "./answer.js";
import { KeyError, listModels } from "./api.js";
import { answerOf, generate, isRunning, newAnswer, newChat, newSeed, stop, titleOf } from "./chat.js";
import { announce, byId, element, fitToText, followEnd, onEnter, setText } from "./dom.js";
import { checkSettings, defaultModels, showSettings, watchSettings } from "./settings.js";
import { closeSidebar, offerUndo, showChats } from "./sidebar.js";
import { Store } from "./store.js";
import { Transcript } from "./transcript.js";

const store = new Store(() => open(store.chats.get(chat.id) ?? (chat.turns.length > 0 ? blankChat() : chat)));
const transcript = new Transcript({ edit, regenerate, showVersion, sendResults });
const message = byId("message");
/** The server's models. The list is empty until the page has connected. */
let served = [];
/** The open chat. It enters the store with its first turn. */
let chat = store.chats.get(location.hash.slice(1)) ?? newChat();

function show() {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  showChats(store, chat, remove);
  showSettings(chat, served);
  transcript.show(chat);
  document.title = chat.turns.length > 0 ? `${titleOf(chat)} · kbit` : "kbit";
  setText(byId("title"), titleOf(chat));
  byId("download").hidden = chat.turns.length === 0;
  byId("send").disabled = served.length === 0;
  byId("send").hidden = isRunning(chat);
  byId("stop").hidden = !isRunning(chat);
  if (hadFocus) byId(isRunning(chat) ? "stop" : "send").focus();
}

/** Laying out the page for every token would be too slow, so updates take a fifth of the time at most. */
const progress = { timer: null, delay: 50 };

function showProgress() {
  progress.timer ??= setTimeout(() => {
    const started = performance.now();
    progress.timer = null;
    transcript.showProgress(chat);
    progress.delay = Math.max(50, 4 * (performance.now() - started));
  }, progress.delay);
}

/** The address names the open chat, so that a reload returns to it. */
function open(next) {
  chat = next;
  history.replaceState(null, "", chat.turns.length > 0 ? `#${chat.id}` : location.pathname);
  show();
}

/** A new chat has the open one's settings, and its models if they are still served. */
function blankChat() {
  const areServed = chat.models.every((model) => !model || served.some(({ id }) => id === model));
  const models = areServed || served.length === 0 ? chat.models : defaultModels(served);
  return newChat({ models, settings: chat.settings });
}

function saveAndShow() {
  if (chat.turns.length > 0) store.save(chat);
  open(chat);
}

async function answerSide(owner, side, seed) {
  const answer = answerOf(owner.turns.at(-1).sides[side]);
  await generate(owner, side, seed, showProgress).catch((failure) => {
    if (failure instanceof KeyError) showConnectionFailure(failure);
  });
  // The chat may have been deleted meanwhile.
  if (store.has(owner)) store.save(owner);
  if (owner === chat) announce(`${answer.model}: ${answer.error || `the answer has ended. ${statusOf(answer)}`}`);
  open(chat);
}

/** The sides share a seed, so that their answers differ only by the models' weights. */
function answerSides(sides) {
  const seed = newSeed();
  for (const side of sides) answerSide(chat, side, seed);
  chat.updated = Date.now();
  announce("Answering");
  saveAndShow();
}

const canAsk = (question) => question.trim() && served.length > 0 && !isRunning(chat) && checkSettings();

function ask(question) {
  const sides = chat.models.filter(Boolean).map((model) => ({ versions: [newAnswer(model)], shown: 0 }));
  chat.turns.push({ question, sides });
  answerSides(sides.keys());
}

/** Editing an earlier question branches into a new chat, so that the later turns are kept. */
function edit(index, question) {
  if (!canAsk(question)) return;
  if (index === chat.turns.length - 1) chat.turns.pop();
  else chat = newChat({ ...chat, turns: chat.turns.slice(0, index) });
  ask(question);
  message.focus();
}

function regenerate(index) {
  if (!checkSettings()) return;
  const side = chat.turns.at(-1).sides[index];
  side.shown = side.versions.push(newAnswer(chat.models[index] || answerOf(side).model)) - 1;
  answerSides([index]);
}

function showVersion(index, version) {
  chat.turns.at(-1).sides[index].shown = version;
  saveAndShow();
}

function sendResults(index, results) {
  if (!checkSettings()) return;
  const { calls } = answerOf(chat.turns.at(-1).sides[index]).steps.at(-1);
  calls.forEach((call, i) => (call.result = results[i]));
  answerSides([index]);
  message.focus();
}

function remove(removed) {
  stop(removed);
  store.remove(removed);
  open(removed === chat ? blankChat() : chat);
  offerUndo(removed, () => {
    store.save(removed);
    open(removed);
    byId("chats").querySelector("[aria-current]").focus();
  });
}

function download() {
  const href = URL.createObjectURL(new Blob([JSON.stringify(chat, null, 2)], { type: "application/json" }));
  element("a", { href, download: `chat-${chat.id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function showConnectionFailure(failure) {
  byId("connect").hidden = false;
  setText(byId("connect").querySelector("p"), failure.message);
  byId("key").hidden = !(failure instanceof KeyError);
  byId("key").focus();
}

async function connect() {
  try {
    served = await listModels();
  } catch (failure) {
    return showConnectionFailure(failure);
  }
  if (!chat.models[0]) chat.models = defaultModels(served);
  if (!byId("connect").hidden) message.focus();
  byId("connect").hidden = true;
  show();
}

function submitMessage() {
  const question = message.value;
  if (!canAsk(question)) return;
  message.value = "";
  fitToText(message);
  ask(question);
}

function saveRunningChats() {
  for (const running of store.newestFirst().filter(isRunning)) store.save(running);
}

function onSubmit(id, action) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

onSubmit("connect", connect);
onSubmit("ask", submitMessage);
onEnter(message, submitMessage);
message.oninput = () => followEnd(byId("log"), () => fitToText(message));
byId("stop").onclick = () => stop(chat);
byId("download").onclick = download;
byId("new-chat").onclick = () => {
  closeSidebar();
  open(blankChat());
  message.focus();
};
byId("chats").onclick = ({ target }) => target.matches("a") && closeSidebar();
watchSettings((changes) => {
  Object.assign(chat, changes);
  saveAndShow();
});
addEventListener("hashchange", () => {
  open(store.chats.get(location.hash.slice(1)) ?? blankChat());
  byId("log").focus();
});
addEventListener("keydown", ({ key, isComposing, target }) => {
  if (key === "Escape" && !isComposing && !target.closest("dialog, nav")) stop(chat);
});
// A phone may discard a hidden page without any further event.
document.addEventListener("visibilitychange", saveRunningChats);
addEventListener("beforeunload", (event) => {
  saveRunningChats();
  if (store.unsaved.size > 0) event.preventDefault();
});
show();
connect();
