// Building the page and calling the node. What comes from the node only ever becomes a text node.

/** @typedef {Node | string} Child */
/** @typedef {Record<string, string | number | boolean>} Attributes */

const TOKEN = "weir-token";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @type {(tag: string, attributes: Attributes, ...children: Child[]) => HTMLElement} */
export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(value: number | null | undefined) => string} */
export const exact = (value) => value?.toLocaleString("en") ?? "–";

/** @type {(value: number) => string} */
export const brief = (value) => compact.format(value);

/** @type {(time: number | string) => string} */
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** @type {(text: string) => HTMLElement} */
export const note = (text) => html("p", { class: "quiet" }, text);

/** @type {(headings: string[], rows: string[][], empty: string) => HTMLElement} */
export function table(headings, rows, empty) {
  /** @type {(tag: string, cells: string[]) => HTMLElement} */
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return rows.length ? html("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells))) : note(empty);
}

/**
 * Replaces a parent's children where they differ, so that a selection or a scroll position lasts.
 * @type {(parent: Element, ...children: Element[]) => void}
 */
export function show(parent, ...children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) {
      const scrolled = old.scrollTop;
      old.replaceWith(child);
      child.scrollTop = scrolled;
    }
  });
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
}

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} reason
   */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

/** @type {(token: string) => void} */
export const useToken = (token) => sessionStorage.setItem(TOKEN, token.replace(/[^!-~]/g, ""));

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));

/** @type {(path: string, signal?: AbortSignal) => Promise<Response>} */
export async function get(path, signal = AbortSignal.timeout(15_000)) {
  const headers = new Headers(hasToken() ? { authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {});
  const response = await fetch(path, { headers, signal });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error);
  return response;
}

/** @type {(milliseconds: number) => Promise<void>} */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
