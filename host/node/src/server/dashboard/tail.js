// The live tail of one stream. An invalidation strikes out the lines that it voids.

import { byId, exact, get, html, Refusal, sleep } from "./page.js";

/**
 * @typedef {object} StreamEvent
 * @property {string} type
 * @property {string} [cursor]
 * @property {number} sequence
 * @property {{number: number, hash: string}} [block]
 * @property {{table: string, op: string, row: unknown}[]} [records]
 * @property {string} [error]
 */

const KEPT_LINES = 100;
const LINE_CHARACTERS = 600;

let following = new AbortController();

/**
 * Keeps a number's own digits where the browser can, since a double would round those past 2^53.
 * @type {(key: string, value: unknown, context?: {source?: string}) => unknown}
 */
function keepDigits(_key, value, context) {
  return typeof value === "number" && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;
}

/** @type {(event: StreamEvent) => HTMLElement} */
function dataLine({ sequence, block, records }) {
  const first = records?.[0];
  const count = records && records.length > 1 ? `${records.length} records: ` : "";
  const content = first ? `${count}${first.op} ${first.table} ${JSON.stringify(first.row)}` : (block?.hash ?? "");
  const place = html("span", { class: "quiet" }, `#${sequence}${block ? ` block ${exact(block.number)}` : ""}  `);
  return html("li", { "data-sequence": sequence }, place, content.slice(0, LINE_CHARACTERS));
}

/** @type {(event: StreamEvent, list: HTMLElement) => void} */
function take(event, list) {
  if (event.type === "error") throw new Refusal(0, event.error ?? "");
  if (event.type === "data") list.prepend(dataLine(event));
  if (event.type === "invalidate") {
    for (const line of list.querySelectorAll("[data-sequence]")) {
      if (Number(line.getAttribute("data-sequence")) >= event.sequence) line.classList.add("void");
    }
    const kept = event.block ? `, back to block ${exact(event.block.number)}` : "";
    list.prepend(html("li", { class: "invalidate" }, `invalidate from #${event.sequence}${kept}`));
  }
  while (list.children.length > KEPT_LINES) list.lastElementChild?.remove();
}

/**
 * `EventSource` cannot send the token as a header, so this reads the events itself.
 * @param {Response} response
 * @returns {AsyncGenerator<StreamEvent>}
 */
async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader?.read(); piece && !piece.done; piece = await reader?.read()) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6), keepDigits);
  }
}

export function stopTail() {
  following.abort();
  byId("tail-state").textContent = "";
}

/** @type {(stream: string) => Promise<void>} */
export async function startTail(stream) {
  stopTail();
  following = new AbortController();
  const [{ signal }, list, state] = [following, byId("tail"), byId("tail-state")];
  list.replaceChildren();
  let cursor = "";
  while (!signal.aborted) {
    try {
      const start = cursor ? `cursor=${cursor}` : "last=10";
      const response = await get(`v1/streams/${encodeURIComponent(stream)}?payload=false&${start}`, signal);
      state.textContent = "newest first";
      if (!cursor) list.replaceChildren();
      for await (const event of events(response)) {
        if (signal.aborted) return;
        take(event, list);
        cursor = event.cursor ?? cursor;
      }
    } catch (error) {
      if (signal.aborted) return;
      state.textContent = error instanceof Refusal ? error.message.split("\n")[0] : "reconnecting";
      if (error instanceof Refusal) cursor = "";
    }
    await sleep(1000);
  }
}
