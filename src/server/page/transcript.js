// The open chat's turns: each question, which can be edited, and its answers.
import { AnswerView } from "./answer.js";
import { isRunning } from "./chat.js";
import { byId, copyButton, element, fitToText, followEnd, iconButton, onEnter, setText } from "./dom.js";

class TurnView {
  #question;
  #editor;
  #edit = iconButton("edit", "Edit message", () => this.#setEditing(true));
  #input = element("textarea", { ariaLabel: "Edited message", dir: "auto", rows: 1 });
  #submit = element("button.primary");
  #answers;

  constructor(turn, index, actions) {
    this.turn = turn;
    this.#question = element(
      "div.asked",
      {},
      element("h2.unseen", {}, "You"),
      element("div.question.plain", { dir: "auto" }, turn.question),
      element("div.tools", {}, copyButton("Copy message", () => turn.question), this.#edit),
    );

    const cancel = element("button", { type: "button", onclick: () => this.#setEditing(false) }, "Cancel");
    this.#editor = element("form.editor", { hidden: true }, this.#input, element("div.buttons", {}, cancel, this.#submit));
    this.#editor.onsubmit = (event) => {
      event.preventDefault();
      actions.edit(index, this.#input.value);
    };
    this.#editor.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      this.#setEditing(false);
    };
    this.#input.oninput = () => fitToText(this.#input);
    onEnter(this.#input, () => this.#submit.click());

    this.#answers = turn.sides.map(
      (side, i) =>
        new AnswerView(side, {
          regenerate: () => actions.regenerate(i),
          showVersion: (version) => actions.showVersion(i, version),
          sendResults: (results) => actions.sendResults(i, results),
        }),
    );
    const row = element("div.answers", {}, ...this.#answers.map(({ root }) => root));
    this.root = element(turn.sides.length > 1 ? "div.turn.compared" : "div.turn", {}, this.#question, this.#editor, row);
  }

  #setEditing(isEditing) {
    this.#question.hidden = isEditing;
    this.#editor.hidden = !isEditing;
    this.#input.value = this.turn.question;
    fitToText(this.#input);
    (isEditing ? this.#input : this.#edit).focus();
  }

  show(isLast, isChatRunning) {
    setText(this.#submit, isLast ? "Send" : "Send in a new chat");
    this.#submit.disabled = isChatRunning;
    for (const answer of this.#answers) answer.show(isLast);
  }

  remove() {
    for (const answer of this.#answers) answer.remove();
    this.root.remove();
  }
}

export class Transcript {
  #views = [];
  #actions;

  /** `actions` has `edit(turn, text)`, and AnswerView's actions with the side's index first. */
  constructor(actions) {
    this.#actions = actions;
  }

  show(chat) {
    const stale = this.#views.findIndex(({ turn }, i) => turn !== chat.turns[i]);
    if (stale >= 0) for (const view of this.#views.splice(stale)) view.remove();
    const hasNewTurns = this.#views.length < chat.turns.length;
    byId("welcome").hidden = chat.turns.length > 0;
    followEnd(byId("log"), () =>
      chat.turns.forEach((turn, i) => {
        if (!this.#views[i]) byId("turns").append((this.#views[i] = new TurnView(turn, i, this.#actions)).root);
        this.#views[i].show(i === chat.turns.length - 1, isRunning(chat));
      }),
    );
    if (hasNewTurns) byId("log").scrollTop = byId("log").scrollHeight;
  }

  /** Shows only the last turn, which is the one that streams. */
  showProgress(chat) {
    followEnd(byId("log"), () => this.#views.at(-1)?.show(true, isRunning(chat)));
  }
}
