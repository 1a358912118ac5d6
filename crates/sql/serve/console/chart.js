// Small charts, each with a sentence that says what it shows.

import { h, note, svg } from "./dom.js";
import { duration } from "./format.js";

const WIDTH = 300;
export const HEIGHT = 40;

/**
 * @param {string} summary
 * @param {number} width
 * @param {...Child} shapes
 */
export const chart = (summary, width, ...shapes) => [
  svg("svg", {
    class: "chart", role: "img", "aria-label": summary,
    viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none",
  }, shapes),
  h("small", {}, summary),
];

/**
 * A line from zero to the largest value, oldest on the left.
 * @param {number[]} values
 * @param {(value: number) => string} show
 */
export function line(values, show) {
  if (values.length < 2) return note("none yet");
  const most = Math.max(...values);
  const points = values.map((value, index) =>
    `${(index * WIDTH) / (values.length - 1)},${HEIGHT - 1 - (value / (most || 1)) * (HEIGHT - 2)}`);
  const median = values.toSorted((a, b) => a - b)[values.length >> 1];
  const summary = `last ${show(values[values.length - 1])}, median ${show(median)}, most ${show(most)}`;
  return chart(summary, WIDTH, svg("polyline", { points: points.join(" ") }));
}

/** @param {Pipeline} pipeline */
export const barrierChart = ({ barrier_micros: latencies }) => line(latencies, duration);

/** @param {[string, Child][]} titled */
export const charts = (titled) =>
  h("div", { class: "charts" }, titled.map(([title, drawn]) => h("figure", {}, h("figcaption", {}, title), drawn)));
