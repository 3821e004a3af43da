// Building elements. Strings become text nodes, and nothing here parses markup, so names and errors stay text.

/** @typedef {Record<string, string | number>} Attributes */

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {(Node | string)[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @type {(tag: string, attributes?: Attributes, ...children: (Node | string)[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: (Node | string)[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(label: string, className: string, act: () => void, key?: string) => HTMLElement} */
export function button(label, className, act, key = label) {
  const made = html("button", { type: "button", class: className, "data-key": key }, label);
  made.addEventListener("click", act);
  return made;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * Leaves the parent alone if it would look the same, and else keeps the focus on the button with the same key, or near
 * it. So a refresh takes away neither the keyboard's place nor a selection.
 * @param {HTMLElement} parent
 * @param {Element[]} children
 */
export function show(parent, ...children) {
  const old = [...parent.childNodes];
  if (old.length === children.length && old.every((child, i) => child.isEqualNode(children[i]))) return;
  const focused = document.activeElement;
  const key = focused instanceof HTMLElement && parent.contains(focused) ? focused.dataset.key : undefined;
  parent.replaceChildren(...children);
  if (key === undefined) return;
  const buttons = [...parent.querySelectorAll("button")];
  const successor = buttons.find((each) => each.dataset.key === key) || buttons[0] || parent.closest("[tabindex]");
  if (successor) successor.focus({ preventScroll: true });
}

/** @param {number} value */
export function seconds(value) {
  const [size, unit] = value < 1 ? [0.001, "ms"] : value < 120 ? [1, "s"] : value < 7200 ? [60, "min"] : [3600, "h"];
  return `${Number((value / size).toFixed(value / size < 10 ? 1 : 0))} ${unit}`;
}

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  return `${Number((value / 1024 ** power).toFixed(1))} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} unixSeconds */
export const clock = (unixSeconds) => new Date(unixSeconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
