// Shows untrusted Markdown. marked (https://marked.js.org) only tokenizes it, and the elements are
// built here from a fixed list, so the text cannot choose a tag or an attribute. HTML stays text,
// and an image becomes a link, so showing an answer makes no request.
import { copyButton, element, setText } from "./dom.js";

const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];
const ENTITY = /&#?\w{1,32};/g;
/** marked takes quadratic time on some texts. One that takes longer than this is shown plain. */
const MAX_PARSE_MS = 1000;
const MAX_TABLE_CELLS = 20_000;

let deadline = 0;

/** As one of marked's rules, it matches nothing, since it returns undefined. */
function checkDeadline() {
  if (performance.now() > deadline) throw new RangeError("parsing takes too long");
}

/** Short rows are padded, so a small text can describe a huge table. False selects marked's own rule. */
function checkTableSize(source) {
  const columns = /^.*\n([-:| \t]+)\n/.exec(source)?.[1].split("|").length ?? 0;
  if (columns > 1 && columns * source.split("\n\n", 1)[0].split("\n").length > MAX_TABLE_CELLS)
    throw new RangeError("a table is too large");
  return false;
}

/** marked takes a code block that is still open for a paragraph, unless a line break ends the text. */
function openCodeBlock(source) {
  if (source.endsWith("\n") || !/^ {0,3}(```|~~~)/.test(source)) return false;
  const token = marked.Tokenizer.prototype.fences.call(this, `${source}\n`);
  return token && { ...token, raw: token.raw.slice(0, source.length) };
}

marked.use({
  breaks: true,
  mangle: false,
  tokenizer: {
    // marked tries `space` before every block, and `tag`, its rule for inline HTML, before every span.
    space: () => checkDeadline() ?? false,
    tag: checkDeadline,
    fences: openCodeBlock,
    html: () => undefined,
    table: checkTableSize,
  },
});

/** The only policy that the Content-Security-Policy allows. It passes nothing but an entity. */
const entityRules = { createHTML: (text) => text.match(ENTITY)[0] };
const entityPolicy = window.trustedTypes?.createPolicy("entity", entityRules) ?? entityRules;
const entityReader = document.createElement("textarea");

function decodeEntities(text) {
  return text.replace(ENTITY, (entity) => {
    entityReader.innerHTML = entityPolicy.createHTML(entity);
    return entityReader.value;
  });
}

export class CodeBlock {
  #code = element("code");
  #label = element("span");
  root = element(
    "div.code",
    {},
    element("div.caption", {}, this.#label, copyButton("Copy code", () => this.#code.textContent)),
    element("pre", { tabIndex: 0, dir: "ltr" }, this.#code),
  );

  show(label, text) {
    setText(this.#label, label);
    setText(this.#code, text);
    return this;
  }
}

/** Returns null unless `href` is an absolute address with a harmless protocol. */
function safeAddress(href) {
  try {
    const url = new URL(decodeEntities(href));
    return LINK_PROTOCOLS.includes(url.protocol) ? url.href : null;
  } catch {
    return null;
  }
}

function link(token, ...label) {
  const href = safeAddress(token.href);
  if (!href) return token.raw;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...label);
}

function codeSpan({ raw }) {
  const text = raw.replace(/^`+|`+$/g, "").replaceAll("\n", " ");
  const isPadded = text.startsWith(" ") && text.endsWith(" ") && text.trim();
  return element("code", {}, isPadded ? text.slice(1, -1) : text);
}

function listItem({ task, checked, tokens }) {
  const box = task && element("input", { type: "checkbox", checked, disabled: true, ariaLabel: "Done" });
  return element("li", {}, box || "", render(tokens));
}

function table({ header, rows, align }) {
  const row = (tag, cells) =>
    element("tr", {}, ...cells.map(({ tokens }, i) => element(`${tag}.${align[i] ?? "start"}`, {}, render(tokens))));
  const head = element("thead", {}, row("th", header));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("div.table", { tabIndex: 0 }, element("table", {}, head, body));
}

const wrapIn = (tag) => (token) => element(tag, {}, render(token.tokens));
const languageOf = ({ lang }) => lang?.split(/\s/)[0] || "text";

/** What each type of token becomes. Any other type is shown as its source text. */
const RENDERERS = {
  blockquote: wrapIn("blockquote"),
  br: () => element("br"),
  code: (token) => new CodeBlock().show(languageOf(token), token.text).root,
  codespan: codeSpan,
  def: () => "",
  del: wrapIn("del"),
  em: wrapIn("em"),
  escape: ({ raw }) => raw.slice(1),
  // The page's own headings have the first two levels.
  heading: ({ depth, tokens }) => element(`h${Math.min(depth + 2, 6)}`, {}, render(tokens)),
  hr: () => element("hr"),
  image: (token) => link(token, `Image: ${decodeEntities(token.text || token.href)}`),
  link: (token) => link(token, render(token.tokens)),
  list: ({ ordered, start, items }) => element(ordered ? "ol" : "ul", ordered ? { start } : {}, ...items.map(listItem)),
  paragraph: wrapIn("p"),
  space: () => "",
  strong: wrapIn("strong"),
  table,
  // A text token with children is a paragraph of a list item.
  text: (token) => (token.tokens ? wrapIn("p")(token) : decodeEntities(token.raw)),
};

function render(tokens) {
  checkDeadline();
  const fragment = new DocumentFragment();
  for (const token of tokens) fragment.append(RENDERERS[token.type]?.(token) ?? token.raw);
  return fragment;
}

/** A text that may grow. Unchanged blocks keep their elements, and so the reader's selection. */
export class MarkdownView {
  root = element("div.markdown", { dir: "auto" });
  #text = "";
  #isPlain = false;
  /** For each child of `root`, its token as JSON, and its CodeBlock if it is one. */
  #blocks = [];

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    try {
      deadline = performance.now() + MAX_PARSE_MS;
      if (!this.#isPlain) this.#showBlocks(marked.lexer(text).filter(({ type }) => type !== "space"));
    } catch {
      // The text is beyond the limits above, or is nested too deeply for the stack.
      this.#isPlain = true;
    }
    if (this.#isPlain) this.root.replaceChildren(element("p.plain", {}, text));
  }

  #showBlocks(tokens) {
    tokens.forEach((token, i) => {
      const block = (this.#blocks[i] ??= {});
      const json = JSON.stringify(token);
      if (block.json === json) return;
      block.json = json;
      // A growing code block keeps its elements, so that it can be scrolled and copied meanwhile.
      block.code = token.type === "code" && (block.code || new CodeBlock()).show(languageOf(token), token.text);
      const [fresh, old] = [block.code ? block.code.root : render([token]), this.root.childNodes[i]];
      if (!old) this.root.append(fresh);
      else if (old !== fresh) old.replaceWith(fresh);
    });
    this.#blocks.length = tokens.length;
    while (this.root.childNodes.length > tokens.length) this.root.lastChild.remove();
  }
}
