// The health page: sources and sinks, what each step costs, and schedules, over all pipelines.

import { badge, card, h, note, numeric, table } from "./dom.js";
import { bytes, duration, percent, time } from "./format.js";
import { shownSteps, stepLink } from "./samples.js";

const COSTLIEST = 25;
const WORST_FIRST = ["failed", "retrying", "paused", "running", "idle"];

/** @param {ShownStep} step */
const link = (step) => h("a", { href: step.link }, step.fullName);

/** @param {ShownStep} step */
export const lastError = ({ last_error: text, last_error_micros: at }) =>
  text && [text, at && h("small", {}, time(at))];

/** @param {ShownStep[]} steps */
function connectors(steps) {
  const rows = steps
    .filter((step) => step.kind === "source" || step.kind === "sink")
    .sort((a, b) => WORST_FIRST.indexOf(a.state) - WORST_FIRST.indexOf(b.state) || b.lag_micros - a.lag_micros)
    .map((step) => [
      link(step), step.kind, badge(step.state),
      [duration(step.lag_micros), step.lag_bytes !== null && h("small", {}, bytes(step.lag_bytes))],
      lastError(step),
    ]);
  const columns = ["Step", "Kind", "State", numeric("Lag"), "Last error"];
  return card("Sources and sinks", rows.length ? table("Sources and sinks", columns, rows) : note("None."));
}

/** @param {ShownStep[]} steps */
function costs(steps) {
  /** @param {(step: ShownStep) => number} cost */
  const largest = (cost) => steps.toSorted((a, b) => cost(b) - cost(a)).slice(0, COSTLIEST);
  const [byCpu, bySize] = [largest((step) => step.cpu_micros), largest((step) => step.state_bytes)];
  /** @type {(value: number, max: number, text: string) => Child} */
  const bar = (value, max, text) => [`${text} `, h("meter", { value, max: max || 1, "aria-hidden": "true" })];
  const rows = [...new Set([...byCpu, ...bySize])].map((step) => [
    link(step), step.kind, percent(step.cores),
    bar(step.cpu_micros, byCpu[0].cpu_micros, duration(step.cpu_micros)),
    bar(step.state_bytes, bySize[0].state_bytes, bytes(step.state_bytes)),
  ]);
  const columns = ["Step", "Kind", numeric("Of a core, now"), numeric("CPU in all"), numeric("State")];
  return card("Costliest steps", rows.length ? table("Costliest steps", columns, rows) : note("None."));
}

/** @param {Overview} overview */
function schedules({ schedules: all, executions }) {
  const rows = all.map(({ playbook, cron, timezone, next_run_micros: next, last_execution: id }) => {
    const last = executions.find((execution) => execution.id === id);
    return [
      h("a", { href: stepLink(playbook) }, playbook), [h("code", {}, cron), h("small", {}, timezone)],
      next === null ? "never" : time(next), last && [badge(last.status), ` ${time(last.started_micros)}`],
    ];
  });
  const columns = ["Playbook", "Schedule", "Next run", "Last run"];
  return card("Schedules", rows.length ? table("Schedules", columns, rows) : note("None."));
}

/** @param {Overview} overview */
export function render(overview) {
  const steps = overview.pipelines.flatMap(shownSteps);
  return [connectors(steps), costs(steps), schedules(overview)];
}
