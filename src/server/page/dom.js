// Helpers that build the page. Strings become text nodes, and are never parsed as HTML.

export const byId = (id) => document.getElementById(id);

/** `element("p.hint", {title: "x"}, "text")` makes `<p class="hint" title="x">text</p>`. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (classes.length > 0) made.classList.add(...classes);
  made.append(...children);
  return made;
}

/** Leaves an unchanged text alone, which keeps the reader's selection and does not repeat an alert. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.ariaHidden = "true";
  use.setAttribute("href", `#icon-${name}`);
  svg.append(use);
  return svg;
}

/** Set `ariaDisabled` to disable the button. Unlike `disabled`, that lets it keep the focus. */
export function iconButton(name, label, action) {
  const button = element("button.icon", { type: "button", title: label, ariaLabel: label }, icon(name));
  button.onclick = () => button.ariaDisabled !== "true" && action();
  return button;
}

/** Tells a screen reader. */
export function announce(text) {
  byId("announcer").textContent = text;
}

/** Unlike `navigator.clipboard`, this also works on a page that another machine serves over HTTP. */
function copy(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}

export function copyButton(label, textOf) {
  const button = iconButton("copy", label, async () => {
    const text = textOf();
    const written = navigator.clipboard?.writeText(text).then(() => true, () => false);
    const isCopied = (await written) || copy(text);
    announce(isCopied ? "Copied" : "The browser did not allow copying");
    button.replaceChildren(icon(isCopied ? "check" : "cross"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

/** Runs `change`, and follows the text down unless the reader has scrolled up. */
export function followEnd(scroller, change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

export function fitToText(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

/** Makes Enter call `action`. A touch keyboard has no Shift+Enter, so there it starts a new line. */
export function onEnter(textarea, action) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    action();
  });
}
