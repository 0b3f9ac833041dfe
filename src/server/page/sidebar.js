// The list of chats, and the warning about those that the browser could not save.
import { titleOf } from "./chat.js";
import { byId, element, iconButton, setText } from "./dom.js";

/** What the list shows now. Rebuilding an unchanged list would drop the focus. */
let listed = "";

function showList(store, current, onDelete) {
  const rows = store.newestFirst().map((chat) => ({
    id: chat.id,
    title: titleOf(chat),
    isCurrent: chat === current,
    isUnsaved: store.unsaved.has(chat),
  }));
  if (listed === JSON.stringify(rows)) return;
  listed = JSON.stringify(rows);
  const items = rows.map(({ id, title, isCurrent, isUnsaved }) =>
    element(
      "li",
      {},
      element("a", { href: `#${id}`, title, dir: "auto", ariaCurrent: isCurrent ? "page" : null }, title),
      isUnsaved ? element("span.error", {}, "Not saved") : "",
      iconButton("delete", `Delete chat: ${title}`, () => onDelete(store.chats.get(id))),
    ),
  );
  byId("chats").replaceChildren(...items);
}

function unsavedWarning({ unsaved }, current) {
  if (unsaved.size === 0) return "";
  const reason = unsaved.get(current) ?? [...unsaved.values()][0];
  const which = unsaved.has(current) ? "this chat" : "the chats that are marked in the list";
  const cure = reason.endsWith("full") ? "Delete other chats, or download" : "Download";
  return `The browser has not saved ${which}, because ${reason}. ${cure} what you need before you leave.`;
}

export function showChats(store, current, onDelete) {
  showList(store, current, onDelete);
  byId("unsaved").hidden = store.unsaved.size === 0;
  setText(byId("unsaved"), unsavedWarning(store, current));
  byId("unreadable").hidden = store.unreadable === 0;
  setText(byId("unreadable"), `Stored chats that could not be read: ${store.unreadable}`);
}

export function offerUndo(chat, undo) {
  setText(byId("deleted").firstElementChild, `Deleted “${titleOf(chat)}”`);
  byId("deleted").hidden = false;
  byId("undo").focus();
  byId("undo").onclick = () => {
    byId("deleted").hidden = true;
    undo();
  };
}

/** On a narrow screen, the sidebar is a popover. */
export function closeSidebar() {
  byId("sidebar").togglePopover?.(false);
}
