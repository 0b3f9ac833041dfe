// One side of a turn: an answer with its reasoning, tool calls, status and buttons.
import { answerOf } from "./chat.js";
import { copyButton, element, followEnd, iconButton, setText } from "./dom.js";
import { CodeBlock, MarkdownView } from "./markdown.js";

const STATE_NOTES = { length: "Cut off at the token limit", stopped: "Stopped", interrupted: "Interrupted" };

export function statusOf({ state, steps }) {
  const { tokens = 0, rate = 0 } = steps.at(-1) ?? {};
  const notes = [STATE_NOTES[state], tokens > 1 && `${tokens} tokens · ${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`];
  return notes.filter(Boolean).join(" · ");
}

function textOf({ steps }) {
  const parts = steps.flatMap(({ content, calls }) => [content, ...calls.map((c) => `${c.name}(${c.arguments})`)]);
  return parts.filter(Boolean).join("\n\n");
}

class CallView {
  #call = new CodeBlock();
  #result = new CodeBlock();
  input = element("textarea.json", { rows: 2, spellcheck: false, placeholder: "Type the tool's result" });
  root = element("div.call", {}, this.#call.root, this.#result.root, this.input);

  show(call, takesResult) {
    this.#call.show(`Tool call: ${call.name}`, call.arguments);
    this.#result.show("Result", call.result ?? "");
    this.#result.root.hidden = takesResult || call.result === undefined;
    this.input.ariaLabel = `Result of ${call.name}`;
    this.input.defaultValue = call.result ?? "";
    this.input.hidden = !takesResult;
  }
}

class StepView {
  #thought = element("div.plain", { dir: "auto" });
  #reasoning = element("details.reasoning", {}, element("summary", {}, "Reasoning"), this.#thought);
  #wasThinking = false;
  #markdown = new MarkdownView();
  #json = new CodeBlock();
  calls = [];
  root = element("div.step", {}, this.#reasoning, this.#markdown.root, element("div.structured", {}, this.#json.root));

  show({ reasoning, content, isJson, calls }, takesResults) {
    setText(this.#thought, reasoning);
    this.#reasoning.hidden = !reasoning.trim();
    // The reasoning is open while it is all that there is. In between, the reader's choice holds.
    const isThinking = !content.trim() && calls.length === 0;
    if (isThinking !== this.#wasThinking) this.#reasoning.open = this.#wasThinking = isThinking;

    this.#markdown.show(isJson ? "" : content);
    this.#json.show("json", isJson ? content : "");
    this.#json.root.parentElement.hidden = !isJson || !content;
    calls.forEach((call, i) => {
      if (!this.calls[i]) this.root.append((this.calls[i] = new CallView()).root);
      this.calls[i].show(call, takesResults);
    });
  }
}

/** Tells the style sheet each answer's height, which it needs to keep the shorter one in view. */
const heights = new ResizeObserver((entries) => {
  for (const { target } of entries) target.style.setProperty("--height", `${target.offsetHeight}px`);
});

export class AnswerView {
  #side;
  #answer = null;
  #steps = [];
  #model = element("h2.model");
  #body = element("div.body");
  #error = element("p.error");
  #status = element("span.status");
  #version = element("span");
  #copy = copyButton("Copy answer", () => textOf(this.#answer));
  #controls;

  /** `actions` has `regenerate()`, `showVersion(index)` and `sendResults(texts)`. */
  constructor(side, actions) {
    this.#side = side;
    const sendResults = () => actions.sendResults(this.#steps.at(-1).calls.map(({ input }) => input.value));
    const previous = iconButton("left", "Previous version", () => actions.showVersion(side.shown - 1));
    const next = iconButton("right", "Next version", () => actions.showVersion(side.shown + 1));
    const pager = element("span.versions", {}, previous, this.#version, next);
    const regenerate = iconButton("regenerate", "Regenerate", actions.regenerate);
    const send = element("button.primary", { type: "button", onclick: sendResults }, "Send results");
    this.#controls = { previous, next, pager, regenerate, send };
    const footer = element("footer", {}, this.#copy, regenerate, pager, this.#status);
    this.root = element("article.answer", {}, this.#model, this.#body, this.#error, send, footer);
    heights.observe(this.root);
  }

  /** Only an answer in the last turn can change, since later turns depend on the others. */
  show(isLastTurn) {
    const answer = answerOf(this.#side);
    if (answer !== this.#answer) this.#dropSteps(0);
    this.#dropSteps(answer.steps.length);
    this.#answer = answer;
    const isRunning = answer.state === "running";
    const takesResults = isLastTurn && !isRunning && answer.steps.at(-1)?.calls.length > 0;
    if (this.root.ariaBusy === "true") followEnd(this.#body, () => this.#showSteps(takesResults));
    else this.#showSteps(takesResults);
    this.root.ariaBusy = String(isRunning);
    this.root.ariaLabel = `Answer of ${answer.model}`;
    setText(this.#model, answer.model);
    setText(this.#error, answer.error);
    setText(this.#status, statusOf(answer));
    this.#copy.ariaDisabled = String(!textOf(answer));

    const { previous, next, pager, regenerate, send } = this.#controls;
    const { shown, versions } = this.#side;
    send.hidden = !takesResults;
    regenerate.hidden = !isLastTurn;
    regenerate.ariaDisabled = String(isRunning);
    pager.hidden = !isLastTurn || versions.length === 1;
    previous.ariaDisabled = String(isRunning || shown === 0);
    next.ariaDisabled = String(isRunning || shown === versions.length - 1);
    setText(this.#version, `${shown + 1} / ${versions.length}`);
  }

  remove() {
    heights.unobserve(this.root);
  }

  #showSteps(takesResults) {
    const { steps } = this.#answer;
    steps.forEach((step, i) => {
      if (!this.#steps[i]) this.#body.append((this.#steps[i] = new StepView()).root);
      this.#steps[i].show(step, takesResults && i === steps.length - 1);
    });
  }

  #dropSteps(first) {
    for (const { root } of this.#steps.splice(first)) root.remove();
  }
}
