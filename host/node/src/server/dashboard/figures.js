// The graph and the plots.

import { brief, clock, exact, html, note, show, svg } from "./page.js";

/** @typedef {[time: number, messages: number, lag: number | null]} Sample */
/**
 * @typedef {object} Part
 * @property {"source" | "plugin" | "sink"} kind
 * @property {string} name
 * @property {string} state
 * @property {boolean} stalled
 * @property {string | null} error
 * @property {number | null} block
 * @property {number | null} lag_blocks
 * @property {number | null} lag_messages
 * @property {Sample[] | null} samples
 * @property {string} [spec]
 * @property {string} [input]
 * @property {string[]} [inputs]
 * @property {number} [version]
 * @property {{error: string | null} | null} [archive]
 * @property {{version: number, block: number | null} | null} [replay]
 * @property {{url: string, state: string, calls: number, errors: number}[]} [endpoints]
 */
/** @typedef {[time: number, value: number]} Point */

const CARD = { width: 250, height: 66, across: 330, down: 78 };
const PLOT = { height: 140, left: 40, top: 8, bottom: 20 };
const RATE_SAMPLES = 5;
const COLOURS = 9;

/** @type {(part: Part) => string} */
export const keyOf = (part) => `${part.kind} ${part.name}`;

/** @type {(part: Part) => Point[]} */
export function rates({ samples }) {
  return (samples ?? []).slice(1).map(([time, messages], index) => {
    const [then, before] = samples?.[Math.max(0, index + 1 - RATE_SAMPLES)] ?? [time, messages];
    return [time, (Math.max(0, messages - before) * 1000) / Math.max(1, time - then)];
  });
}

/** @type {(part: Part) => Point[]} */
export const lags = ({ samples }) => (samples ?? []).flatMap(([time, , lag]) => (lag === null ? [] : [[time, lag]]));

/** @type {(part: Part, parts: Part[]) => Part[]} */
function upstream(part, parts) {
  const owners = (part.inputs ?? [part.input ?? ""]).map((stream) => stream.split(".")[0]);
  return parts.filter((other) => other.kind !== "sink" && owners.includes(other.name));
}

/** @type {(part: Part) => HTMLElement[]} */
function summary(part) {
  const lag = part.lag_blocks ?? part.lag_messages;
  const facts = [
    part.block === null ? "" : `block ${exact(part.block)}`,
    lag === null ? "" : `lag ${brief(lag)}`,
    `${brief(rates(part).at(-1)?.[1] ?? 0)}/s`,
  ];
  const kind = html("span", { class: "quiet" }, part.version ? `${part.kind} v${part.version} · ` : `${part.kind} · `);
  return [
    html("b", {}, part.name),
    html("span", {}, kind, part.stalled ? `${part.state}, stalled` : part.state),
    html("span", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
  ];
}

/**
 * Each part stands one column after the last that it reads. Cards are kept, so that they keep the focus.
 * @type {(parent: HTMLElement, parts: Part[], selected: string) => void}
 */
export function drawGraph(parent, parts, selected) {
  if (!parts.length) return show(parent, note("Nothing is running. Try: weir source add demo demo"));
  /** @type {Map<Part, {x: number, y: number}>} */
  const places = new Map();
  /** @type {(part: Part) => {x: number, y: number}} */
  const place = (part) => {
    let own = places.get(part);
    if (own) return own;
    const before = upstream(part, parts).map(place);
    own = { x: Math.max(0, ...before.map(({ x }) => x + CARD.across)), y: before[0]?.y ?? 0 };
    while ([...places.values()].some(({ x, y }) => x === own.x && y === own.y)) own.y += CARD.down;
    places.set(part, own);
    return own;
  };
  const width = Math.max(...parts.map((part) => place(part).x)) + CARD.width;
  const height = Math.max(...parts.map((part) => place(part).y)) + CARD.height;
  const edges = parts.flatMap((part) =>
    upstream(part, parts).map((input) => {
      const [from, to, middle] = [place(input), place(part), CARD.height / 2];
      const bend = to.x - (CARD.across - CARD.width) / 2;
      const curve = `H${2 * bend - to.x} C${bend},${from.y + middle} ${bend},${to.y + middle} ${to.x},${to.y + middle}`;
      return svg("path", { d: `M${from.x + CARD.width},${from.y + middle} ${curve} m-6,-4 l6,4 l-6,4` });
    }),
  );

  const shape = JSON.stringify(parts.map((part) => [keyOf(part), upstream(part, parts).map(keyOf)]));
  if (parent.firstElementChild?.getAttribute("data-shape") !== shape) {
    const cards = parts.map((part) => {
      const card = html("button", { type: "button", "data-part": keyOf(part) });
      const box = { left: place(part).x, top: place(part).y, width: CARD.width, height: CARD.height };
      for (const [side, pixels] of Object.entries(box)) card.style.setProperty(side, `${pixels}px`);
      return card;
    });
    const board = html(
      "div",
      { class: "board", "data-shape": shape },
      svg("svg", { width, height }, ...edges),
      ...cards,
    );
    board.style.height = `${height}px`;
    parent.replaceChildren(board);
  }
  parent.querySelectorAll("button").forEach((card, index) => {
    const part = parts[index];
    card.className = `card ${part.stalled ? "stalled" : part.state}`;
    card.setAttribute("aria-pressed", String(keyOf(part) === selected));
    show(card, ...summary(part));
  });
}

/** @type {(parent: HTMLElement, parts: Part[], pointsOf: (part: Part) => Point[]) => void} */
export function drawPlot(parent, parts, pointsOf) {
  const series = parts
    .map((part, index) => ({ name: part.name, points: pointsOf(part), class: `series-${index % COLOURS}` }))
    .filter(({ points }) => points.length > 1);
  if (!series.length) return show(parent, note("No samples yet."));
  const start = Math.min(...series.map(({ points }) => points[0][0]));
  const end = Math.max(...series.map(({ points }) => points[points.length - 1][0]));
  const most = Math.max(2, ...series.map(({ points }) => Math.max(...points.map(([, value]) => value))));
  const magnitude = 10 ** Math.floor(Math.log10(most));
  const top = Math.ceil(most / magnitude) * magnitude;
  const width = parent.clientWidth;
  /** @type {(time: number) => number} */
  const x = (time) => PLOT.left + ((time - start) / (end - start)) * (width - PLOT.left - 1);
  /** @type {(value: number) => number} */
  const y = (value) => PLOT.top + (1 - value / top) * (PLOT.height - PLOT.top - PLOT.bottom);
  const grid = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: PLOT.left, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, brief(value)),
  ]);
  const times = [
    svg("text", { x: PLOT.left, y: PLOT.height - 4 }, clock(start)),
    svg("text", { x: width, y: PLOT.height - 4, "text-anchor": "end" }, clock(end)),
  ];
  const lines = series.map((line) =>
    svg("polyline", { class: line.class, points: line.points.map(([time, value]) => [x(time), y(value)]).join(" ") }),
  );
  const legend = series.map((line) =>
    html("span", { class: line.class }, `● ${line.name} ${brief(line.points[line.points.length - 1][1])}`),
  );
  const plot = svg("svg", { class: "plot", height: PLOT.height, "aria-hidden": true }, ...grid, ...times, ...lines);
  show(parent, plot, html("div", { class: "legend" }, ...legend));
}
