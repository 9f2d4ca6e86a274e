// Polls the node, and keeps every panel up to date.

import { drawGraph, drawPlot, keyOf, lags, rates } from "./figures.js";
import { byId, clock, exact, get, hasToken, html, note, Refusal, show, sleep, table, useToken } from "./page.js";
import { startTail, stopTail } from "./tail.js";

/** @typedef {import("./figures.js").Part} Part */
/**
 * @typedef {object} Status
 * @property {string} version
 * @property {string[]} problems
 * @property {number | null} store_bytes
 * @property {number | null} free_bytes
 * @property {Part[]} parts
 * @property {{name: string, first: number, head: number | null, epoch: number, final: {sequence: number | null}}[]} streams
 * @property {{time: number, stream: string, sequence: number, kept_block: number | null, count: number, below_final: boolean}[]} reorgs
 */
/**
 * @typedef {object} Plugin
 * @property {{version: number, state: string, label: string, loaded_at: string, rejected: string | null}[]} versions
 * @property {{time: number, block: number | null, level: string, message: string}[]} logs
 */

const POLL_MILLISECONDS = 1000;
const SHOWN_LOG_LINES = 200;

const picker = /** @type {HTMLSelectElement} */ (byId("stream"));
let selected = "";

/** @type {(bytes: number | null) => string} */
function size(bytes) {
  if (bytes === null) return "–";
  return bytes < 2 ** 30 ? `${Math.ceil(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

/** @type {(text: string, isGood: boolean) => void} */
function showHealth(text, isGood) {
  Object.assign(byId("health"), { textContent: text, className: `badge ${isGood ? "good" : "bad"}` });
}

/** @type {(isOn: boolean) => void} */
function setTail(isOn) {
  byId("hold").setAttribute("aria-pressed", String(!isOn));
  if (isOn && picker.value) void startTail(picker.value);
  else stopTail();
}

/** @type {(names: string[], preferred: string | undefined) => void} */
function offerStreams(names, preferred) {
  const current = picker.value;
  if (names.join() === [...picker.options].map((option) => option.value).join()) return;
  picker.replaceChildren(...names.map((name) => new Option(name)));
  picker.value = [current, preferred].find((name) => name && names.includes(name)) ?? names[0] ?? "";
  if (picker.value !== current) setTail(true);
}

/** @type {(plugin: Plugin) => HTMLElement[]} */
function pluginDetails({ versions, logs }) {
  const rows = versions.toReversed().map((it) => {
    const state = it.rejected ? `${it.state}: ${it.rejected.split("\n")[0]}` : it.state;
    return [`v${it.version}`, it.label, new Date(it.loaded_at).toLocaleString("en-GB"), state];
  });
  const lines = logs.slice(-SHOWN_LOG_LINES).map(({ time, block, level, message }) => {
    const place = `${clock(time / 1000)} ${level}${block === null ? "" : ` block ${exact(block)}`}  `;
    return html("li", {}, html("span", { class: level === "info" ? "quiet" : level }, place), message);
  });
  return [
    html("div", { class: "scrolls short" }, table(["Version", "Module", "Loaded", "State"], rows, "No versions.")),
    html(
      "ol",
      { class: "lines" },
      ...(lines.length ? lines.reverse() : [html("li", { class: "quiet" }, "No log lines.")]),
    ),
  ];
}

/** @type {(part: Part | undefined) => Promise<void>} */
async function showPart(part) {
  const plugin = part?.kind === "plugin" && (await (await get(`v1/plugins/${part.name}`)).json());
  if (part && keyOf(part) !== selected) return;
  byId("part-name").textContent = part ? keyOf(part) : "Part";
  if (!part) return show(byId("part"), note("Pick a part in the graph."));
  const inputs = (part.inputs ?? [part.input]).filter(Boolean).join(", ");
  const replay = part.replay && `replaying with v${part.replay.version}, at block ${exact(part.replay.block)}`;
  const endpoints = part.endpoints?.map((it) => [it.url, it.state, exact(it.calls), exact(it.errors)]);
  show(
    byId("part"),
    note([part.spec, inputs && `reads ${inputs}`, replay].filter(Boolean).join(" · ")),
    ...[part.error, part.archive?.error].flatMap((error) => (error ? [html("pre", { class: "bad" }, error)] : [])),
    ...(endpoints ? [table(["Endpoint", "State", "Calls", "Errors"], endpoints, "")] : []),
    ...(plugin ? pluginDetails(plugin) : []),
  );
}

/** @type {(status: Status) => Promise<void>} */
async function showStatus({ version, problems, store_bytes, free_bytes, parts, streams, reorgs }) {
  showHealth(problems.length ? "not ready" : "ready", !problems.length);
  byId("facts").textContent = `version ${version} · store ${size(store_bytes)} · ${size(free_bytes)} free`;
  show(byId("problems"), ...problems.map((problem) => html("li", {}, problem)));
  const part =
    parts.find((it) => keyOf(it) === selected) ??
    parts.find((it) => it.error) ??
    parts.find((it) => it.kind === "plugin") ??
    parts.at(0);
  selected = part ? keyOf(part) : "";
  drawGraph(byId("graph"), parts, selected);
  drawPlot(byId("throughput"), parts, rates);
  drawPlot(byId("lag"), parts, lags);
  const cuts = reorgs.map((it) => {
    const kind = it.below_final ? "rewind or replay" : it.count > 1 ? `${it.count} reorgs` : "reorg";
    return [clock(it.time), it.stream, kind, exact(it.kept_block), exact(it.sequence)];
  });
  const headings = ["Time", "Stream", "What", "Last block kept", "Void from"];
  show(byId("reorgs"), table(headings, cuts, "None since the node started."));
  const rows = streams.map((it) => [it.name, ...[it.first, it.final.sequence, it.head, it.epoch].map(exact)]);
  show(byId("streams"), table(["Stream", "First", "Final", "Head", "Invalidations"], rows, "No streams."));
  offerStreams(
    streams.map((it) => it.name),
    part?.name,
  );
  await showPart(part);
}

async function refresh() {
  try {
    const status = await (await get("v1/status")).json();
    [byId("login").hidden, byId("main").hidden] = [true, false];
    await showStatus(status);
  } catch (error) {
    const isRefused = error instanceof Refusal && [401, 403].includes(error.status);
    showHealth(isRefused ? "locked" : "unreachable", false);
    if (!isRefused) return;
    [byId("login").hidden, byId("main").hidden] = [false, true];
    byId("refusal").textContent = hasToken() || error.status === 403 ? error.message.split("\n")[0] : "";
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(/** @type {HTMLInputElement} */ (byId("token")).value);
  void refresh();
});
byId("graph").addEventListener("click", ({ target }) => {
  const card = target instanceof Element && target.closest("[data-part]");
  if (card) selected = card.getAttribute("data-part") ?? "";
  void refresh();
});
picker.addEventListener("change", () => setTail(true));
byId("hold").addEventListener("click", () => setTail(byId("hold").getAttribute("aria-pressed") === "true"));

for (;;) {
  await refresh();
  await sleep(POLL_MILLISECONDS);
}
