// Draws a pipeline from left to right: its steps, and the rows a second between them.

import { h, svg } from "./dom.js";
import { bytes, compact, percent, rows } from "./format.js";

const WIDTH = 172;
const HEIGHT = 74;
const COLUMN_GAP = 84;
const ROW_GAP = 22;
const MARGIN = 6;
const NAME_CHARACTERS = 19;
const NOTICEABLE_PRESSURE = 0.05;

/** @param {...string} names */
export const stepLink = (...names) => `#/pipelines/${names.map(encodeURIComponent).join("/")}`;

/**
 * Puts each step one column after its last upstream. An edge that skips columns gets a lane in each,
 * so that it never runs behind a step.
 * @param {ShownStep[]} steps
 */
function layOut(steps) {
  /** @type {Box[][]} */
  const columns = [];
  /** @type {(column: number, height: number, before: Box[]) => Box} */
  const add = (column, height, before) => {
    const box = { column, x: 0, y: 0, height, before };
    (columns[column] ??= []).push(box);
    return box;
  };
  /** @type {Map<string, StepBox>} */
  const boxes = new Map();
  /** @type {Route[]} */
  const edges = [];
  for (const step of steps) {
    const inputs = step.upstream.flatMap((name) => boxes.get(name) ?? []);
    const column = Math.max(-1, ...inputs.map((input) => input.column)) + 1;
    const box = Object.assign(add(column, HEIGHT, []), { step });
    for (const input of inputs) {
      /** @type {Route} */
      const route = [input];
      for (let lane = input.column + 1; lane < column; lane++) {
        route.push(add(lane, 0, route.slice(-1)));
      }
      box.before.push(...route.slice(-1));
      edges.push([...route, box]);
    }
    boxes.set(step.name, box);
  }

  /** @param {Box[]} column */
  const extent = (column) => column.reduce((sum, box) => sum + box.height + ROW_GAP, -ROW_GAP);
  const height = Math.max(0, ...columns.map(extent));
  /** @param {Box} box */
  const pull = ({ before }) => before.reduce((sum, box) => sum + box.y / before.length, 0);
  columns.forEach((column, index) => {
    let top = MARGIN + (height - extent(column)) / 2;
    for (const box of column.sort((a, b) => pull(a) - pull(b))) {
      Object.assign(box, { x: MARGIN + index * (WIDTH + COLUMN_GAP), y: top + box.height / 2 });
      top += box.height + ROW_GAP;
    }
  });
  const width = Math.max(0, columns.length * (WIDTH + COLUMN_GAP) - COLUMN_GAP);
  return { boxes: [...boxes.values()], edges, width: width + 2 * MARGIN, height: height + 2 * MARGIN };
}

/** @param {Route} route */
function edge(route) {
  const [from, next] = route;
  const bend = COLUMN_GAP / 2;
  const curves = route.slice(1).map((box, index) =>
    `H${box.x - COLUMN_GAP} C${box.x - bend},${route[index].y} ${box.x - bend},${box.y} ${box.x},${box.y}`);
  const { rate, back_pressure: pressure } = from.step;
  const state = pressure >= NOTICEABLE_PRESSURE ? "pressed" : rate > 0 ? "flowing" : "";
  return svg("g", { class: `edge ${state}` },
    svg("path", { d: `M${from.x + WIDTH},${from.y} ${curves.join(" ")}` }),
    rate > 0 && svg("text", { x: next.x - bend, y: (from.y + next.y) / 2 - 7 }, `${compact(rate)}/s`));
}

/**
 * The one thing about a step that most needs saying.
 * @param {ShownStep} step
 */
function remark(step) {
  if (step.failure) return ["bad", "failed"];
  if (step.rowErrors) return ["warn", `${compact(step.rowErrors)} row errors`];
  if (step.back_pressure >= NOTICEABLE_PRESSURE) return ["warn", `held ${percent(step.back_pressure)}`];
  if (step.lag_bytes) return ["warn", `lag ${bytes(step.lag_bytes)}`];
  return step.lag_bytes === 0 ? ["good", "no lag"] : ["", ""];
}

/**
 * @param {StepBox} box
 * @param {string | undefined} selected
 */
function node({ step, x, y }, selected) {
  const [tone, text] = remark(step);
  const long = step.name.length > NAME_CHARACTERS;
  const attributes = {
    href: step.link,
    class: `step ${step.kind}${step.failure ? " failed" : ""}`,
    "aria-current": step.name === selected && "true",
    "data-step": step.name,
  };
  return svg("a", attributes,
    svg("title", {}, step.failure ? `${step.name}: ${step.failure}` : step.name),
    svg("g", { transform: `translate(${x},${y - HEIGHT / 2})` },
      svg("rect", { width: WIDTH, height: HEIGHT, rx: 9 }),
      svg("text", { class: "kind", x: 12, y: 19 }, step.kind),
      svg("text", { class: `remark ${tone}`, x: WIDTH - 12, y: 19 }, text),
      svg("text", { class: "name", x: 12, y: 41 },
        long ? `${step.name.slice(0, NAME_CHARACTERS - 1)}…` : step.name),
      svg("text", { class: "rows", x: 12, y: 61 }, `${rows(step.rows_out)} out`)));
}

/**
 * @param {ShownStep[]} steps
 * @param {string | undefined} selected
 */
export function graph(steps, selected) {
  const { boxes, edges, width, height } = layOut(steps);
  return h("div", { class: "graph" },
    svg("svg", { width, height, role: "group", "aria-label": "The pipeline's steps" },
      edges.map(edge), boxes.map((box) => node(box, selected))));
}
