// The lineage page: the steps of every pipeline in one graph.

import { card, note } from "./dom.js";
import { graph } from "./graph.js";
import { shownSteps } from "./samples.js";

/** @param {Overview} overview */
export function render({ pipelines }) {
  const steps = pipelines.flatMap(shownSteps).map((step) => ({ ...step, label: step.fullName }));
  return [card("Lineage", steps.length ? graph(steps) : note("There are no pipelines yet."))];
}
