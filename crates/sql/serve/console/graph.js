// Draws steps from left to right, and the rows a second between them.

import { h, svg } from "./dom.js";
import { bytes, compact, count, duration, percent, rows } from "./format.js";

const LEAST_WIDTH = 196;
const PADDING = 12;
const HEIGHT = 74;
const COLUMN_GAP = 84;
const ROW_GAP = 22;
const MARGIN = 6;
const NOTICEABLE_PRESSURE = 0.05;
// A sink that keeps up is still about one checkpoint behind.
const NOTICEABLE_LAG_MICROS = 2e6;

const ruler = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));
ruler.font = "600 13px system-ui, sans-serif";

/** @param {string} label */
const widthFor = (label) => Math.max(LEAST_WIDTH, Math.ceil(ruler.measureText(label).width) + 2 * PADDING);

/**
 * Each step after those that it reads.
 * @param {ShownStep[]} steps
 */
function upstreamFirst(steps) {
  const waiting = new Map(steps.map((step) => [step.link, step]));
  /** @type {(link: string) => ShownStep[]} */
  const take = (link) => {
    const step = waiting.get(link);
    waiting.delete(link);
    return step ? [...step.inputs.flatMap(take), step] : [];
  };
  return steps.flatMap((step) => take(step.link));
}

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
    const box = { column, x: 0, y: 0, width: 0, height, before };
    (columns[column] ??= []).push(box);
    return box;
  };
  /** @type {Map<string, StepBox>} */
  const boxes = new Map();
  /** @type {Route[]} */
  const edges = [];
  for (const step of upstreamFirst(steps)) {
    const inputs = step.inputs.flatMap((link) => boxes.get(link) ?? []);
    const column = Math.max(-1, ...inputs.map((input) => input.column)) + 1;
    const box = Object.assign(add(column, HEIGHT, []), { step, width: widthFor(step.label) });
    for (const input of inputs) {
      /** @type {Route} */
      const route = [input];
      for (let lane = input.column + 1; lane < column; lane++) {
        route.push(add(lane, 0, route.slice(-1)));
      }
      box.before.push(...route.slice(-1));
      edges.push([...route, box]);
    }
    boxes.set(step.link, box);
  }

  /** @param {Box[]} column */
  const extent = (column) => column.reduce((sum, box) => sum + box.height + ROW_GAP, -ROW_GAP);
  const height = Math.max(0, ...columns.map(extent));
  /** @param {Box} box */
  const pull = ({ before }) => before.reduce((sum, box) => sum + box.y / before.length, 0);
  let left = MARGIN;
  for (const column of columns) {
    const width = Math.max(...column.map((box) => box.width));
    let top = MARGIN + (height - extent(column)) / 2;
    for (const box of column.sort((a, b) => pull(a) - pull(b))) {
      Object.assign(box, { x: left, y: top + box.height / 2, width });
      top += box.height + ROW_GAP;
    }
    left += width + COLUMN_GAP;
  }
  const width = Math.max(left - COLUMN_GAP + MARGIN, 0);
  return { boxes: [...boxes.values()], edges, width, height: height + 2 * MARGIN };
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
    svg("path", { d: `M${from.x + from.width},${from.y} ${curves.join(" ")}` }),
    rate > 0 && svg("text", { x: next.x - bend, y: (from.y + next.y) / 2 - 7 }, `${compact(rate)}/s`));
}

/**
 * The one thing about a step that most needs saying.
 * @param {ShownStep} step
 */
function remark(step) {
  if (step.state === "failed" || step.state === "retrying") return ["bad", step.state];
  if (step.setAside) return ["warn", `${count(step.setAside)} set aside`];
  if (step.state === "paused") return ["warn", "paused"];
  if (step.back_pressure >= NOTICEABLE_PRESSURE) return ["warn", `held ${percent(step.back_pressure)}`];
  if (step.lag_micros >= NOTICEABLE_LAG_MICROS) return ["warn", `lag ${duration(step.lag_micros)}`];
  if (step.lag_bytes) return ["warn", `lag ${bytes(step.lag_bytes)}`];
  return step.lag_bytes === 0 ? ["good", "no lag"] : ["", ""];
}

/**
 * @param {StepBox} box
 * @param {string | undefined} selected
 */
function node({ step, x, y, width }, selected) {
  const [tone, text] = remark(step);
  const attributes = {
    href: step.link,
    class: `step ${step.kind}${tone === "bad" ? " failed" : ""}`,
    "aria-current": step.link === selected && "true",
    "data-step": step.label,
  };
  return svg("a", attributes,
    svg("title", {}, tone === "bad" ? `${step.label}: ${step.last_error}` : step.label),
    svg("g", { transform: `translate(${x},${y - HEIGHT / 2})` },
      svg("rect", { width, height: HEIGHT, rx: 9 }),
      svg("text", { class: "kind", x: PADDING, y: 19 }, step.kind),
      svg("text", { class: `remark ${tone}`, x: width - PADDING, y: 19 }, text),
      svg("text", { class: "name", x: PADDING, y: 41 }, step.label),
      svg("text", { class: "rows", x: PADDING, y: 61 }, `${rows(step.rows_out)} out`)));
}

/**
 * @param {ShownStep[]} steps
 * @param {string} [selected] The link of a step to mark.
 */
export function graph(steps, selected) {
  const { boxes, edges, width, height } = layOut(steps);
  return h("div", { class: "graph" },
    svg("svg", { width, height, role: "group", "aria-label": "Steps" },
      edges.map(edge), boxes.map((box) => node(box, selected))));
}
